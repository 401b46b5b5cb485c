"""Discovery of the caption sources under a root, and selection among them."""

import posixpath
import re
from collections.abc import Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import get_args

from hdgan.data import format1
from hdgan.data.config import DataConfig
from hdgan.data.file_index import (
    FileIndex,
    has_match,
    is_image_name,
    matches_any,
    normalize_filename,
    summarize_directory,
)
from hdgan.data.path_names import infer_split_from_name
from hdgan.data.sources.base import CaptionSource, NotASourceError, ReadContext, SourceKind
from hdgan.data.sources.delimited import open_delimited
from hdgan.data.sources.json_documents import open_json_document, open_json_lines
from hdgan.data.sources.parquet import open_parquet
from hdgan.data.sources.sidecars import find_images, open_sidecars
from hdgan.data.sources.split_lists import open_split_list
from hdgan.data.sources.tar_shards import open_tar_shard
from hdgan.data.sources.text_files import read_head_lines
from hdgan.runtime.errors import UserError

SOURCE_KINDS: tuple[str, ...] = get_args(SourceKind)
CONVENTIONAL_TABLES = ("metadata.*", "captions.*", "*.token.txt", "*.token")
TABLE_EXTENSIONS = (".csv", ".tsv", ".jsonl")
BINARY_EXTENSIONS = (".parquet", ".tar")
SOURCE_OPENERS = {
    ".json": open_json_document,
    ".jsonl": open_json_lines,
    ".ndjson": open_json_lines,
    ".parquet": open_parquet,
    ".tar": open_tar_shard,
}
# Documentation, and COCO's detection annotations, which take gigabytes to parse.
_NON_CAPTION_FILE_PATTERN = re.compile(
    r"(.*/)?((readme|licen[cs]e|citation)[^/]*|(instances|person_keypoints)_[^/]*\.json)$", re.IGNORECASE
)
_CELL_BOUNDARY = re.compile(r"""[,;|\t"'/\\#]""")


def has_candidates(index: FileIndex, config: DataConfig) -> bool:
    """Test cheaply whether any file can be a caption source that `config` allows."""
    names = _list_non_image_files(index)
    if config.captions:
        return any(_matches_pattern(name, pattern) for pattern in _get_patterns(config) for name in names)
    if index.images and any(name.lower().endswith(TABLE_EXTENSIONS) for name in names):
        return True
    return any(_is_conventional(name) or find_images(name, index) or _is_table(name, index) for name in names)


def discover_sources(context: ReadContext) -> list[CaptionSource]:
    """Return the selected caption sources, then the split lists. Report the files that are not read."""
    sources, errors = _open_format1_sources(context) if context.config.reader_version == 1 else _open_sources(context)
    caption_sources = [source for source in sources if source.has_captions]
    selected = _select_sources(caption_sources, context.config)
    if not selected:
        raise _make_no_source_error(sources, errors, context)
    root_prefix = re.compile(rf"^{re.escape(str(context.index.root))}.")
    context.report.ignored_files += [root_prefix.sub("", str(error)) for error in errors.values()]
    for source in caption_sources:
        if source not in selected:
            _report_unselected(source, context)
    return selected + [source for source in sources if not source.has_captions]


def format_no_captions_error(index: FileIndex) -> str:
    if has_match(index.root, "*.zip", "*.tar", "*.tgz", "*.tar.gz"):
        hint = "Unpack the archives first."
    else:
        hint = (
            "Put a .txt file with one caption per line beside each image, or add a metadata.csv with the columns "
            "file_name and text. For Oxford-102, CUB and COCO, data/README.md says where to get the captions."
        )
    description = "images but no captions" if index.images else "no dataset"
    return f"Found {description} in {index.root}, which has {summarize_directory(index.root)}. {hint}"


def _open_sources(context: ReadContext) -> tuple[list[CaptionSource], dict[str, UserError]]:
    """Return all sources, tables first, and the error of each candidate that is not one."""
    index, patterns = context.index, _get_patterns(context.config)
    names = _list_non_image_files(index)
    # `train.txt` can be a split list although an image is called train.jpg.
    lists = {name: source for name in names if _can_be_list(name) and (source := open_split_list(name, context))}
    sidecars, remaining_names = open_sidecars([name for name in names if name not in lists], context)
    sidecar_directories = {posixpath.dirname(name) for name in set(names).difference(remaining_names, lists)}
    sources, errors = [], {}
    for name in remaining_names:
        is_selected = any(_matches_pattern(name, pattern) for pattern in patterns)
        is_table = _is_table(name, index)
        is_orphan = posixpath.dirname(name) in sidecar_directories and name.lower().endswith((".txt", ".caption"))
        if _NON_CAPTION_FILE_PATTERN.match(name) or not (
            is_table or is_orphan or is_selected or _is_conventional(name)
        ):
            if name.lower().endswith(TABLE_EXTENSIONS):
                errors[name] = UserError(f"{index.root / name} is empty, or its first rows name no existing image.")
            continue
        try:
            sources.append(_open_file(name, context))
        except UserError as error:
            if is_table and not isinstance(error, NotASourceError) and (is_selected or not patterns):
                raise
            if is_orphan and not _is_conventional(name):
                count = len(index.read_captions(name)[0])
                context.report.skip_captions(name, "no image has the same name", count)
            else:
                errors[name] = error
    return [*sources, *sidecars, *lists.values()], errors


