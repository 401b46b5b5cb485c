"""Selection of the real images that an evaluation compares with."""

from dataclasses import replace

import numpy as np

from hdgan.data.dataset import DatasetSplit, PreparedDataset
from hdgan.data.records import SplitName
from hdgan.runtime.cache import compute_hash
from hdgan.runtime.errors import UserError

MAX_TRAINING_SAMPLE = 2000


def select_reference_split(dataset: PreparedDataset, name: SplitName) -> DatasetSplit:
    """Return the test or validation split, or for "train" a fixed sample of the training split."""
    if name == "train":
        return sample_split(dataset.train, MAX_TRAINING_SAMPLE)
    split, key = (dataset.test, "data.test_share") if name == "test" else (dataset.val, "data.val_fraction")
    if not split:
        raise UserError(f"This dataset has no {name} images to score against. Hold some out with {key} when training.")
    return split


def sample_split(split: DatasetSplit, max_count: int) -> DatasetSplit:
    """Return at most `max_count` images at a constant stride, so that the pixels stay memory-mapped."""
    if len(split) <= max_count:
        return split
    stride = -(-len(split) // max_count)
    caption_counts = np.diff(split.caption_offsets)
    caption_indices = np.flatnonzero(np.repeat(np.arange(len(split)) % stride == 0, caption_counts))
    return replace(
        split,
        key=compute_hash(split.key, stride),
        images=split.images[::stride],
        names=split.names[::stride],
        labels=None if split.labels is None else split.labels[::stride],
        caption_offsets=np.concatenate([[0], caption_counts[::stride].cumsum()]),
        captions=[split.captions[index] for index in caption_indices],
        embeddings=None if split.embeddings is None else split.embeddings[caption_indices],
        image_hashes=split.image_hashes[::stride],
    )
