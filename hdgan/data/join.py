"""The join of caption rows to images, with the checks that sources agree."""

import posixpath
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby

from hdgan.data.captions import have_same_text
from hdgan.data.file_index import FileIndex, is_image_name, normalize_filename
from hdgan.data.path_names import infer_split_from_name
from hdgan.data.records import ImageFile, SplitName
from hdgan.data.sources.base import CaptionRow, CaptionSource, ReadContext
from hdgan.runtime.errors import UserError


@dataclass(slots=True, eq=False)
class JoinedImage:
    """An image with the values of all rows that refer to it."""

    name: str
    image: ImageFile
    captions: list[str] = field(default_factory=list)
    caption_source: CaptionSource | None = None
    expects_captions: bool = False  # True if a source with captions lists it.
    label: str | None = None
    split: SplitName | None = None
    split_source: CaptionSource | None = None
    error: str | None = None


def join_sources(sources: Sequence[CaptionSource], context: ReadContext) -> list[JoinedImage]:
    """Return each image that a row refers to. Report rows without an image, and raise UserError on a conflict."""
    join = _Join(context)
    for _, group in groupby(sources, key=lambda source: source.group):
        for source in group:
            for row in source.read_rows():
                join.add_row(source, row)
        join.check_repeated_captions()
    return join.images


class _Join:
    def __init__(self, context: ReadContext) -> None:
        self.index, self.report = context.index, context.report
        self.is_format1 = context.config.reader_version == 1
        self.should_concatenate = self.is_format1 or bool(context.config.captions)
        self.resolver = ImageResolver(context.index)
        self.images: list[JoinedImage] = []
        self.images_by_key: dict[Hashable, JoinedImage] = {}
        # Captions of the current source group for images that an earlier group has captioned.
        self.repeated_captions: dict[JoinedImage, tuple[CaptionSource, list[str]]] = {}

    def add_row(self, source: CaptionSource, row: CaptionRow) -> None:
        image = self._find_embedded_image(source, row) if row.image else self._find_image_file(source, row)
        if source.has_captions and (image is None or not row.captions):
            reason = row.error or ("no caption" if image else f"no image matches {row.name!r:.200}")
            self.report.skip_captions(source.format_location(row), reason, len(row.captions) or 1)
        if image is None:
            return
        image.expects_captions |= source.has_captions
        image.label, image.error = image.label or row.label, image.error or row.error
        if row.split and image.split != row.split:
            self._set_split(image, row.split, source, row)
        if not row.captions:
            return
        image.caption_source = image.caption_source or source
        if self.should_concatenate or image.caption_source.group == source.group:
            image.captions += row.captions
        else:
            self.repeated_captions.setdefault(image, (source, []))[1].extend(row.captions)

    def check_repeated_captions(self) -> None:
        for image, (source, captions) in self.repeated_captions.items():
            if not have_same_text(image.captions, captions):
                assert image.caption_source
                raise UserError(
                    f"{image.caption_source.name} and {source.name} in {self.index.root} give different captions for "
                    f"{image.name}: {image.captions!r:.100} and {captions!r:.100}. Select one with "
                    f"data.captions='{image.caption_source.name}' or data.captions='{source.name}'."
                )
        self.repeated_captions.clear()

    def _set_split(self, image: JoinedImage, split: SplitName, source: CaptionSource, row: CaptionRow) -> None:
        if image.split_source is None:
            image.split, image.split_source = split, source
        elif not self.is_format1:
            raise UserError(
                f"{image.name} is in two splits: {image.split} in {image.split_source.name}, and {split} in "
                f"{source.format_location(row)}. Remove it from one split, or select the files to read with "
                "data.captions."
            )

    def _find_image_file(self, source: CaptionSource, row: CaptionRow) -> JoinedImage | None:
        name = self.resolver.resolve(source, row)
        return self._get_file_entry(name) if name else None

    def _get_file_entry(self, name: str) -> JoinedImage:
        if name not in self.images_by_key:
            self.images_by_key[name] = self._add_image(name, self.index.get_image(name))
        return self.images_by_key[name]

    def _find_embedded_image(self, source: CaptionSource, row: CaptionRow) -> JoinedImage:
        """Identify an image inside an archive by its content."""
        assert row.image
        content_hash = row.image.content_hash
        if not self.is_format1 and (names := self._files_by_hash.get(content_hash)):  # The archive is also unpacked.
            base_name = posixpath.basename(row.name)
            return self._get_file_entry(next((n for n in names if posixpath.basename(n) == base_name), names[0]))
        if source.kind != "parquet":
            return self._add_image(row.name, row.image)
        # A Parquet table with one row per caption repeats the image. Copies in different splits remain separate.
        keys = [(content_hash, source.name, row.name), (content_hash, None if self.is_format1 else row.split)]
        image = next((self.images_by_key[key] for key in keys if key in self.images_by_key), None)
        image = image or self._add_image(row.name, row.image)
        self.images_by_key |= dict.fromkeys(keys, image)
        return image

    def _add_image(self, name: str, image_file: ImageFile) -> JoinedImage:
        self.images.append(JoinedImage(name, image_file))
        return self.images[-1]

    @cached_property
    def _files_by_hash(self) -> dict[int, list[str]]:
        names = defaultdict(list)
        for name in self.index.images:
            names[self.index.content_hashes[name]].append(name)
        return names


