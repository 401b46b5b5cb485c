"""Layouts by their registered names."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from hdgan.data.file_index import ANY_EXTENSION, has_match
from hdgan.data.layouts import attngan, birds, coco, custom, flowers, hdgan_coco, stackgan
from hdgan.data.layouts.base import Layout
from hdgan.data.sources.discovery import SOURCE_KINDS
from hdgan.runtime.cache import hash_source_code
from hdgan.runtime.errors import UserError
from hdgan.runtime.registry import Decorator, Registry

RESERVED_NAMES = ("auto", "demo", *SOURCE_KINDS)
LAYOUTS = Registry[Layout]("layout")

# The first match is used, so a layout that extends another precedes it.
for module in (hdgan_coco, stackgan, attngan, flowers, birds, coco, custom):
    LAYOUTS.add(module.LAYOUT.name, module.LAYOUT, module.__name__)


def register_layout(name: str, matches: str | Callable[[Path], bool] | None = None) -> Decorator:
    """Return a decorator that registers a function from a `ReadContext` to `Record`s for `data.layout=NAME`.

    `matches` enables detection: a glob that a path under the dataset's root matches, or a fast predicate on that root.
    """
    LAYOUTS.register(name)  # Validates the name.
    if name in RESERVED_NAMES:
        raise UserError(f"The layout name {name!r} is reserved. Use another name.")

    def matches_root(root: Path) -> bool:
        return has_match(root, matches.lower()) if isinstance(matches, str) else matches is None or matches(root)

    def decorate(read_records: Any) -> Any:
        layout = Layout(
            name,
            required_files=matches if isinstance(matches, str) else f"the files of the layout {name}",
            matches=matches_root,
            read_records=read_records,
            caption_source=f"layout {name}",
            extensions=ANY_EXTENSION,
            is_detectable=matches is not None,
            source_hash=hash_source_code(read_records),
        )
        LAYOUTS.add(name, layout, read_records.__module__)
        return read_records

    return decorate


def check_layout_name(name: str) -> None:
    if name not in RESERVED_NAMES and name not in LAYOUTS:
        raise UserError(
            f"Unknown data.layout {name!r:.80}. Use {', '.join(dict.fromkeys(('auto', *LAYOUTS, *SOURCE_KINDS)))}, "
            "or load the plugin that registers it with --plugin."
        )


def list_layouts(name: str) -> list[Layout]:
    """Return the layouts that `data.layout=name` allows, those of plugins first. `custom.LAYOUT` is the fallback."""
    layouts = [
        layout
        for layout in LAYOUTS.values()
        if name in (layout.name, *layout.datasets) or (name == "auto" and layout.is_detectable)
    ]
    return sorted((layout for layout in layouts if layout is not custom.LAYOUT), key=lambda item: not item.is_plugin)
