"""Oxford-102 as it is published, with the captions of Reed et al."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from hdgan.data.file_index import get_stem, has_match, list_entries
from hdgan.data.layouts.base import DOWNLOAD_HINT, Layout
from hdgan.data.records import Record, SplitName
from hdgan.data.sources.base import ReadContext

PUBLISHED_IMAGE_COUNT, CLASS_COUNT = 8189, 102
TEST_CLASSES = range(1, 21)
IMAGE_PATTERNS = ("jpg", "102flowers")


def format_class_name(class_id: int) -> str:
    return f"class_{class_id:05}"


def matches(root: Path) -> bool:
    return has_match(root, "imagelabels.mat", "text_c10/class_0*")


def is_original(root: Path) -> bool:
    """Test for Oxford-102's class directories or, for a subset of the classes, for its `imagelabels.mat`."""
    class_names = {entry.name.lower() for entry in list_entries(root / "text_c10") if entry.is_dir()}
    if class_names == {format_class_name(class_id) for class_id in range(1, CLASS_COUNT + 1)}:
        return True
    if has_match(root, "imagelabels.mat"):
        from scipy.io import whosmat

        with suppress(Exception):  # SciPy raises many exception types for a file that is not a MAT file.
            return any(shape == (1, PUBLISHED_IMAGE_COUNT) for _, shape, _ in whosmat(root / "imagelabels.mat"))
    return False


def read_records(context: ReadContext) -> Iterator[Record]:
    index = context.index
    # The captions' directories give the classes, so `imagelabels.mat` is not needed.
    caption_files = {
        match[2]: (name, int(match[1]))
        for name in index.glob("text_c10/*")
        if (match := re.fullmatch(r"text_c10/class_(\d{1,5})/(.+)\.txt", name.lower()))
    }
    images = {get_stem(name).lower(): name for name in index.images}
    if not images:
        raise index.make_missing_file_error(
            "the images, such as jpg/image_00001.jpg", f"Unpack 102flowers.tgz there; {DOWNLOAD_HINT}"
        )
    if not caption_files:
        raise index.make_missing_file_error(
            "the captions, such as text_c10/class_00001/image_06734.txt", f"Add text_c10; {DOWNLOAD_HINT}"
        )
    for key in images.keys() | caption_files.keys():
        caption_file, class_id = caption_files.get(key, (None, 0))
        captions, error = index.read_captions(caption_file)
        image = index.get_image(images[key]) if key in images else None
        split: SplitName = "test" if class_id in TEST_CLASSES else "train"
        yield Record(f"{key}.jpg", image, captions, format_class_name(class_id), split, error=error)


LAYOUT = Layout(
    "flowers",
    "jpg/ and text_c10/",
    matches,
    read_records,
    (*IMAGE_PATTERNS, "text_c10"),
    caption_patterns=("text_c10/*.txt",),
    caption_source="text_c10/*.txt",
    is_original=is_original,
)
