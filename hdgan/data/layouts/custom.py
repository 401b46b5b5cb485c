"""Any captioned images: discover the caption sources, join their rows to images, and assign splits and labels."""

import posixpath
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from hdgan.data.assignment import build_records
from hdgan.data.file_index import has_match, is_image_name, normalize_filename, walk_files
from hdgan.data.join import join_sources
from hdgan.data.layouts.base import Layout
from hdgan.data.records import Record
from hdgan.data.sources.base import ReadContext
from hdgan.data.sources.discovery import CONVENTIONAL_TABLES, discover_sources

MAX_SCANNED_FILES = 50_000
MAX_DESCRIBED_SOURCES = 8


def matches(root: Path) -> bool:
    """Test for a table or a caption directory at the top level. `has_candidates` is the complete test."""
    tables = (*CONVENTIONAL_TABLES, "*.csv", "*.tsv", "*.jsonl", "dataset*.json", "flick*/*.token.txt")
    return has_match(root, *tables, "captions/*", "text/*")


def has_conventional_captions(root: Path) -> bool:
    """Test for a table with a conventional name, or for an image with a caption file in the same directory."""
    names = {normalize_filename(name) for name, _ in islice(walk_files(root), MAX_SCANNED_FILES)}
    stems = (stem for name in names if is_image_name(name) for stem in (name, posixpath.splitext(name)[0]))
    return has_match(root, *CONVENTIONAL_TABLES) or any(
        not names.isdisjoint((f"{stem}.txt", f"{stem}.caption")) for stem in stems
    )


def read_records(context: ReadContext) -> Iterator[Record]:
    sources = discover_sources(context)
    caption_sources = [source for source in sources if source.has_captions]
    descriptions = [source.describe() for source in caption_sources[:MAX_DESCRIBED_SOURCES]]
    if omitted_count := len(caption_sources) - len(descriptions):
        descriptions.append(f"and {omitted_count:,} more")
    context.report.layout, context.report.caption_source = caption_sources[0].kind, "; ".join(descriptions)
    yield from build_records(join_sources(sources, context), sources, context)


LAYOUT = Layout("folder", "images and their captions", matches, read_records, ("*", "images", "flick*"))
