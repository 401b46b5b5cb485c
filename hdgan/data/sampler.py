"""Training batches. Each is a pure function of the seed and the step, so resuming needs no random state."""

from collections import deque
from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache
from itertools import count
from typing import Any, NamedTuple, Protocol

import numpy as np

from hdgan.data.dataset import DatasetSplit, build_group_index
from hdgan.data.directions import find_directional_images
from hdgan.runtime.errors import UserError

ORDER_STREAM, STEP_STREAM = 0, 1  # Independent random streams.
AUGMENT_SAMPLE_COUNT = 4


class EmbeddingTable(Protocol):
    """M x D embeddings, one row per caption: an array, or an object that computes rows on demand."""

    def __len__(self) -> int: ...

    def __getitem__(self, indices: Any, /) -> np.ndarray: ...


class Batch(NamedTuple):
    images: np.ndarray  # N x S x S x 3, uint8
    text_embedding: np.ndarray  # N x D
    mismatched_embedding: np.ndarray  # N x D, of images of another class
    noise: np.ndarray  # N x noise_dim
    augment_samples: np.ndarray  # N x AUGMENT_SAMPLE_COUNT, uniform in [0, 1), for augmentation on the device


@dataclass(eq=False)
class BatchSampler:
    """Each epoch shuffles the images, and drops those that do not fill a last batch."""

    split: DatasetSplit
    embeddings: EmbeddingTable
    batch_size: int
    crop_size: int
    flip: bool
    captions_per_text: int
    noise_dim: int
    seed: int
    flip_directional: bool = False  # Whether `flip` applies to images with a caption that names left or right.

    @staticmethod
    def check_size(split: DatasetSplit, batch_size: int) -> None:
        if len(split) < batch_size:
            raise UserError(
                f"train.batch_size is {batch_size}, but there are only {len(split)} training images. "
                "Lower it, or add images."
            )

    def __post_init__(self) -> None:
        self.steps_per_epoch = len(self.split) // self.batch_size
        self._groups = build_group_index(self.split.groups)
        self._is_flippable = np.full(len(self.split), self.flip)
        if self.flip and not self.flip_directional:
            self._is_flippable &= ~find_directional_images(self.split)
        self._get_epoch_order = lru_cache(maxsize=2)(self._shuffle_indices)

    @property
    def encoding_seconds(self) -> float:
        """The time spent so far on computing embeddings on demand. It is data preparation, not training time."""
        return getattr(self.embeddings, "encoding_seconds", 0.0)

    def get_batch(self, step: int, shard: slice = slice(None)) -> Batch:
        """Return one process's `shard` of the batch of `step`. The whole batch does not depend on the sharding."""
        epoch, batch_index = divmod(step, self.steps_per_epoch)
        indices = self._get_epoch_order(epoch)[batch_index * self.batch_size :][: self.batch_size]
        rng = np.random.default_rng([self.seed, STEP_STREAM, step])
        corners = rng.integers(self.split.images.shape[1] - self.crop_size + 1, size=(len(indices), 2))
        is_flipped = (rng.random(len(indices)) < 0.5) & self._is_flippable[indices]
        crops = zip(indices[shard], corners[shard], is_flipped[shard], strict=True)
        images = np.stack([self._crop_and_flip(*crop) for crop in crops])
        matched = self._sample_embeddings(indices, rng)
        mismatched = self._sample_embeddings(self._sample_mismatched_indices(indices, rng), rng)
        noise = rng.standard_normal((len(indices), self.noise_dim), dtype=np.float32)
        augment_samples = rng.random((len(indices), AUGMENT_SAMPLE_COUNT), dtype=np.float32)
        return Batch(images, matched[shard], mismatched[shard], noise[shard], augment_samples[shard])

    def iter_batches(self, first_step: int, shard: slice, thread_count: int) -> Generator[Batch]:
        """Yield the batches from `first_step` on. `thread_count` threads prefetch one batch each; 0 is synchronous."""
        if not thread_count:
            yield from (self.get_batch(step, shard) for step in count(first_step))
        with ThreadPoolExecutor(thread_count) as executor:
            futures = (executor.submit(self.get_batch, step, shard) for step in count(first_step))
            pending = deque(next(futures) for _ in range(thread_count))
            for future in futures:
                pending.append(future)
                yield pending.popleft().result()

    def _shuffle_indices(self, epoch: int) -> np.ndarray:
        return np.random.default_rng([self.seed, ORDER_STREAM, epoch]).permutation(len(self.split))

    def _crop_and_flip(self, index: int, corner: np.ndarray, is_flipped: bool) -> np.ndarray:
        top, left = corner
        image = np.asarray(self.split.images)[index, top : top + self.crop_size, left : left + self.crop_size]
        return image.take(np.arange(self.crop_size)[::-1], axis=1) if is_flipped else image

    def _sample_mismatched_indices(self, indices: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """For each image, sample uniformly among the images outside its group."""
        group_ids = self._groups.group_ids[indices]
        start, size = self._groups.starts[group_ids], self._groups.sizes[group_ids]
        positions = rng.integers(len(self.split) - size)
        return self._groups.members[positions + size * (positions >= start)]

    def _sample_embeddings(self, indices: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """For each image, return the mean of `captions_per_text` different captions, or of all if it has fewer."""
        first_indices = self.split.caption_offsets[indices]
        counts = (self.split.caption_offsets[indices + 1] - first_indices)[:, None]
        is_missing = np.arange(counts.max()) >= counts
        choices = (rng.random(is_missing.shape) + is_missing).argsort(axis=1)[:, : self.captions_per_text]
        is_valid = choices < counts
        vectors = np.asarray(self.embeddings[first_indices[:, None] + choices * is_valid], np.float32)
        return vectors.mean(axis=1, where=is_valid[..., None], dtype=np.float32)