class ImageResolver:
    """Resolves the image names in rows, which often omit the directory or the extension."""

    def __init__(self, index: FileIndex) -> None:
        self.index = index

    def resolve(self, source: CaptionSource, row: CaptionRow) -> str | None:
        """Return the indexed image that `row.name` refers to, or None. Raise UserError if several match."""
        if not row.name:
            return None
        index, directory = self.index, source.directory
        name = row.name.replace("\\", "/")
        relative = posixpath.join(directory, name) if directory else name
        if (matched_name := index.find(relative)) and is_image_name(matched_name):
            return matched_name
        # A table that has images under its own directory does not refer to others by their base name.
        prefix = f"{directory}/" if directory in self._image_directories else ""
        name = index.to_relative_path(relative).removeprefix(f"{directory}/")
        if "/" in name or not prefix:
            matched_name = index.find(name, name.removeprefix(f"{index.root.name}/"))
            if matched_name and is_image_name(matched_name):
                return matched_name
        suffix = "/" + normalize_filename(name)
        parent, short_name = posixpath.split(suffix)
        images = (
            index.list_images_named(short_name, parent)
            if "/" in name
            else index.images_by_short_name.get(short_name, [])
        )
        candidates = [image for image in images if image.startswith(prefix) and _has_path_suffix(image, suffix)]
        if len(candidates) > 1 and row.split:
            candidates = _filter_by_split(candidates, row.split)
        if len(candidates) > 1 and len({index.content_hashes[image] for image in candidates}) > 1:
            raise UserError(
                f"{index.root}/{source.format_location(row)}: {row.name} could be {' or '.join(candidates[:2])}. "
                "Give its whole path."
            )
        return candidates[0] if candidates else None

    @cached_property
    def _image_directories(self) -> set[str]:
        """The directories below the root that contain an image at any depth."""
        directories = set()
        for name in self.index.images:
            while (name := posixpath.dirname(name)) and name not in directories:
                directories.add(name)
        return directories


def _filter_by_split(images: list[str], split: SplitName) -> list[str]:
    """Prefer images in a directory of `split`, then, for a held-out split, in one of the other held-out split."""
    splits = {image: infer_split_from_name(posixpath.dirname(image)) for image in images}
    held_out = [image for image in images if splits[image] in ("val", "test") and split != "train"]
    return [image for image in images if splits[image] == split] or held_out or images


def _has_path_suffix(image: str, suffix: str) -> bool:
    path = "/" + normalize_filename(image)
    return path.endswith(suffix) or posixpath.splitext(path)[0].endswith(suffix)
