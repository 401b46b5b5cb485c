"""CUB-200-2011 as it is published, with the captions of Reed et al."""

import posixpath
import re
from collections.abc import Iterator
from pathlib import Path

from hdgan.data.file_index import FileIndex, has_match, is_image_name, list_entries
from hdgan.data.layouts.base import DOWNLOAD_HINT, Layout
from hdgan.data.records import Box, Record, SplitName
from hdgan.data.sources.base import ReadContext
from hdgan.runtime.errors import UserError

# fmt: off
TEST_CLASSES = {
    1, 4, 6, 8, 9, 14, 23, 29, 31, 33, 34, 35, 36, 37, 38, 43, 49, 51, 53, 66, 72, 79, 83, 84, 86, 91, 95, 96, 98, 101,
    102, 103, 112, 114, 119, 121, 130, 135, 138, 147, 156, 163, 165, 166, 180, 183, 185, 186, 187, 197,
}
# fmt: on
IMAGE_PATTERNS = ("cub_200_2011", "images", "images.txt", "bounding_boxes.txt", "image_class_labels.txt")
UNPACK_HINT = f"Unpack CUB_200_2011.tgz there; {DOWNLOAD_HINT}"


def matches(root: Path) -> bool:
    return has_match(root, "cub_200_2011/images*", "text_c10/[0-9][0-9][0-9].*")


def is_original(root: Path) -> bool:
    """Test whether the images have CUB's names, such as `Laysan_Albatross_0002_1027.jpg`."""
    directory = next((Path(entry) for entry in list_entries(root) if entry.name.lower() == "cub_200_2011"), root)
    names = [entry.name for child in list_entries(directory / "images") for entry in list_entries(child.path)]
    images = list(filter(is_image_name, names))
    return 2 * sum(bool(re.fullmatch(r"\D+_\d{4}_\d+\.\w+", name)) for name in images) > len(images)


def read_records(context: ReadContext) -> Iterator[Record]:
    index = context.index
    names, labels, boxes = (
        _read_values_by_id(index, "images.txt"),
        _read_values_by_id(index, "image_class_labels.txt"),
        read_crop_boxes(index),
    )
    if not index.glob("*text_c10/*.txt"):
        raise index.make_missing_file_error(
            "the captions, text_c10/<class>/<image>.txt", f"Add text_c10; {DOWNLOAD_HINT}"
        )
    for image_id, name in names.items():
        if not labels.get(image_id, "").isdecimal():
            raise UserError(f"image_class_labels.txt in {index.root} has no class for image {image_id}. {UNPACK_HINT}")
        key = posixpath.splitext(name)[0]
        image = index.find(f"{_get_metadata_prefix(index)}images/{name}")
        captions, error = index.read_captions(
            index.find(f"text_c10/{key}.txt", f"{_get_metadata_prefix(index)}text_c10/{key}.txt")
        )
        split: SplitName = "test" if int(labels[image_id][:9]) in TEST_CLASSES else "train"
        path = index.get_image(image) if image else None
        yield Record(name, path, captions, posixpath.dirname(name), split, boxes[key], error=error)


def read_crop_boxes(index: FileIndex) -> dict[str, Box]:
    """Return a square for each `<class>/<image>`, centered on its bounding box and 1.5 times its longer edge."""
    boxes = _read_values_by_id(index, "bounding_boxes.txt")
    crop_boxes: dict[str, Box] = {}
    for image_id, name in _read_values_by_id(index, "images.txt").items():
        try:
            left, top, width, height = (int(float(value)) for value in boxes[image_id].split())
        except KeyError, ValueError, OverflowError:
            raise UserError(
                f"bounding_boxes.txt in {index.root} has no box for image {image_id}. {UNPACK_HINT}"
            ) from None
        x, y, radius = left + width // 2, top + height // 2, 3 * max(width, height) // 4
        crop_boxes[posixpath.splitext(index.to_relative_path(name))[0]] = (
            x - radius,
            y - radius,
            x + radius,
            y + radius,
        )
    return crop_boxes


def _get_metadata_prefix(index: FileIndex) -> str:
    return "" if index.find("bounding_boxes.txt") else "CUB_200_2011/"


def _read_values_by_id(index: FileIndex, file: str) -> dict[str, str]:
    """Return the values by image ID from a file with one ID and one value per line."""
    lines = index.read_text(index.require_file(_get_metadata_prefix(index) + file, UNPACK_HINT)).split("\n")
    return {cells[0]: cells[1].strip() for line in lines if len(cells := line.split(maxsplit=1)) == 2}


LAYOUT = Layout(
    "birds",
    "CUB_200_2011/ and text_c10/",
    matches,
    read_records,
    (*IMAGE_PATTERNS, "text_c10"),
    caption_patterns=("*text_c10/*.txt",),
    caption_source="text_c10/*.txt",
    is_original=is_original,
)
