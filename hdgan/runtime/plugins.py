"""Importing plugins: the modules that the user names, and the installed entry points."""

import importlib
import importlib.util
import sys
from collections.abc import Iterable
from pathlib import Path

from hdgan.runtime.errors import UserError

ENTRY_POINT_GROUP = "hdgan.plugins"

_loaded_sources: dict[str, None] = {}
_has_loaded_entry_points = False


def load_plugins(sources: Iterable[str | Path]) -> None:
    """Import each Python file or module name in `sources`, once. An exception in a plugin keeps its traceback."""
    for source in map(str, sources):
        path = Path(source).expanduser()
        if path.suffix == ".py" or not all(map(str.isidentifier, source.split("."))):
            _loaded_sources[_import_file(path)] = None
        else:
            _loaded_sources[_import_module(source)] = None


def is_builtin_module(module_name: str) -> bool:
    return module_name.partition(".")[0] == "hdgan"


def list_loaded_plugins() -> list[str]:
    """Return the sources with which `load_plugins` restores the loaded plugins in another process."""
    return list(_loaded_sources)


def load_entry_points() -> None:
    """Import the entry points of the group `hdgan.plugins`, once."""
    global _has_loaded_entry_points
    if not _has_loaded_entry_points:
        from importlib.metadata import entry_points

        _has_loaded_entry_points = True  # Before importing, since a plugin can read a registry.
        for entry_point in entry_points(group=ENTRY_POINT_GROUP):
            entry_point.load()


def _import_file(path: Path) -> str:
    """Import `path` under its stem, and return its absolute path. It can import the modules beside it."""
    if path.suffix != ".py" or not path.is_file():
        raise UserError(f"The plugin {path} is not a Python file. Pass the path of a .py file, or a module name.")
    path = path.resolve()
    name = path.stem.replace(".", "_")
    _append_import_path(path.parent)
    existing_spec = sys.modules[name].__spec__ if name in sys.modules else importlib.util.find_spec(name)
    if not (existing_spec and existing_spec.origin and Path(existing_spec.origin).resolve() == path):
        name = f"{name} ({path.parent})".replace(".", "_")  # The stem belongs to another module.
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec and spec.loader
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return str(path)


def _import_module(name: str) -> str:
    """Import an installed module, or one in the working directory, and return `name`."""
    _append_import_path(Path.cwd())
    try:
        importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        raise UserError(f"There is no plugin module {name!r}. Install it, or pass the path of its .py file.") from None
    return name


def _append_import_path(directory: Path) -> None:
    """At the end, so that no file in `directory` shadows an installed module."""
    if str(directory) not in sys.path:
        sys.path.append(str(directory))
    importlib.invalidate_caches()