def _open_format1_sources(context: ReadContext) -> tuple[list[CaptionSource], dict[str, UserError]]:
    index = context.index
    for names in format1.list_table_groups(index):
        sources = []
        for name in filter(lambda name: _is_table(name, index), names):
            with suppress(NotASourceError):
                sources.append(_open_file(name, context))
        if sources := [source for source in sources if source.has_captions]:
            return sources, {}
    # `cat.jpg.txt` takes precedence over `cat.txt`.
    by_image = {image: index.find(f"{image}.txt", f"{posixpath.splitext(image)[0]}.txt") for image in index.images}
    sidecars, _ = open_sidecars(list(dict.fromkeys(filter(None, by_image.values()))), context)
    return (sidecars, {}) if sidecars else _open_sources(context)  # A stored model, with a dataset in a newer format.


def _open_file(name: str, context: ReadContext) -> CaptionSource:
    return SOURCE_OPENERS.get(posixpath.splitext(name)[1].lower(), open_delimited)(name, context)


def _select_sources(sources: list[CaptionSource], config: DataConfig) -> list[CaptionSource]:
    if config.layout not in ("auto", "folder"):
        sources = [source for source in sources if source.kind == config.layout]
    if patterns := _get_patterns(config):
        selected: list[CaptionSource] = []
        for pattern in patterns:
            exact_matches = [source for source in sources if source.name == pattern]
            matched = exact_matches or [source for source in sources if _matches_pattern(source.name, pattern)]
            if not matched:
                return []
            selected += matched
        return list(dict.fromkeys(selected))
    if config.reader_version == 1:
        return sources
    return [source for source in sources if not source.derived_reason] or sources


def _make_no_source_error(
    sources: list[CaptionSource], errors: dict[str, UserError], context: ReadContext
) -> UserError:
    config, root = context.config, context.index.root
    patterns = _get_patterns(config)
    for name in sorted(errors, key=lambda name: not _is_conventional(name)):
        if not patterns or any(_matches_pattern(name, pattern) for pattern in patterns):
            return errors[name]
    if names := ", ".join(source.name for source in sources if source.has_captions):
        setting = f"data.captions={config.captions}" if patterns else f"data.layout={config.layout}"
        return UserError(f"{setting} matches no caption source in {root}, which has {names:.300}.")
    if tables := [source.name for source in sources if source.kind != "webdataset"]:
        column = config.caption_column or "caption"
        return UserError(f"{root / tables[0]} has no column {column!r}. Add captions, or set data.caption_column.")
    return UserError(format_no_captions_error(context.index))


def _report_unselected(source: CaptionSource, context: ReadContext) -> None:
    reason = source.derived_reason or "not selected by data.captions or data.layout"
    try:
        context.report.skip_captions(source.name, reason, sum(len(row.captions) for row in source.read_rows()))
    except UserError:  # A source that is not used need not be valid.
        context.report.ignored_files.append(f"{source.name}: {reason}")


def _list_non_image_files(index: FileIndex) -> list[str]:
    return [name for name in index if not is_image_name(name) and not name.lower().endswith(".pickle")]


def _get_patterns(config: DataConfig) -> Sequence[str]:
    patterns = [config.captions] if isinstance(config.captions, str) else config.captions or ()
    return [posixpath.normpath(pattern.replace("\\", "/")) for pattern in patterns]


def _matches_pattern(name: str, pattern: str) -> bool:
    return name == pattern or fnmatchcase(name.lower(), pattern.lower()) or name.startswith(f"{pattern}/")


def _is_conventional(name: str) -> bool:
    return matches_any(posixpath.basename(name), CONVENTIONAL_TABLES)


def _can_be_list(name: str) -> bool:
    file_name = posixpath.basename(name)
    return file_name.lower().endswith((".txt", ".csv", ".tsv")) and bool(infer_split_from_name(file_name))


def _is_table(name: str, index: FileIndex) -> bool:
    """Test whether a file is an archive, or text whose beginning names an image."""
    if name.lower().endswith(BINARY_EXTENSIONS):
        return True
    if _NON_CAPTION_FILE_PATTERN.match(name):
        return False
    cells = (cell.strip() for line in read_head_lines(index.root / name) for cell in _CELL_BOUNDARY.split(line))
    return any(
        any(map(is_image_name, cell.replace(":", " ").split()))
        or normalize_filename(cell) in index.images_by_short_name
        for cell in cells
    )
