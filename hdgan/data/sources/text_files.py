"""Line-by-line reading of large text files, and sampling of their beginning."""

from collections.abc import Generator
from pathlib import Path

from hdgan.data.captions import NUL_ERROR
from hdgan.runtime.errors import UserError

HEAD_BYTES = 2**16


def iter_lines(path: Path) -> Generator[str]:
    """Yield the lines of a UTF-8 file with their line breaks. Raise UserError for any other encoding."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            for line_number, line in enumerate(file, 1):
                if "\0" in line:
                    raise UserError(f"{path}, line {line_number} {NUL_ERROR}.")
                yield line
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def read_head_lines(path: Path) -> list[str]:
    """Return the first lines, for classifying the file only.

    Undecodable bytes and NULs are dropped, so that a table in another encoding is recognized and then rejected by
    `iter_lines`, not ignored.
    """
    with path.open(encoding="utf-8-sig", errors="ignore") as file:
        head = file.read(HEAD_BYTES)
    lines = head.replace("\0", "").split("\n")
    return lines[:-1] if len(head) == HEAD_BYTES and len(lines) > 1 else lines
