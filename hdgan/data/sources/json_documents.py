"""JSON Lines, and JSON documents: arrays, name-to-caption maps, the COCO schema and Karpathy's schema."""

import json
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from hdgan.data.file_index import FileIndex, get_stem, is_image_name, normalize_filename
from hdgan.data.path_names import SPLIT_ALIASES
from hdgan.data.sources import columns
from hdgan.data.sources.base import CaptionSource, NotASourceError, ReadContext
from hdgan.data.sources.columns import Cells
from hdgan.data.sources.table import TableRows, open_table
from hdgan.data.sources.text_files import iter_lines
from hdgan.runtime.errors import UserError


def open_json_lines(name: str, context: ReadContext) -> CaptionSource:
    return open_table(name, partial(_read_lines, context.index.get_path(name)), "line", context)


def open_json_document(name: str, context: ReadContext) -> CaptionSource:
    path = context.index.get_path(name)
    try:
        document = json.loads("".join(iter_lines(path)), object_pairs_hook=_build_object)
    except (ValueError, RecursionError) as error:
        if isinstance(error, json.JSONDecodeError) and error.msg == "Extra data":  # `datasets` names JSON Lines .json.
            return open_json_lines(name, context)
        raise UserError(f"{path} is not valid JSON: {error}.") from None

    def read_table() -> TableRows:
        try:
            yield from enumerate(_iter_document_rows(document, context.index), 1)
        except (KeyError, TypeError, ValueError) as error:
            raise UserError(f"{path} has entries of different structures ({error!r:.100}).") from None

    source = open_table(name, read_table, "row", context)
    if not source.has_captions and _is_coco(document):  # Detection annotations are not a split list.
        raise NotASourceError(f"{path} has COCO annotations without captions.")
    return source


def read_json_captions(content: str | bytes, location: str, context: ReadContext) -> list[str]:
    """Return the captions in the JSON object that describes one image. Raise ValueError if it is invalid."""
    try:
        cells = json.loads(content)
    except RecursionError:
        raise ValueError("the JSON is nested too deeply") from None
    if not isinstance(cells, dict):
        return []
    names = columns.find_caption_columns(list(cells), [cells], context.config, location)
    return [caption for name in names for caption in columns.parse_captions(cells[name])]


def _read_lines(path: Path) -> TableRows:
    for line_number, line in enumerate(iter_lines(path), 1):
        if line.strip():
            cells = None
            with suppress(ValueError, RecursionError):
                cells = json.loads(line)
            if not isinstance(cells, dict):
                raise UserError(
                    f'{path}, line {line_number}: not a JSON object like {{"file_name": "a.jpg", "text": "..."}}.'
                )
            yield line_number, cells


def _build_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Reject repeated keys, of which `json` would keep only the last."""
    values = dict(pairs)
    if len(values) < len(pairs):
        key, _ = Counter(key for key, _ in pairs).most_common(1)[0]
        raise ValueError(f"an object repeats the key {key!r:.100}; put several captions in a list")
    return values


def _iter_document_rows(document: Any, index: FileIndex) -> Iterator[Cells]:
    if isinstance(document, list):
        yield from map(_convert_item, document)
    elif not isinstance(document, dict):
        return
    elif _is_coco(document):
        yield from _iter_coco_rows(document)
    elif document and all(key in SPLIT_ALIASES and isinstance(value, list | dict) for key, value in document.items()):
        for split, value in document.items():
            yield from ({"split": split, **cells} for cells in _iter_document_rows(value, index))
    elif any(_is_image_key(key, index) for key in document):
        for key, value in document.items():
            if not isinstance(value, dict):
                yield {"file_name": key, "caption": value}
            else:  # An object that names its image has a row number as its key, as in pandas' `index` orientation.
                yield value if _has_image_column(value) else {**value, "file_name": key}
    else:  # A wrapper around the rows, such as Karpathy's {"images": [...], "dataset": "coco"}.
        for value in document.values():
            if isinstance(value, dict) or (isinstance(value, list) and _has_image_rows(value)):
                yield from _iter_document_rows(value, index)


def _is_coco(document: Any) -> bool:
    return isinstance(document, dict) and all(isinstance(document.get(key), list) for key in ("images", "annotations"))


def _has_image_rows(items: list[Any]) -> bool:
    return bool(items) and isinstance(items[0], dict) and (_has_image_column(items[0]) or "image_id" in items[0])


def _has_image_column(cells: Cells) -> bool:
    return bool(columns.find_columns(list(cells), columns.IMAGE_COLUMNS))


def _is_image_key(key: str, index: FileIndex) -> bool:
    return is_image_name(key) or normalize_filename(get_stem(f"{key}.")) in index.images_by_short_name


def _convert_item(item: Any) -> Cells:
    match item:
        case {"filepath": str(directory), "filename": str(name)} if directory and not is_image_name(directory):
            return {**item, "filename": f"{directory}/{name}"}  # Karpathy's `filepath` is the directory.
        case dict():
            return item
        case [name, caption]:
            return {"file_name": name, "caption": caption}
    return {"file_name": item}


def _iter_coco_rows(document: dict[str, Any]) -> Iterator[Cells]:
    images = {image["id"]: image for image in document["images"]}
    for annotation in document["annotations"]:
        image = images.get(annotation["image_id"], {})
        name = image.get("file_name") or image.get("filename") or f"image_id {annotation['image_id']}"
        yield {**annotation, "file_name": name} | ({"split": image["split"]} if "split" in image else {})
