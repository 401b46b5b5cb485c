"""The record type that every layout yields."""

import hashlib
from collections.abc import Buffer, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

Box = tuple[float, float, float, float]  # Left, top, right and bottom, in pixels.
SplitName = Literal["train", "val", "test"]
SPLIT_NAMES: tuple[SplitName, ...] = ("train", "val", "test")
HASH_BYTES = 8


class ImageFile(NamedTuple):
    """An encoded image: a whole file, or `size` bytes at `offset` of an archive."""

    path: str
    content_hash: int
    offset: int = 0
    size: int | None = None


ImageSource = ImageFile | np.ndarray  # An array is H x W x 3, uint8.


@dataclass(frozen=True, slots=True)
class Record:
    name: str
    image: ImageSource | None  # None if the file is missing.
    captions: Sequence[str]
    label: str | None = None
    split: SplitName | None = None  # None if the dataset defines no split.
    box: Box | None = None  # The region to keep. It may extend past the image.
    embeddings: np.ndarray | None = None  # One row per caption.
    error: str | None = None  # Why the captions could not be read.

    def get_content_hash(self) -> int:
        """Return a hash of the source image that is independent of its name and of the stored size."""
        assert self.image is not None
        return self.image.content_hash if isinstance(self.image, ImageFile) else hash_content(self.image.tobytes())


def hash_content(content: Buffer) -> int:
    """Return the first `HASH_BYTES` bytes of the SHA-256 of `content`."""
    return int.from_bytes(hashlib.sha256(content).digest()[:HASH_BYTES])
