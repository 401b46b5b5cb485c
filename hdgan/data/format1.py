"""The rules of `data.reader_version=1`, which reproduce the records of runs and models that were stored in format 1."""

import re
from collections.abc import Iterable, Sequence

from hdgan.data.file_index import FileIndex
from hdgan.data.path_names import SPLIT_ALIASES
from hdgan.data.records import SplitName

CAPTION_COLUMNS = ("caption", "text", "prompt", "description", "sentence", "comment")
TABLE_PATTERNS = (
    *("metadata.jsonl", "metadata.csv", "metadata.tsv"),
    *("captions.jsonl", "captions.csv", "captions.tsv", "captions.txt", "*.token.txt", "*.token"),
)


def list_table_groups(index: FileIndex) -> list[list[str]]:
    """Return groups of table files in order of precedence. The first group with captions is the only one read."""
    named = [index.glob(pattern) or index.glob(f"*/{pattern}") for pattern in TABLE_PATTERNS]
    top_level = [name for name in index.glob("*.csv", "*.tsv", "*.jsonl") if "/" not in name]
    return [*named, top_level, index.glob("*.parquet")]


def infer_split_from_name(name: str) -> SplitName | None:
    splits = {_get_split(word) for word in re.split(r"[\W\d_]", name)} - {None}
    return splits.pop() if len(splits) == 1 else None


def find_split_directories(directories: Iterable[str]) -> dict[str, SplitName]:
    """Map each path whose last component is exactly a split alias to its split."""
    paths: Iterable[Sequence[str]] = (directory.split("/") for directory in directories)
    return {
        "/".join(names[: depth + 1]): split
        for names in paths
        for depth, name in enumerate(names)
        if (split := _get_split(name))
    }


def _get_split(word: str) -> SplitName | None:
    split = SPLIT_ALIASES.get(word.lower())
    return "test" if split == "val" else split
