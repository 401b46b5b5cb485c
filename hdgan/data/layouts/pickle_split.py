"""Common code of the StackGAN-style layouts: a directory of pickles per split, each in the order of its keys."""

import posixpath
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from hdgan.data.file_index import FileIndex, get_stem
from hdgan.data.layouts import birds, coco, flowers
from hdgan.data.layouts.base import DOWNLOAD_HINT, Layout
from hdgan.data.records import Box, ImageSource, Record, SplitName
from hdgan.data.safe_pickle import load_pickle
from hdgan.data.sources.base import ReadContext
from hdgan.runtime.errors import UserError

ROOT_PATTERNS = (
    "train",
    "test",
    "val",
    "text",
    "text_c10",
    *flowers.IMAGE_PATTERNS,
    *birds.IMAGE_PATTERNS,
    *coco.IMAGE_PATTERNS,
)
CAPTION_PATTERNS = ("text/*.txt", "*text_c10/*.txt")
DATASET_NAMES = ("flowers", "birds", "coco")


class PickledSplit:
    def __init__(self, index: FileIndex, directories: dict[SplitName, str], split: SplitName) -> None:
        self.index, self.directories, self.directory, self.name = index, directories.values(), directories[split], split
        file = index.require_file(
            f"{self.directory}/filenames.pickle", f"It comes with the other pickles; {DOWNLOAD_HINT}"
        )
        self.keys = [_parse_key(index, value, file) for value in self._load_list(file)]
        if len(set(self.keys)) < len(self.keys):
            raise self.make_invalid_file_error(file, "it repeats names")

    def load_labels(self) -> list[str | None]:
        """Return the class names of the official layouts. CUB's keys contain the class; Oxford-102's do not."""
        directories = [posixpath.dirname(key) for key in self.keys]
        if all(directory[:3].isdecimal() or directory.startswith("class_") for directory in directories):
            return list(directories)
        if not self.index.glob(*(f"{directory}/class_info.pickle" for directory in self.directories)):
            return [None] * len(self.keys)
        file = self.index.require_file(
            f"{self.directory}/class_info.pickle", f"The other split has one; {DOWNLOAD_HINT}"
        )
        class_ids = self._load_per_key(file)
        if not all(isinstance(class_id, int | np.integer) for class_id in class_ids):
            raise self.make_invalid_file_error(file, "a class is not a number")
        return [flowers.format_class_name(class_id) for class_id in class_ids]

    def load_embeddings(self) -> Sequence[np.ndarray]:
        file = self.index.require_file(
            f"{self.directory}/char-CNN-RNN-embeddings.pickle", f"Add the embeddings; {DOWNLOAD_HINT}"
        )
        values = self._load_per_key(file)
        if not all(isinstance(value, np.ndarray) and value.ndim == 2 and value.dtype.kind == "f" for value in values):
            raise self.make_invalid_file_error(file, "it is not a captions x values array per image")
        if len({value.shape[1] for value in values}) > 1 or not all(np.isfinite(value).all() for value in values):
            raise self.make_invalid_file_error(file, "its embeddings differ in length or are not finite")
        return values

    def load_images(self) -> Sequence[tuple[ImageSource | None, Box | None]]:
        """Return the original files if all exist, or else the pickled copies, which are small and already resized."""
        files = {get_stem(name).lower(): name for name in self.index.images}
        image_names = [files.get(posixpath.basename(key).lower()) for key in self.keys]
        copies = self.index.glob(f"{self.directory}/[0-9]*images.pickle")
        if copies and not all(image_names):
            largest_file = max(copies, key=lambda name: (len(name), name))
            arrays = self._load_per_key(largest_file)
            if not all(isinstance(array, np.ndarray) and array.dtype == np.uint8 for array in arrays):
                raise self.make_invalid_file_error(largest_file, "it is not a list of uint8 images")
            return [(array, None) for array in arrays]
        if self.keys and not any(image_names):
            raise self.index.make_missing_file_error(
                f"the images, such as {self.keys[0]}.jpg", f"Unpack the official archive there; {DOWNLOAD_HINT}"
            )
        is_cub = any(name and name.lower().startswith("cub_200_2011/") for name in image_names)
        boxes = birds.read_crop_boxes(self.index) if is_cub or self.index.find("bounding_boxes.txt") else {}
        return [
            (self.index.get_image(name) if name else None, boxes.get(key))
            for name, key in zip(image_names, self.keys, strict=True)
        ]

    def iter_records(self) -> Iterator[Record]:
        """Yield the records, with captions from one text file per image."""
        caption_files = {get_stem(name).lower(): name for name in self.index.glob(*CAPTION_PATTERNS)}
        if not caption_files:
            raise self.index.make_missing_file_error(
                "the captions, in text_c10/ or text/", f"Add that directory; {DOWNLOAD_HINT}"
            )
        for key, label, (image, box) in zip(self.keys, self.load_labels(), self.load_images(), strict=True):
            caption_file = self.index.find(f"text_c10/{key}.txt", f"text/{key}.txt") or caption_files.get(
                posixpath.basename(key).lower()
            )
            captions, error = self.index.read_captions(caption_file)
            yield Record(f"{key.removeprefix('jpg/')}.jpg", image, captions, label, self.name, box, error=error)

    def make_invalid_file_error(self, file: str, reason: str) -> UserError:
        return UserError(f"{self.index.root / file} cannot be used: {reason}. Get it again from its source.")

    def _load_list(self, file: str) -> Any:
        values = load_pickle(self.index.get_path(file))
        if not (isinstance(values, list) or (isinstance(values, np.ndarray) and values.ndim)):
            raise self.make_invalid_file_error(file, "it is not a list")
        return values

    def _load_per_key(self, file: str) -> Any:
        values = self._load_list(file)
        if len(values) != len(self.keys):
            raise self.make_invalid_file_error(
                file, f"it has {len(values):,} entries for {len(self.keys):,} names in filenames.pickle"
            )
        return values


def iter_splits(context: ReadContext) -> Iterator[PickledSplit]:
    """Yield the splits. `val/` is the test split unless `test/` exists too."""
    index = context.index
    directories: dict[SplitName, str] = {"train": "train", "test": "test"}
    if index.find("val/filenames.pickle"):
        if not index.find("test/filenames.pickle"):
            directories["test"] = "val"
        elif context.config.reader_version > 1:
            directories["val"] = "val"
    return (PickledSplit(index, directories, split) for split in directories)


def decode_text(value: object) -> str | None:
    return value.decode("latin1") if isinstance(value, bytes) else value if isinstance(value, str) else None


def _parse_key(index: FileIndex, value: object, file: str) -> str:
    if not (name := decode_text(value)) or len(name) > 1000:
        raise UserError(f"{index.root / file} is not a list of file names. Get it again from its source.")
    return index.to_relative_path(name).removesuffix(".jpg")


def make_layout(
    name: str,
    required_files: str,
    matches: Callable[[Path], bool],
    read_records: Callable[[ReadContext], Iterator[Record]],
) -> Layout:
    """Return a layout whose splits are pickles, and whose captions are text files."""
    return Layout(
        name,
        required_files,
        matches,
        read_records,
        ROOT_PATTERNS,
        DATASET_NAMES,
        caption_patterns=CAPTION_PATTERNS,
        caption_source="text_c10/*.txt or text/*.txt",
    )
