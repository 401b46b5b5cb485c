"""Conversion of a table in any file format to a caption source."""

import posixpath
import re
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import islice

from hdgan.data import format1
from hdgan.data.config import DataConfig
from hdgan.data.file_index import get_stem
from hdgan.data.path_names import SPLIT_ALIASES, infer_split_from_name
from hdgan.data.records import SplitName
from hdgan.data.sources import columns
from hdgan.data.sources.base import CaptionRow, CaptionSource, NotASourceError, ReadContext
from hdgan.data.sources.columns import Cells
from hdgan.runtime.errors import UserError

TableRows = Generator[tuple[int, Cells]]  # A line or row number, and the cells by column name.

SAMPLE_ROWS = 1000  # The rows that determine the columns.
MAX_TABLE_COLUMNS = 300
_CAPTION_NUMBER = re.compile(r"(\.\w+)#\d+$")  # Flickr numbers an image's captions: `name.jpg#0`.


@dataclass(frozen=True)
class RowParser:
    """Parses the cells of a table's rows, given the role of each column."""

    location: str  # The file and the unit of row positions, for error messages.
    caption_columns: list[str]
    label_column: str | None
    split_column: str | None
    file_split: SplitName | None

    def parse_row(self, position: int, name: str, cells: Cells) -> CaptionRow:
        try:
            captions = [text for column in self.caption_columns for text in columns.parse_captions(cells.get(column))]
            split = columns.parse_split(cells.get(self.split_column)) if self.split_column else None
        except ValueError as error:
            raise UserError(f"{self.location} {position}: {error}.") from None
        label = cells.get(self.label_column) if self.label_column else None
        return CaptionRow(
            position, name, captions, None if label is None else str(label).strip(), split or self.file_split
        )


def build_row_parser(name: str, names: list[str], sample: list[Cells], unit: str, context: ReadContext) -> RowParser:
    """Select the columns of the file `name` from its column `names` and a `sample` of its rows."""
    path = context.index.root / name
    caption_columns = columns.find_caption_columns(names, sample, context.config, path)
    label_columns = columns.find_columns(names, columns.LABEL_COLUMNS) if caption_columns else []
    split_columns = columns.find_columns(names, columns.SPLIT_COLUMNS)
    parser = RowParser(
        f"{path}, {unit}",
        caption_columns,
        next(iter(label_columns), None),
        next(iter(split_columns), None),
        infer_split_from_path(name, context.config),
    )
    if not (caption_columns or split_columns or parser.file_split):
        raise make_missing_column_error(path, context.config.caption_column or "caption", "caption_column", names)
    return parser


def open_table(name: str, read_table: Callable[[], TableRows], unit: str, context: ReadContext) -> CaptionSource:
    """Return the source for a table whose rows name image files. Without a caption column it is a split list."""
    with closing(read_table()) as rows:
        sample = [cells for _, cells in islice(rows, SAMPLE_ROWS)]
    path = context.index.root / name
    if not sample:
        raise NotASourceError(f"{path} has no rows with an image name and a caption.")
    names = list(islice(dict.fromkeys(column for cells in sample for column in cells), MAX_TABLE_COLUMNS))
    image_column = columns.find_image_column(names, context.config, path)
    if image_column is None:
        raise make_missing_column_error(path, context.config.image_column or "file_name", "image_column", names)
    parser = build_row_parser(name, names, sample, unit, context)

    def read_rows() -> Iterator[CaptionRow]:
        for position, cells in read_table():
            cell = cells.get(image_column)
            cell = cell.get("path") if isinstance(cell, dict) else cell
            image_name = "" if cell is None else str(cell).strip()
            if "#" in image_name:
                image_name = _CAPTION_NUMBER.sub(r"\1", image_name)
            yield parser.parse_row(position, image_name, cells)

    derived_reason = None
    if name.lower().endswith(".lemma.token.txt"):
        derived_reason = "lemmatized copies of the captions"
    elif posixpath.basename(name) == "manifest.jsonl" and "seed" in names:
        derived_reason = "output of `hdgan generate`"
    return CaptionSource(
        name,
        "table",
        read_rows,
        group=name,
        directory=posixpath.dirname(name),
        columns=parser.caption_columns,
        position_unit=unit,
        has_captions=bool(parser.caption_columns),
        lists_training_images=parser.file_split == "train" or bool(parser.split_column),
        derived_reason=derived_reason,
    )


def infer_split_from_path(name: str, config: DataConfig) -> SplitName | None:
    """Return the split in a source file's name, or else in the name of one of its directories."""
    if config.reader_version == 1:
        return format1.infer_split_from_name(name if name.lower().endswith(".parquet") else get_stem(name))
    # In a file that contains images, no image directory can indicate the split.
    if name.lower().endswith((".parquet", ".tar")):
        return next(filter(None, map(infer_split_from_name, reversed(name.split("/")))), None)
    return infer_split_from_name(get_stem(name)) or SPLIT_ALIASES.get(
        posixpath.basename(posixpath.dirname(name)).lower()
    )


def make_missing_column_error(path: object, column: str, key: str, names: list[str]) -> NotASourceError:
    return NotASourceError(
        f"{path} has no column {column!r}; it has {', '.join(names) or 'none':.200}. Select one with data.{key}."
    )
