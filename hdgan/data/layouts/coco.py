"""COCO 2014 or 2017 as it is published. The validation images are the test split."""

import json
import posixpath
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from hdgan.data.file_index import has_match
from hdgan.data.layouts.base import DOWNLOAD_HINT, Layout
from hdgan.data.records import Record, SplitName
from hdgan.data.sources.base import ReadContext
from hdgan.runtime.errors import UserError

IMAGE_PATTERNS = ("train201[47]", "val201[47]", "images", "coco_official")


def matches(root: Path) -> bool:
    return has_match(root, "annotations/captions_*201[47].json", "train201[47]", "val201[47]", "images/train201[47]")


def read_records(context: ReadContext) -> Iterator[Record]:
    index = context.index
    # The two years partition the same images differently, so only one is read.
    for year in (2017, 2014):
        if subsets := [name for name in (f"train{year}", f"val{year}") if index.glob(f"{name}/*", f"*/{name}/*")]:
            break
    else:
        raise index.make_missing_file_error(
            "the images, in train2017/ and val2017/ or those of 2014", f"Unpack them there; {DOWNLOAD_HINT}"
        )
    hint = f"Unpack annotations_trainval{year}.zip there, or select other captions with data.captions; {DOWNLOAD_HINT}"
    files = {subset: index.require_file(f"annotations/captions_{subset}.json", hint) for subset in subsets}
    context.report.caption_source = "; ".join(f"{file} (column caption)" for file in files.values())
    context.report.ignored_files += [
        f"{file}: its images are not read"
        for file in index.glob("annotations/captions_*")
        if file not in files.values()
    ]
    for subset, file in files.items():
        # A single subset, usually the validation images, is partitioned like a dataset without splits.
        split: SplitName | None = None if len(subsets) == 1 else "train" if subset == subsets[0] else "test"
        for name, captions in _read_captions(context, file).items():
            name = index.to_relative_path(name)
            image = context.find_image(f"{subset}/{name}", f"images/{subset}/{name}", f"coco_official/{subset}/{name}")
            yield Record(posixpath.basename(name), image, captions, split=split)


def _read_captions(context: ReadContext, file: str) -> dict[str, list[str]]:
    try:
        document, by_id = json.loads(context.index.read_text(file)), defaultdict(list)
        for annotation in document["annotations"]:
            by_id[annotation["image_id"]].append(str.strip(annotation["caption"] or ""))
        by_name = {str.strip(image["file_name"]): by_id[image["id"]] for image in document["images"]}
        image_ids = {image["id"] for image in document["images"]}
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise UserError(
            f"{context.index.root / file} is not a COCO caption file ({error!r:.100}). Download it again."
        ) from None
    for image_id, captions in by_id.items():
        if image_id not in image_ids:
            context.report.skip_captions(f"{file}, image_id {image_id}", "no such entry in `images`", len(captions))
    return by_name


LAYOUT = Layout(
    "coco", "annotations/, train2017/ and val2017/", matches, read_records, (*IMAGE_PATTERNS, "annotations")
)
