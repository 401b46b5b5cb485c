"""Detection of a dataset's layout and root from the directory that the user named."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from hdgan.data.config import DataConfig
from hdgan.data.file_index import DATA_EXTENSIONS, FileIndex, has_match, iter_entries, summarize_directory
from hdgan.data.layouts import custom
from hdgan.data.layouts.base import Layout
from hdgan.data.layouts.registry import check_layout_name, list_layouts
from hdgan.data.sources.discovery import SOURCE_KINDS, format_no_captions_error, has_candidates
from hdgan.runtime.errors import UserError

SPLIT_LISTS = ("train.txt", "val.txt", "test.txt")
MAX_DEPTH = 2  # Levels between the named directory and the root, in either direction.
MAX_SIBLING_DATASETS = 30  # More subdirectories than this are classes, not datasets.


def detect_layout(path: Path, config: DataConfig) -> tuple[Layout, FileIndex]:
    """Return the layout of the dataset at or near `path` that `config.layout` allows, and its files."""
    check_layout_name(config.layout)
    if not path.exists():
        raise UserError(f"There is no directory {path}. Check the path of the dataset.")
    if not path.is_dir():
        raise UserError(f"{path} is a file. Give the dataset's directory.")
    path = path.resolve()
    if match := next(_iter_matches(path, config), None):
        return match
    raise UserError(_format_detection_error(path, config))


def _iter_matches(path: Path, config: DataConfig) -> Iterator[tuple[Layout, FileIndex]]:
    layouts = _list_candidate_layouts(config)
    for root in (path, *_iter_nested_roots(path, config.layout)):
        yield from ((layout, layout.build_index(root)) for layout in layouts if _is_applicable(layout, root, config))
    for child, root in zip((path, *path.parents), path.parents[:MAX_DEPTH], strict=False):
        for layout in layouts:
            if (
                layout.contains(child.name)
                and _is_applicable(layout, root, config)
                and not custom.has_conventional_captions(path)
            ):
                yield layout, layout.build_index(root)
    if config.layout in ("auto", *SOURCE_KINDS):
        indexes = map(FileIndex, _iter_custom_roots(path, layouts))
        yield from ((custom.LAYOUT, index) for index in indexes if has_candidates(index, config))


def _is_applicable(layout: Layout, root: Path, config: DataConfig) -> bool:
    """Another dataset in a published structure goes to the custom reader if it has its own split lists."""
    return layout.matches(root) and (not has_match(root, *SPLIT_LISTS) or layout.defines_split(root, config))


def _list_candidate_layouts(config: DataConfig) -> list[Layout]:
    if config.captions and config.layout == "auto":  # The user's caption files replace the published ones.
        return []
    return list_layouts(config.layout)


def _iter_custom_roots(path: Path, layouts: Sequence[Layout]) -> Iterator[Path]:
    if custom.LAYOUT.matches(path) or not _list_child_datasets(path, layouts):
        roots = [path, *_iter_nested_roots(path, "")]
        root = next((root for root in roots if has_match(root, *(f"*{ext}" for ext in DATA_EXTENSIONS))), roots[-1])
        yield from dict.fromkeys((root, path))  # `data.captions` may be relative to either.
    for child, root in zip((path, *path.parents), path.parents[:MAX_DEPTH], strict=False):
        if custom.LAYOUT.contains(child.name) and custom.LAYOUT.matches(root):
            yield root


def _iter_nested_roots(path: Path, preferred_name: str) -> Iterator[Path]:
    """Yield single subdirectories, which unpacking an archive often creates."""
    for _ in range(MAX_DEPTH):
        directories = _list_subdirectories(path)
        directories = [directory for directory in directories if directory.name == preferred_name] or directories
        if len(directories) != 1:
            return
        path = directories[0]
        yield path


def _list_subdirectories(path: Path) -> list[Path]:
    return sorted(Path(entry) for entry in iter_entries(path) if entry.is_dir())


def _list_child_datasets(path: Path, layouts: Sequence[Layout]) -> list[str]:
    directories = _list_subdirectories(path)
    if len(directories) > MAX_SIBLING_DATASETS:
        return []
    return [str(directory) for directory in directories if any(layout.matches(directory) for layout in layouts)]


def _format_detection_error(path: Path, config: DataConfig) -> str:
    if config.captions and config.layout in ("auto", *SOURCE_KINDS):
        return f"data.captions={config.captions} matches no caption file in {path}. Give a path relative to it."
    if config.layout != "auto" and (match := next(_iter_matches(path, DataConfig()), None)):
        return f"{path} has the layout {match[0].name}, not {config.layout}. Omit data=, or change the path."
    layouts = _list_candidate_layouts(config)
    if datasets := _list_child_datasets(path, layouts):
        return f"{path} is not a dataset itself. Give one of those in it: {', '.join(datasets)}."
    if config.layout in ("auto", *SOURCE_KINDS):
        return format_no_captions_error(FileIndex(path))
    layout = layouts[-1]
    hint = "" if layout.is_plugin else " data/README.md says where to get them."
    return f"Found no dataset in {path}, which has {summarize_directory(path)}. It needs {layout.required_files}.{hint}"
