"""HDGAN's COCO: pickled names, captions and embeddings, and the images in `coco_official/`."""

import posixpath
from collections.abc import Iterator
from pathlib import Path

from hdgan.data.file_index import has_match
from hdgan.data.layouts import pickle_split
from hdgan.data.layouts.base import DOWNLOAD_HINT, Layout
from hdgan.data.records import Record
from hdgan.data.safe_pickle import load_pickle
from hdgan.data.sources.base import ReadContext

MAX_CAPTIONS_PER_IMAGE = 100  # An image has about five. A small pickle can reference one long list many times.


def matches(root: Path) -> bool:
    return has_match(root, "train/captions.pickle")


def read_records(context: ReadContext) -> Iterator[Record]:
    index = context.index
    for split in pickle_split.iter_splits(context):
        file = index.require_file(
            f"{split.directory}/captions.pickle", f"It comes with the other pickles; {DOWNLOAD_HINT}"
        )
        stored = load_pickle(index.get_path(file))
        if not isinstance(stored, dict) or not all(isinstance(captions, list) for captions in stored.values()):
            raise split.make_invalid_file_error(file, "it does not map file names to lists of captions")
        by_key = {(pickle_split.decode_text(name) or "").removesuffix(".jpg"): texts for name, texts in stored.items()}
        for key in sorted(by_key.keys() - set(split.keys)):
            context.report.skip_captions(f"{file}, {key}", "not listed in filenames.pickle", len(by_key[key]))
        for key, (image, _), embeddings in zip(split.keys, split.load_images(), split.load_embeddings(), strict=True):
            captions = [pickle_split.decode_text(text) or "" for text in by_key.get(key, [])[:MAX_CAPTIONS_PER_IMAGE]]
            yield Record(f"{posixpath.basename(key)}.jpg", image, captions, split=split.name, embeddings=embeddings)


REQUIRED_FILES = "the pickles in train/ and val/, and coco_official/"
LAYOUT = Layout(
    "hdgan_coco",
    REQUIRED_FILES,
    matches,
    read_records,
    pickle_split.ROOT_PATTERNS,
    ("coco",),
    caption_source="*/captions.pickle",
)
