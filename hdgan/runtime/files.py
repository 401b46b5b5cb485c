"""Atomic file writes, directory locks, and reading text, JSON and YAML."""

import json
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import yaml
from filelock import Timeout

from hdgan.runtime.errors import UserError
from hdgan.runtime.locks import hold_lock

MAX_YAML_CHARACTERS = 2**18
REPLACE_RETRY_COUNT, REPLACE_RETRY_SECONDS = 50, 0.1


@contextmanager
def attach_path_to_errors(path: Path) -> Iterator[None]:
    """Set `path` as the file name of an OSError that has none, such as that of a write to a full disk."""
    try:
        yield
    except OSError as error:
        if error.errno and not error.filename:
            error.filename = str(path)
        raise


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` when the block succeeds. It supports one writer at a time."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial_path = get_partial_path(path)
    try:
        with attach_path_to_errors(path):
            yield partial_path
            with partial_path.open("rb+") as file:
                os.fsync(file.fileno())
            _replace_file(partial_path, path)
    finally:
        partial_path.unlink(missing_ok=True)


@contextmanager
def atomic_directory(path: Path) -> Iterator[Path]:
    """Yield an empty directory that is renamed to `path` when the block succeeds. It supports one writer at a time."""
    partial_directory = get_partial_path(path)
    shutil.rmtree(partial_directory, ignore_errors=True)
    partial_directory.mkdir(parents=True)
    try:
        yield partial_directory
        partial_directory.rename(path)
    finally:
        shutil.rmtree(partial_directory, ignore_errors=True)


def get_partial_path(path: Path) -> Path:
    """Return the name that `path` has while it is being written."""
    return path.with_name(f".{path.name}.partial")


def _replace_file(source: Path, target: Path) -> None:
    """Retry on PermissionError, which Windows raises while another process has `target` open."""
    for _ in range(REPLACE_RETRY_COUNT):
        with suppress(PermissionError):
            source.replace(target)
            return
        time.sleep(REPLACE_RETRY_SECONDS)
    source.replace(target)


@contextmanager
def lock_directory(directory: Path, error_message: str) -> Iterator[None]:
    """Create and lock `directory`. Raise UserError with `error_message` if a live process holds the lock."""
    directory.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        try:
            stack.enter_context(hold_lock(directory / ".lock", blocking=False))
        except Timeout:
            raise UserError(error_message) from None
        yield


def check_output_unused(path: Path) -> None:
    """Raise UserError unless the output `path` is absent or is an empty directory."""
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise UserError(f"{path} already exists. Use another --out, or remove it.")


def write_text(path: Path, text: str) -> None:
    with atomic_write(path) as partial_path:
        partial_path.write_text(text, encoding="utf-8", newline="\n")


def read_text(path: Path) -> str:
    """Return the contents of a UTF-8 file, without a BOM and with normalized line breaks."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text (byte {error.start}). Save it as UTF-8.") from None


def write_json(path: Path, values: dict[str, Any]) -> None:
    write_text(path, json.dumps(values, indent=2) + "\n")


def read_json(path: Path) -> dict[str, Any]:
    try:
        values = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(values, dict):
        raise UserError(f"{path} must hold a JSON object.")
    return values


def read_yaml(path: Path, loader: Any = yaml.SafeLoader) -> Any:
    """Return the plain data in a YAML file. It can neither name a class nor read the environment."""
    if len(text := read_text(path)) > MAX_YAML_CHARACTERS:
        raise UserError(f"{path} has {len(text):,} characters; the limit is {MAX_YAML_CHARACTERS:,}.")
    try:
        return yaml.load(text, loader)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise UserError(f"{path} is not plain YAML: {' '.join(str(error).split())}") from None
