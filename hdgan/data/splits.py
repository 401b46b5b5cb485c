"""Partitioning of records into training, validation and test splits."""

from collections import defaultdict
from collections.abc import Sequence

from hdgan.data.config import DataConfig
from hdgan.data.filtering import get_sort_key
from hdgan.data.records import SPLIT_NAMES, Record, SplitName
from hdgan.runtime.cache import compute_hash


def partition_records(records: Sequence[Record], config: DataConfig) -> dict[SplitName, list[Record]]:
    """Keep the splits that the dataset defines and sample the others from the training records.

    The test split is sampled first, so `val_fraction` does not change it.
    """
    splits: list[SplitName] = [record.split or "train" for record in records]
    fractions: dict[SplitName, float] = {
        "test": 0 if any(record.split for record in records) else config.test_share,
        "val": 0 if "val" in splits else config.val_fraction,
    }
    if any(fractions.values()):
        candidates = [index for index, split in enumerate(splits) if split == "train"]
        groups = _rank_groups(records, candidates, config)
        for split, fraction in fractions.items():
            selected, groups = _take_groups(groups, round(fraction * len(candidates)))
            for index in selected:
                splits[index] = split
    partition: dict[SplitName, list[Record]] = {split: [] for split in SPLIT_NAMES}
    for record, split in zip(records, splits, strict=True):
        partition[split].append(record)
    return partition


def _rank_groups(records: Sequence[Record], indices: list[int], config: DataConfig) -> list[list[int]]:
    """Group the indices of identical images, in pseudorandom order.

    The order comes from a hash of each label and name, so adding images moves few others between splits.
    """
    groups = defaultdict(list)
    for index in sorted(indices, key=lambda index: compute_hash(config.split_seed, *get_sort_key(records[index]))):
        groups[records[index].get_content_hash() if config.reader_version > 1 else index].append(index)
    return list(groups.values())


def _take_groups(groups: list[list[int]], target_count: int) -> tuple[list[int], list[list[int]]]:
    """Return about `target_count` indices from whole groups, and the remaining groups (at least one)."""
    selected: list[int] = []
    remaining = []
    for group in groups[:-1]:
        if len(group) <= 2 * (target_count - len(selected)):  # The count does not move away from the target.
            selected += group
        else:
            remaining.append(group)
    return selected, remaining + groups[-1:]
