"""The interface through which pixel metrics read images."""

from typing import Protocol

from torch import Tensor


class ImageArray(Protocol):
    """A uint8 N x 3 x H x W tensor, or any object that returns rows of one on demand."""

    def __len__(self) -> int: ...

    def __getitem__(self, indices: Tensor, /) -> Tensor: ...
