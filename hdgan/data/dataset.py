"""The prepared dataset and its splits."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

NO_HASHES = np.empty(0, np.uint64)


def get_stored_size(top_scale: int) -> int:
    """Return the size of a stored image: 19/16 of `top_scale`, as with the paper's 304 for 256."""
    return top_scale + 2 * (top_scale * 3 // 32)


def get_evenly_spaced_indices(total: int, count: int) -> np.ndarray:
    """Return at most `count` evenly spaced indices below `total`, which keep the proportions of sorted classes."""
    count = min(total, count)
    return np.arange(count) * total // max(count, 1)


class GroupIndex(NamedTuple):
    """N images in G groups, in compressed sparse row form."""

    group_ids: np.ndarray  # N: each image's group, from 0 to G - 1
    members: np.ndarray  # N: the image indices, sorted by group
    starts: np.ndarray  # G: each group's offset in `members`
    sizes: np.ndarray  # G


def build_group_index(groups: np.ndarray) -> GroupIndex:
    _, group_ids, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    return GroupIndex(group_ids, np.argsort(group_ids, kind="stable"), sizes.cumsum() - sizes, sizes)


@dataclass(frozen=True)
class DatasetSplit:
    """N images and M captions. Image i has the captions `caption_offsets[i]:caption_offsets[i + 1]`, at least one."""

    key: str  # A hash of the pixels, captions and labels, independent of the source directory's path.
    images: np.ndarray  # N x S x S x 3, uint8, memory-mapped
    names: list[str]  # N
    labels: np.ndarray | None  # N, int64, indices into `PreparedDataset.classes`; None without classes
    caption_offsets: np.ndarray  # N + 1, int64
    captions: list[str]  # M
    embeddings: np.ndarray | None  # M x D, memory-mapped; only where the layout provides embeddings
    # N, uint64: hashes of the source images, which are independent of names and of the stored size.
    image_hashes: np.ndarray = field(default_factory=NO_HASHES.copy)
    is_predefined: bool = False  # True if the dataset defines this split, False if it was sampled.

    def __len__(self) -> int:
        return len(self.names)

    def get_center_crops(self, indices: np.ndarray, size: int) -> np.ndarray:
        """Return the center crops of the images `indices`: N x 3 x size x size."""
        offset = (self.images.shape[1] - size) // 2
        return self.images[indices, offset : offset + size, offset : offset + size].transpose(0, 3, 1, 2)

    @property
    def groups(self) -> np.ndarray:
        """N: each image's class, or its index without classes. Mismatched pairs come from different groups."""
        if self.labels is None or len(np.unique(self.labels)) < 2:
            return np.arange(len(self))
        return self.labels


@dataclass(frozen=True)
class PreparedDataset:
    key: str  # A hash of all splits.
    layout: str
    classes: list[str]
    train: DatasetSplit
    test: DatasetSplit
    skipped_images: list[str]  # "name: reason"
    source_fingerprint: str | None = (
        None  # A hash of the source files, which unlike `key` is independent of the JPEG decoder.
    )
    val: DatasetSplit | None = None
    is_published: bool = False  # True if the splits are those of a published layout.
    caption_source: str = ""  # The files and columns that were read.
    skipped_captions: list[str] = field(default_factory=list)  # "location: reason"; one may cover several captions
    skipped_caption_count: int = 0
    ignored_files: list[str] = field(default_factory=list)  # "name: reason"

    @property
    def splits(self) -> list[DatasetSplit]:
        return [split for split in (self.train, self.val, self.test) if split is not None]

    @property
    def duplicate_count(self) -> int:
        """The number of images that are identical to an earlier one, in any split."""
        hashes = np.concatenate([split.image_hashes for split in self.splits])
        return len(hashes) - len(np.unique(hashes))
