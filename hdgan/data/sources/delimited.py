"""Delimited text tables, with or without a header."""

import csv
import re
from functools import partial
from itertools import islice
from pathlib import Path

from hdgan.data.config import DataConfig
from hdgan.data.file_index import FileIndex, is_image_name, normalize_filename
from hdgan.data.images import IMAGE_EXTENSIONS
from hdgan.data.sources import columns
from hdgan.data.sources.base import CaptionSource, NotASourceError, ReadContext
from hdgan.data.sources.table import TableRows, open_table
from hdgan.data.sources.text_files import iter_lines, read_head_lines
from hdgan.runtime.errors import UserError

MAX_TITLE_LINES = 30
DELIMITERS = ",;\t|"
_EXTENSION = "|".join(map(re.escape, IMAGE_EXTENSIONS))
# A row without a header: an image name, then a delimiter, a separator such as " : ", or a space.
_HEADERLESS_ROW = re.compile(
    rf'"?(?P<name>.{{1,500}}?(?:{_EXTENSION})(?:\.\d+)?(?:#\d+)?)"?'
    r"(?: *(?P<delimiter>[,;|\t])| *:| +[-=>]+ | |$)(?P<rest>.*)",
    re.IGNORECASE,
)
_HEADERLESS_STEM_ROW = re.compile(r'"?(?P<name>[^,;|\t"]{1,500}?)"? *(?P<delimiter>[,;|\t])(?P<rest>.*)')
_HEADER_HINT = "Begin it with a header line such as `file_name,caption`."


def open_delimited(name: str, context: ReadContext) -> CaptionSource:
    path = context.index.get_path(name)
    lines = read_head_lines(path)
    if header := _find_header(lines[:MAX_TITLE_LINES], context.config, path):
        return open_table(name, partial(_read_rows, path, *header), "line", context)
    pattern = _HEADERLESS_STEM_ROW if _starts_with_stems(lines, context.index) else _HEADERLESS_ROW
    first_row = _find_headerless_start(lines, pattern, path, context.config)
    return open_table(name, partial(_read_headerless_rows, path, pattern, first_row), "line", context)


def _starts_with_stems(lines: list[str], index: FileIndex) -> bool:
    """Test whether most lines begin with the name of an image without its extension."""
    names = [match["name"] for line in lines if (match := _HEADERLESS_STEM_ROW.match(line))]
    stems = [
        name for name in names if not is_image_name(name) and normalize_filename(name) in index.images_by_short_name
    ]
    return 2 * len(stems) > sum(bool(line.strip()) for line in lines)


def _find_header(lines: list[str], config: DataConfig, path: Path) -> tuple[int, str] | None:
    """Return the header's line index and delimiter. Only that line is sniffed, because captions contain commas."""
    fallback = None
    for line_index, line in enumerate(lines):
        if _HEADERLESS_ROW.match(line):
            continue
        try:
            delimiter = csv.Sniffer().sniff(line[:1000], DELIMITERS).delimiter
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
        except csv.Error:
            continue
        names = [cell.strip() for cell in cells if cell.strip()]
        if len(names) > 1 and columns.find_image_column(names, config, path):
            if columns.list_caption_candidates(names, config):
                return line_index, delimiter
            fallback = fallback or (line_index, delimiter)
    return fallback


def _read_rows(path: Path, header_index: int, delimiter: str) -> TableRows:
    lines = islice(iter_lines(path), header_index, None)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    line_number = header_index + 1
    try:
        header_cells = next(reader, [])
        header = [name.strip() for name in header_cells]
        # A numeric suffix distinguishes repeated names.
        names = [f"{name} {index}" if name in header[:index] else name for index, name in enumerate(header)]
        width = max((index + 1 for index, name in enumerate(header) if name), default=0)
        line_number += 1
        for cells in reader:
            if len(cells) > width and "".join(cells[width:]).strip():
                raise csv.Error("more cells than the header has")
            if cells != header_cells and "".join(cells).strip():
                cells += [""] * (width - len(cells))
                yield line_number, dict(zip(names, cells, strict=False))
            line_number = header_index + reader.line_num + 1
    except csv.Error as error:
        raise UserError(
            f"{path}, line {line_number}: {error}. Put double quotes around a caption that contains {delimiter!r} or a "
            "quote, and double the quotes within it."
        ) from None


def _find_headerless_start(lines: list[str], pattern: re.Pattern[str], path: Path, config: DataConfig) -> int:
    """Return the index of the first row, if the rows are an image name and one caption."""
    matches = {index: match for index, line in enumerate(lines) if (match := pattern.match(line.strip(" ")))}
    start = min(matches, default=MAX_TITLE_LINES)
    rows = [_split_cells(match) for match in matches.values()]
    has_text = any(
        columns.has_letters(cell) and not is_image_name(cell.partition("#")[0]) for row in rows for cell in row
    )
    is_mostly_rows = 2 * len(matches) > sum(bool(line.strip(f"{DELIMITERS} ")) for line in lines[start:])
    if start >= MAX_TITLE_LINES or not has_text or not is_mostly_rows:
        raise NotASourceError(f"{path} has no header that names its columns. {_HEADER_HINT}")
    # A delimiter in some rows is part of a caption. In every row, or in an unknown header, it starts another column.
    has_wide_header = start > 0 and len(re.split(f"[{DELIMITERS}]", lines[start - 1].strip(f"{DELIMITERS} "))) > 2
    has_wide_rows = all(len(row) > 1 for row in rows) and any("".join(row[1:]).strip() for row in rows)
    if has_wide_header or (has_wide_rows and config.reader_version > 1):
        raise UserError(
            f"{path} has more than two columns and no header that names them. {_HEADER_HINT} "
            "Put double quotes around captions that contain the delimiter."
        )
    return start


def _split_cells(match: re.Match[str]) -> list[str]:
    """Return the cells after the image name."""
    if not match["delimiter"]:
        return [match["rest"]]
    return next(csv.reader([match["rest"]], delimiter=match["delimiter"], skipinitialspace=True))


def _read_headerless_rows(path: Path, pattern: re.Pattern[str], start: int) -> TableRows:
    for line_number, line in enumerate(islice(iter_lines(path), start, None), start + 1):
        if match := pattern.match(line.strip()):
            caption = match["rest"].strip().rstrip(DELIMITERS)
            if re.fullmatch(r'"(?:[^"]|"")*+"', caption):
                caption = caption[1:-1].replace('""', '"')
            yield line_number, {"file_name": match["name"], "caption": caption}
        elif line.strip(f"{DELIMITERS} \n"):
            raise UserError(
                f"{path}, line {line_number}: expected an image's file name and then a caption, got {line!r:.80}."
            )
