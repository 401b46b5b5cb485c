"""The pipeline from a dataset directory to a prepared dataset: detect, read, filter, partition, write."""

import tempfile
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from hdgan.data.config import DataConfig
from hdgan.data.dataset import PreparedDataset, get_stored_size
from hdgan.data.detection import detect_layout
from hdgan.data.file_index import FileIndex
from hdgan.data.filtering import filter_records
from hdgan.data.layouts import custom
from hdgan.data.layouts.base import Layout
from hdgan.data.layouts.registry import check_layout_name
from hdgan.data.read_report import ReadReport
from hdgan.data.record_validation import validate_records
from hdgan.data.records import Record
from hdgan.data.sources.base import ReadContext
from hdgan.data.splits import partition_records
from hdgan.data.storage import load_dataset, write_dataset
from hdgan.data.synthetic import get_shapes_directory
from hdgan.runtime.cache import compute_hash, get_or_build
from hdgan.runtime.errors import UserError
from hdgan.runtime.progress import logger

DATASET_CACHE_VERSION = 2  # Increment when the same files and settings would give a different dataset.
MAX_LOGGED_ENTRIES = 5


def with_dataset_path(config: DataConfig, path: str) -> DataConfig:
    """Return a model's settings for the dataset at `path`, without the reader settings if they do not apply to it."""
    config = config.model_copy(update={"path": path})
    check_layout_name(config.layout)
    if config.layout != "auto" or config.captions:
        try:
            detect_layout(Path(path).expanduser(), config)
        except UserError:
            default_values = {"layout": "auto", "captions": None, "caption_column": None, "image_column": None}
            return config.model_copy(update=default_values)
    return config


def prepare_dataset(config: DataConfig, top_scale: int) -> PreparedDataset:
    """Return the dataset as square images for a model of `top_scale` pixels, cached by content and settings."""
    if config.layout == "demo":
        if config.path:
            raise UserError("data=demo generates its own images. Omit either it or --data.")
        config = config.model_copy(update={"path": str(get_shapes_directory()), "layout": "folder"})
    if not config.path:
        raise UserError("No dataset was given. Pass --data PATH, or try `hdgan demo`.")
    dataset = load_dataset(*_build_cache_entry(Path(config.path).expanduser(), config, top_scale))
    _log_report(dataset)
    return dataset


def _build_cache_entry(path: Path, config: DataConfig, top_scale: int) -> tuple[Path, str]:
    """Return the dataset's cache directory and the fingerprint of the source files."""
    layout, index = detect_layout(path, config)
    size = get_stored_size(top_scale) if config.margin else top_scale
    use_layout_split = layout.defines_split(index.root, config)

    def write_entry(directory: Path) -> None:
        is_published = use_layout_split and layout is not custom.LAYOUT and not layout.is_plugin
        report = ReadReport(layout.name, is_published, layout.caption_source)
        with tempfile.TemporaryDirectory(dir=directory) as scratch_directory:
            context = ReadContext(index, config, report, Path(scratch_directory))
            records, limit = filter_records(_read_records(layout, context, use_layout_split), config, report)
            _report_unused_files(layout, index, report)
            write_dataset(directory, partition_records(records, config), limit, size, squash=config.fit == "squash")

    fingerprint = index.get_fingerprint()
    settings = config.model_dump(exclude={"path", "margin"})
    key = compute_hash(
        DATASET_CACHE_VERSION, fingerprint, index.excluded_images, layout.name, use_layout_split, size, settings
    )
    if layout.is_plugin:
        key = compute_hash(key, layout.source_hash)
    return get_or_build("images", key, write_entry), fingerprint


def _read_records(layout: Layout, context: ReadContext, use_layout_split: bool) -> Iterable[Record]:
    records = layout.read_records(context)
    if layout.is_plugin:
        records = validate_records(records, layout.name)
    return records if use_layout_split else (replace(record, split=None) for record in records)


def _report_unused_files(layout: Layout, index: FileIndex, report: ReadReport) -> None:
    for name in (*index.images, *index.excluded_images):
        if name not in index.used_names:
            report.skip_image(name, f"not listed in {report.caption_source:.80}")
    for name in index.glob(*layout.caption_patterns) if layout.caption_patterns else ():
        if name not in index.used_names:
            report.skip_captions(name, "no image uses this file", len(index.read_captions(name)[0]))


def _log_report(dataset: PreparedDataset) -> None:
    logger.info("caption_source: %s", dataset.caption_source)
    for title, count, entries in (
        ("Images skipped", len(dataset.skipped_images), dataset.skipped_images),
        ("Captions skipped", dataset.skipped_caption_count, dataset.skipped_captions),
        ("Files ignored", len(dataset.ignored_files), dataset.ignored_files),
    ):
        if count:
            suffix = "; `hdgan prepare` lists the rest" if len(entries) > MAX_LOGGED_ENTRIES else ""
            logger.info("%s: %d (%s%s)", title, count, "; ".join(entries[:MAX_LOGGED_ENTRIES]), suffix)
