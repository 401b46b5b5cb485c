"""The cache: directories that are named by a hash of their inputs, and are created atomically."""

import errno
import hashlib
import inspect
import json
import os
import re
import secrets
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, get_args

from filelock import Timeout
from platformdirs import user_cache_path

from hdgan.runtime.files import atomic_directory, attach_path_to_errors, get_partial_path
from hdgan.runtime.locks import hold_lock

CacheKind = Literal["images", "hashes", "sheets", "shapes", "embeddings", "encoders", "features", "evaluators"]
CACHE_KINDS: tuple[CacheKind, ...] = get_args(CacheKind)
DISK_FULL_HINT = "Run `hdgan cache clear`, or set HDGAN_CACHE to a directory on a larger disk."


def get_cache_root() -> Path:
    return Path(os.environ.get("HDGAN_CACHE") or user_cache_path("hdgan")).expanduser()


def compute_hash(*values: object) -> str:
    """Return a stable hash of JSON-serializable `values`, as 24 hexadecimal digits."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:24]


def hash_file(path: Path) -> str:
    """Return the SHA-256 of the file `path`, in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def hash_source_code(component: Any) -> str:
    """Return a hash of the file that defines the function or class `component`, for the cache keys of a plugin.

    Without such a file, as in a notebook, the hash is random, so that no earlier result is reused.
    """
    try:
        return compute_hash(component.__qualname__, hash_file(Path(inspect.getfile(component))))
    except AttributeError, TypeError, OSError:
        return secrets.token_hex(12)


def get_entry_path(kind: CacheKind, key: str) -> Path:
    return get_cache_root() / kind / key


def get_or_build(kind: CacheKind, key: str, build: Callable[[Path], None]) -> Path:
    """Return the directory `kind/key`, which `build` fills on first use. A second process waits for the first."""
    directory = get_entry_path(kind, key)
    if directory.is_dir():
        return directory
    try:
        with attach_path_to_errors(directory):
            directory.parent.mkdir(parents=True, exist_ok=True)
            with hold_lock(_get_lock_path(directory)):
                if not directory.is_dir():
                    with atomic_directory(directory) as partial_directory:
                        build(partial_directory)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise OSError(error.errno, f"{os.strerror(error.errno)}: {directory}. {DISK_FULL_HINT}") from None
    return directory


def list_entries(kind: CacheKind) -> list[Path]:
    """Return the complete and partial entries of `kind`, without other directories that HDGAN_CACHE may contain."""
    return [
        directory
        for directory in sorted((get_cache_root() / kind).glob("*"))
        if directory.is_dir()
        and not directory.is_symlink()
        and (re.fullmatch(r"[0-9a-f]{24}", _get_key(directory)) or _get_lock_path(directory).exists())
    ]


def get_entry_size(directory: Path) -> int:
    return sum(file.stat().st_size for file in directory.rglob("*") if file.is_file())


def remove_entry(directory: Path) -> int | None:
    """Return the number of bytes freed, or None if another process is building the entry."""
    try:
        with hold_lock(_get_lock_path(directory), blocking=False):
            size = get_entry_size(directory)
            # Renamed first, so that an interruption leaves no incomplete entry under the final name.
            shutil.rmtree(directory.replace(get_partial_path(directory.with_name(_get_key(directory)))))
            return size
    except Timeout:
        return None


def _get_key(directory: Path) -> str:
    return directory.name.removeprefix(".").removesuffix(".partial")


def _get_lock_path(directory: Path) -> Path:
    return directory.with_name(f".{_get_key(directory)}.lock")
