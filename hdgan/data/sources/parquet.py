"""Parquet tables that contain the images, as the Hugging Face Hub serves them, or that name image files."""

import json
import posixpath
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from hdgan.data.file_index import get_stem
from hdgan.data.records import ImageFile, hash_content
from hdgan.data.sources import columns
from hdgan.data.sources.base import CaptionRow, CaptionSource, NotASourceError, ReadContext
from hdgan.data.sources.table import TableRows, build_row_parser, open_table
from hdgan.runtime.cache import compute_hash
from hdgan.runtime.errors import UserError
from hdgan.runtime.extras import require_extra

EMBEDDED_IMAGE_COLUMNS = ("image", "img", "jpg", "png")
BATCH_ROWS = 64
BUFFER_BYTES = 2**20


def open_parquet(name: str, context: ReadContext) -> CaptionSource:
    path = context.index.get_path(name)
    try:
        require_extra("parquet", f"Reading {path}")
    except UserError as error:
        raise NotASourceError(str(error)) from None
    with _open_file(path) as file:
        schema = file.schema_arrow
    binary_columns = [field.name for field in schema if re.match(r"(large_)?binary|struct<.*bytes", str(field.type))]
    if context.config.image_column in binary_columns:
        binary_columns = [context.config.image_column]
    image_columns = columns.find_columns(binary_columns, EMBEDDED_IMAGE_COLUMNS) or binary_columns
    if not image_columns:
        return open_table(name, partial(_read_table, path, None), "row", context)
    if len(image_columns) > 1 and context.config.reader_version > 1:
        raise UserError(
            f"{path} has several image columns: {', '.join(image_columns)}. "
            f"Select one with data.image_column='{image_columns[0]}'."
        )
    return _open_embedded_images(name, schema, image_columns[0], context)


def _open_embedded_images(name: str, schema: Any, image_column: str, context: ReadContext) -> CaptionSource:
    path = context.index.get_path(name)
    candidates = columns.list_caption_candidates(schema.names, context.config)
    sample = [cells for _, cells in islice(_read_table(path, candidates), BATCH_ROWS)] if candidates else []
    parser = build_row_parser(name, schema.names, sample, "row", context)
    class_names = _get_class_names(schema, parser.label_column)
    used_columns = [image_column, *parser.caption_columns, *filter(None, (parser.label_column, parser.split_column))]

    def read_rows() -> Iterator[CaptionRow]:
        # Parquet pages are compressed, so the images are copied to a file that allows random access.
        spill_path = str(context.scratch_directory / compute_hash(name))
        images: dict[int, ImageFile] = {}
        with Path(spill_path).open("wb") as spill_file:
            for position, cells in _read_table(path, used_columns):
                cell: Any = cells[image_column]
                content, image_name = (cell["bytes"], cell.get("path")) if isinstance(cell, dict) else (cell, None)
                row = parser.parse_row(position, str(image_name or f"{get_stem(name)}-{position - 1:08}"), cells)
                row = row._replace(label=class_names.get(row.label, row.label))
                if content:
                    if (content_hash := hash_content(content)) not in images:
                        images[content_hash] = ImageFile(
                            spill_path, content_hash, spill_file.tell(), spill_file.write(content)
                        )
                    row = row._replace(name=re.split(r"[/\\]", row.name)[-1], image=images[content_hash])
                yield row

    directory = posixpath.dirname(name)
    return CaptionSource(
        name,
        "parquet",
        read_rows,
        group=f"{directory}/*.parquet",
        directory=directory,
        columns=parser.caption_columns,
        position_unit="row",
        has_captions=bool(parser.caption_columns),
    )


@contextmanager
def _open_file(path: Path) -> Iterator[Any]:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=BUFFER_BYTES, pre_buffer=False) as file:
            yield file
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise UserError(f"{path} is not a complete Parquet file ({error!s:.100}). Download it again.") from None


def _read_table(path: Path, column_names: list[str] | None) -> TableRows:
    with _open_file(path) as file:
        batches = file.iter_batches(BATCH_ROWS, columns=column_names)
        yield from enumerate((cells for batch in batches for cells in batch.to_pylist()), 1)


def _get_class_names(schema: Any, label_column: str | None) -> dict[str | None, str]:
    """The Hub stores labels as integers, and their names in the schema's metadata."""
    try:
        names = json.loads(schema.metadata[b"huggingface"])["info"]["features"][label_column]["names"]
        return {str(class_index): str(name) for class_index, name in enumerate(names)}
    except LookupError, TypeError, ValueError:
        return {}
