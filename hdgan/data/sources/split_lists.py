"""Text files such as `train.txt` that list the images of one split, one per line."""

import posixpath
import re
from collections.abc import Iterator

from hdgan.data.file_index import FileIndex, is_image_name, normalize_filename
from hdgan.data.sources.base import CaptionRow, CaptionSource, ReadContext
from hdgan.data.sources.table import infer_split_from_path
from hdgan.data.sources.text_files import iter_lines, read_head_lines

_TRAILING_NUMBERS = re.compile(r"(?:[\s,;]++[-\d.]*+)++$")  # Class indices or empty cells after the name.


def open_split_list(name: str, context: ReadContext) -> CaptionSource | None:
    """Return the source for the file `name`, or None unless it is named after a split and most lines are images."""
    index = context.index
    if not (split := infer_split_from_path(name, context.config)):
        return None
    path = index.get_path(name)
    names = [_parse_name(line, index) for line in read_head_lines(path) if line.strip()]
    if not names or 2 * sum(_is_image(image_name, index) for image_name in names) < len(names):
        return None

    def read_rows() -> Iterator[CaptionRow]:
        for line_number, line in enumerate(iter_lines(path), 1):
            yield CaptionRow(line_number, _parse_name(line, index), (), split=split)

    directory = posixpath.dirname(name)
    return CaptionSource(
        name, "table", read_rows, name, directory, has_captions=False, lists_training_images=split == "train"
    )


def _parse_name(line: str, index: FileIndex) -> str:
    name = line.strip()
    return name if _is_image(name, index) else _TRAILING_NUMBERS.sub("", name[:1000]).strip('"')


def _is_image(name: str, index: FileIndex) -> bool:
    base_name = normalize_filename(re.split(r"[/\\]", name)[-1])
    return base_name in index.images_by_short_name or (is_image_name(name) and not re.search(r"[\s,;|]", name))
