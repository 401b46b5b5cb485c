"""Assignment of splits and class labels to joined images, from their rows and their directories."""

import posixpath
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache

from hdgan.data import format1
from hdgan.data.join import JoinedImage
from hdgan.data.path_names import find_split_directories, is_shard_directory
from hdgan.data.records import Record, SplitName
from hdgan.data.sources.base import CaptionSource, ReadContext
from hdgan.runtime.errors import UserError

NO_LABEL = "(none)"


@dataclass(frozen=True, slots=True)
class _Assignment:
    image: JoinedImage
    split: SplitName | None
    label: str


def build_records(
    images: list[JoinedImage], sources: Sequence[CaptionSource], context: ReadContext
) -> Iterator[Record]:
    """Yield a record for each image that has captions or should have them, and report the other joined images."""
    is_format1 = context.config.reader_version == 1
    _check_any_captioned(images, context)
    images += _list_images_without_sidecar(images, context)
    # Images without captions do not affect the splits and classes of the others.
    captioned = [image for image in images if image.captions or is_format1]
    prefix = posixpath.commonpath({posixpath.dirname(image.name) for image in captioned})
    assignments = _assign_from_directories(images, prefix, context)

    has_train_list = any(not source.has_captions and source.lists_training_images for source in sources)
    valid_assignments = [
        assignment
        for assignment in assignments
        if (assignment.image.captions or is_format1) and (assignment.split or not has_train_list)
    ]
    present_splits = {assignment.split for assignment in valid_assignments}
    split_mapping = _map_splits(present_splits, is_format1)
    has_classes = len({assignment.label for assignment in valid_assignments}) > 1

    for assignment in assignments:
        image = assignment.image
        if has_train_list and not assignment.split:
            context.report.skip_image(image.name, "not in any split list", len(image.captions))
        elif not image.captions and not (image.expects_captions and assignment.split in present_splits):
            context.report.skip_image(image.name, image.error or "no caption")
        else:
            yield Record(
                name=image.name.removeprefix(f"{prefix}/"),
                image=image.image,
                captions=image.captions,
                label=(assignment.label or NO_LABEL) if has_classes else None,
                split=split_mapping.get(assignment.split),
                error=None if image.captions else image.error,
            )


def _check_any_captioned(images: list[JoinedImage], context: ReadContext) -> None:
    if not any(image.captions for image in images):
        report = context.report
        raise UserError(
            f"{report.caption_source} gives no image in {context.index.root} a caption "
            f"({'; '.join(report.skipped_captions[:3]) or 'it has no rows'}). Check the file names and the captions."
        )


def _list_images_without_sidecar(images: list[JoinedImage], context: ReadContext) -> list[JoinedImage]:
    """Return the unjoined images in directories whose other images have sidecar files."""
    index = context.index
    directories = {
        posixpath.dirname(image.name)
        for image in images
        if image.caption_source and image.caption_source.kind == "folder"
    }
    if not directories:
        return []
    return [
        JoinedImage(name, index.get_image(name), expects_captions=True)
        for name in index.images
        if name not in index.used_names
        and (posixpath.dirname(name) in directories or context.config.reader_version == 1)
    ]


def _assign_from_directories(images: list[JoinedImage], prefix: str, context: ReadContext) -> list[_Assignment]:
    """Complete each image's split and label from its directories. Those in `prefix` are common to all images."""
    is_format1 = context.config.reader_version == 1
    directories = {posixpath.dirname(name) for name in (*context.index.images, *(image.name for image in images))}
    split_directories = (format1.find_split_directories if is_format1 else find_split_directories)(directories)
    prefix_depth = prefix.count("/") + bool(prefix)

    @cache
    def parse_directory(directory: str) -> tuple[SplitName | None, str]:
        names = directory.split("/") if directory else []
        splits = [split_directories.get("/".join(names[: depth + 1])) for depth in range(len(names))]
        label_names = [
            name
            for name, split in zip(names[prefix_depth:], splits[prefix_depth:], strict=True)
            if not split and name.lower() != "images"
        ]
        is_below_prefix = f"{directory}/".startswith(f"{prefix}/") and not is_format1
        matched_splits = [split for split in splits[prefix_depth if is_below_prefix else 0 :] if split]
        if not is_format1:  # train/val/ is a validation split.
            matched_splits.sort(key=lambda split: split == "train")
        return next(iter(matched_splits), None), "/".join(label_names)

    assignments = []
    for image in images:
        directory, _, file_name = image.name.rpartition("/")
        if not is_format1 and is_shard_directory(directory.rpartition("/")[2], file_name):
            directory = posixpath.dirname(directory)
        split, label = parse_directory(directory)
        # Rows may subdivide train/ or val/, as Karpathy's splits do, but they may not train on test/.
        if split == "test" and image.split == "train" and not is_format1:
            assert image.split_source
            raise UserError(
                f"{image.name} is in two splits: train in {image.split_source.name}, and test by its directory. "
                "Correct that file, or move the image."
            )
        assignments.append(_Assignment(image, image.split or split, image.label or label))
    return assignments


def _map_splits(present_splits: set[SplitName | None], is_format1: bool) -> dict[SplitName | None, SplitName]:
    """Map the `present` splits to those of the prepared dataset. An empty result means that none is predefined."""
    if not (present_splits & {"val", "test"} and present_splits & {"train", None}):
        return {}
    return {
        None: "train",
        "train": "train",
        "val": "val" if "test" in present_splits and not is_format1 else "test",
        "test": "test",
    }
