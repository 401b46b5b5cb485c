"""The pickles of StackGAN and HDGAN for birds and flowers, with their char-CNN-RNN embeddings."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from hdgan.data.file_index import has_match
from hdgan.data.layouts import pickle_split
from hdgan.data.records import Record
from hdgan.data.sources.base import ReadContext


def matches(root: Path) -> bool:
    return has_match(root, "train/char-cnn-rnn-embeddings.pickle", "train/[0-9]*images.pickle")


def read_records(context: ReadContext) -> Iterator[Record]:
    for split in pickle_split.iter_splits(context):
        for embeddings, record in zip(split.load_embeddings(), split.iter_records(), strict=True):
            yield replace(record, embeddings=embeddings)


REQUIRED_FILES = "the pickles in train/ and test/, and text_c10/"
LAYOUT = pickle_split.make_layout("stackgan", REQUIRED_FILES, matches, read_records)
