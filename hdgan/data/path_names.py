"""Splits and class labels that the names of files and directories imply."""

import re
from collections import defaultdict
from collections.abc import Iterable

from hdgan.data.records import SplitName

SPLIT_ALIASES: dict[str, SplitName] = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing", "eval"), "test"),
}
_WORD_BOUNDARY = re.compile(r"[\W\d_]+|(?<=[a-z])(?=[A-Z])")
_JOINED_SUFFIX = re.compile(rf"\b({'|'.join(SPLIT_ALIASES)})(set|images|data|list)\b")
_SHARD_NAME = re.compile(r"\d{5,}")


def split_words(name: str) -> list[str]:
    """Split a snake_case or camelCase name into lower-case words, without digits."""
    return _JOINED_SUFFIX.sub(r"\1 \2", _WORD_BOUNDARY.sub(" ", name).lower()).split()


def infer_split_from_name(name: str) -> SplitName | None:
    """Return the split in a name such as `train_captions` or `devImages`, or None unless there is exactly one."""
    splits = {SPLIT_ALIASES[word] for word in split_words(name) if word in SPLIT_ALIASES}
    return splits.pop() if len(splits) == 1 else None


def is_shard_directory(directory_name: str, file_name: str) -> bool:
    """Test for img2dataset's numbered directories, whose number is the prefix of each file name."""
    return file_name.startswith(directory_name) and bool(_SHARD_NAME.fullmatch(directory_name))


def find_split_directories(directories: Iterable[str]) -> dict[str, SplitName]:
    """Map the paths among `directories` and their ancestors that are splits to their split.

    A name that contains a split alias can be a class (`test_tube`, `train`), so its siblings decide.
    """
    children = defaultdict(set)
    for directory in directories:
        while directory:
            directory, _, name = directory.rpartition("/")
            children[directory].add(name)
    return {
        f"{parent}/{name}".removeprefix("/"): split
        for parent, names in children.items()
        for name, split in _find_split_siblings(names, infer_split_from_name(parent)).items()
    }


def _find_split_siblings(names: set[str], parent_split: SplitName | None) -> dict[str, SplitName]:
    splits = {name: split for name in names if (split := infer_split_from_name(name))}
    if len(splits) == len(names) and len(set(splits.values())) > 1:
        return splits
    if len(names) == 1:  # test/test/ is a split, but test/train/ is a class.
        return {
            name: split
            for name, split in splits.items()
            if name.lower() in SPLIT_ALIASES and parent_split in (None, split)
        }
    # Names that are equal without their split alias, such as images, train_images and test_images.
    groups = defaultdict(list)
    for name in names:
        groups[tuple(word for word in split_words(name) if word not in SPLIT_ALIASES)].append(name)
    sibling_splits: dict[str, SplitName] = {}
    for other_words, group in groups.items():
        has_held_out = any(splits.get(name) in ("val", "test") for name in group)
        if has_held_out and (len(group) > 1 or not other_words):
            sibling_splits |= {name: splits[name] for name in group if name in splits}
    return sibling_splits
