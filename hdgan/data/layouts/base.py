"""The interface of a layout."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from hdgan.data.config import DataConfig
from hdgan.data.file_index import DATA_EXTENSIONS, FileIndex, matches_any
from hdgan.data.records import Record
from hdgan.data.sources.base import ReadContext

DOWNLOAD_HINT = "data/README.md says where to get it."


@dataclass(frozen=True)
class Layout:
    name: str
    required_files: str  # A description for error messages.
    # A cheap test of a root. An incomplete dataset passes, so that `read_records` can name the missing files.
    matches: Callable[[Path], bool]
    read_records: Callable[[ReadContext], Iterable[Record]]
    root_patterns: tuple[str, ...] = ("*",)  # Lower-case globs for the entries of the root to index.
    datasets: tuple[str, ...] = ()  # Other values of `data.layout` that accept this layout.
    caption_patterns: tuple[str, ...] = ()  # Globs for per-image caption files; unused ones are reported.
    caption_source: str = ""  # The default of `ReadReport.caption_source`.
    # False for another dataset in the same structure, to which the published split does not apply.
    is_original: Callable[[Path], bool] = lambda root: True
    extensions: tuple[str, ...] = DATA_EXTENSIONS  # Of the files to index, whose contents determine the cache key.
    is_detectable: bool = True  # False if only `data.layout=NAME` selects it.
    source_hash: str | None = None  # Of a plugin's code, for the cache key.

    @property
    def is_plugin(self) -> bool:
        return self.source_hash is not None

    def build_index(self, root: Path) -> FileIndex:
        return FileIndex(root, self.root_patterns, self.extensions)

    def defines_split(self, root: Path, config: DataConfig) -> bool:
        """Test whether the splits of `read_records` apply to the dataset at `root`."""
        return config.reader_version == 1 or config.layout == self.name or self.is_original(root)

    def contains(self, name: str) -> bool:
        """Test whether a subdirectory called `name` is a usual component of this layout."""
        return matches_any(name, [pattern for pattern in self.root_patterns if pattern != "*"])
