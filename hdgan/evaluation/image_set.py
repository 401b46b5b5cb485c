"""Sets of 8-bit images, generated or real, and the lazy and disk-backed arrays that hold their pixels."""

import tempfile
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import IO, Self

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from hdgan.data.dataset import get_evenly_spaced_indices
from hdgan.evaluation.result import GENERATED_FILE_FORMAT
from hdgan.inference.pipeline import to_image
from hdgan.metrics.image_array import ImageArray
from hdgan.runtime.cache import get_cache_root


@dataclass(eq=False)
class ImageSet:
    """N square images and their metadata."""

    pixels: ImageArray  # uint8, N x 3 x S x S
    captions: list[str] | None = None
    seed: int | None = None
    outputs: dict[int, ImageArray] = field(default_factory=dict)  # A model's side outputs, by scale.
    key: str | None = None  # Identifies the pixels in the cache. Only real images have one.
    parent: tuple[Self, Tensor] | None = None  # For a subset: the full set, and the indices into it.
    file_format: str = GENERATED_FILE_FORMAT
    source_images: list[str | None] | None = None  # The name of the test image that each caption describes.

    def __len__(self) -> int:
        return len(self.pixels)

    @property
    def size(self) -> int:
        return self.get_image(0).width

    def get_image(self, index: int) -> Image.Image:
        return to_image(self.pixels[torch.tensor([index])][0])

    def iter_batches(self, batch_size: int = 64) -> Iterator[Tensor]:
        """Yield the images in order, as uint8 B x 3 x S x S tensors on the CPU."""
        for indices in torch.arange(len(self)).split(batch_size):
            yield self.pixels[indices]

    def get_subset(self, count: int) -> ImageSet:
        """Return at most `count` evenly spaced images, which reuse this set's features."""
        indices = torch.from_numpy(get_evenly_spaced_indices(len(self), count))
        captions = self.captions and [self.captions[index] for index in indices.tolist()]
        return ImageSet(select_images(self.pixels, indices), captions, parent=(self, indices))


@dataclass
class LazyImageArray:
    """Pixels that are read or computed on access."""

    count: int
    read: Callable[[Tensor], Tensor]

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, indices: Tensor) -> Tensor:
        return self.read(indices)


class DiskImageArray:
    """Pixels in a temporary file (6 GB for 30,000 images at 256 px), in the cache directory: /tmp may be in RAM."""

    def __init__(self, size: int) -> None:
        get_cache_root().mkdir(parents=True, exist_ok=True)
        self._file = tempfile.TemporaryFile(dir=get_cache_root())  # noqa: SIM115 (closed by the finalizer)
        weakref.finalize(self, _discard_file, self._file)
        self._shape, self._image_bytes, self._count = (3, size, size), 3 * size * size, 0

    def append(self, images: Tensor) -> None:
        self._file.seek(self._count * self._image_bytes)
        try:
            self._file.write(images.numpy().tobytes())
            self._file.flush()
        except OSError as error:
            error.filename = str(get_cache_root())  # The temporary file has no name.
            raise
        self._count += len(images)

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, indices: Tensor) -> Tensor:
        images = np.empty((len(indices), *self._shape), np.uint8)
        for image, index in zip(images, indices.tolist(), strict=True):
            self._file.seek(index * self._image_bytes)
            self._file.readinto(image.data)
        return torch.from_numpy(images)


def _discard_file(file: IO[bytes]) -> None:
    with suppress(OSError):  # Closing retries a write that has failed.
        file.close()


def select_images(pixels: ImageArray, indices: Tensor) -> ImageArray:
    """Return `pixels[indices]` without reading it."""
    return LazyImageArray(len(indices), lambda selection: pixels[indices[selection]])


def downsample_images(pixels: ImageArray, size: int) -> ImageArray:
    """Average-pool to `size`, as training does for the lower scales."""
    return LazyImageArray(len(pixels), lambda index: F.adaptive_avg_pool2d(pixels[index].float(), size).round().byte())
