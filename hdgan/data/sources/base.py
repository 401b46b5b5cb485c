"""The interface of a caption source."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from hdgan.data.config import DataConfig
from hdgan.data.file_index import FileIndex
from hdgan.data.read_report import ReadReport
from hdgan.data.records import ImageFile, SplitName
from hdgan.runtime.errors import UserError

SourceKind = Literal["folder", "table", "parquet", "webdataset"]  # Reported as the layout.


class NotASourceError(UserError):
    """The file has neither captions nor splits. It is an error only if the dataset has no other captions."""


@dataclass(frozen=True)
class ReadContext:
    index: FileIndex
    config: DataConfig
    report: ReadReport
    scratch_directory: Path  # Exists until the images are decoded.

    def find_image(self, *names: str) -> ImageFile | None:
        """Return the first of the files `names`, relative to the root, that exists."""
        name = self.index.find(*names)
        return self.index.get_image(name) if name else None

    def read_text(self, name: str) -> str:
        """Return the contents of the UTF-8 file `name`, relative to the root. Raise UserError if it is missing."""
        return self.index.read_text(self.index.require_file(name, "Check that the directory is complete."))


class CaptionRow(NamedTuple):
    position: int | str  # A line or row number, or a file name.
    name: str  # The image name as the source spells it.
    captions: Sequence[str]
    label: str | None = None
    split: SplitName | None = None
    image: ImageFile | None = None  # Set if the source contains the image.
    error: str | None = None  # Why the captions could not be read.


@dataclass(frozen=True, eq=False)
class CaptionSource:
    name: str  # A relative path, or a glob for sidecar files. `data.captions` selects by it.
    kind: SourceKind
    read_rows: Callable[[], Iterator[CaptionRow]]
    group: str  # Rows of one group accumulate. Different groups must agree.
    directory: str = ""  # Image names are relative to it.
    columns: Sequence[str] = ()
    position_unit: str = "line"
    has_captions: bool = True  # False for a split list.
    lists_training_images: bool = False
    derived_reason: str | None = None  # If set, the source is read only when it is selected or is the only one.

    def describe(self) -> str:
        return f"{self.name} (column {', '.join(self.columns)})" if self.columns else self.name

    def format_location(self, row: CaptionRow) -> str:
        return row.position if isinstance(row.position, str) else f"{self.name}, {self.position_unit} {row.position}"
