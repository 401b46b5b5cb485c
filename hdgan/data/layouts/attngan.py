"""The directories of AttnGAN and DF-GAN: pickled lists of names, captions in `text/`, the official images."""

from collections.abc import Iterator
from pathlib import Path

from hdgan.data.file_index import has_match
from hdgan.data.layouts import pickle_split
from hdgan.data.records import Record
from hdgan.data.sources.base import ReadContext


def matches(root: Path) -> bool:
    return has_match(root, "train/filenames.pickle")


def read_records(context: ReadContext) -> Iterator[Record]:
    for split in pickle_split.iter_splits(context):
        yield from split.iter_records()


REQUIRED_FILES = "train/filenames.pickle, test/filenames.pickle, text/ and the images"
LAYOUT = pickle_split.make_layout("attngan", REQUIRED_FILES, matches, read_records)
