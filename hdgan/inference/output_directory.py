"""A command's output directory, which the same command can complete after an interruption."""

import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from pathlib import Path

from hdgan.runtime.cache import compute_hash
from hdgan.runtime.errors import UserError
from hdgan.runtime.files import attach_path_to_errors, lock_directory, read_json, write_json
from hdgan.runtime.progress import logger
from hdgan.runtime.settings import Settings

WORK_DIRECTORY_NAME = ".hdgan-partial"
REQUEST_FILENAME = "request.json"


def has_unfinished_output(path: Path) -> bool:
    return (path / WORK_DIRECTORY_NAME / REQUEST_FILENAME).exists()


class _UnfinishedRequest(Settings):
    """Identifies a request and its output files. It is stored from before the first file until after the last."""

    request_hash: str = ""
    content_hash: str | None = None
    output_patterns: tuple[str, ...] = ()

    def is_output(self, name: str) -> bool:
        return any(fnmatchcase(name, pattern) for pattern in self.output_patterns)


class OutputDirectory:
    """Files are written in `staging_directory`, then renamed, so a file under its final name is always complete.

    request: JSON-like values that identify the command and its arguments.
    is_protected: Whether an existing file makes the directory unusable, given its relative POSIX path. It must be
        true of every output. The outputs of an interrupted, equal `request` are exempt.
    """

    def __init__(self, path: Path, request: object, is_protected: Callable[[str], bool] = lambda name: True) -> None:
        self.path, self._request_hash, self._is_protected = path, compute_hash(request), is_protected
        self._work_directory = path / WORK_DIRECTORY_NAME
        self._request_path = self._work_directory / REQUEST_FILENAME
        self.staging_directory = self._work_directory / "files"

    def check_available(self) -> None:
        """Raise UserError if the directory contains a protected file. Modifies nothing."""
        if self.path.exists() and not self.path.is_dir():
            raise UserError(f"{self.path} is a file. Pass a directory as --out.")
        unfinished_request = self._read_unfinished_request()
        for name in filter(self._is_protected, self._iter_file_names()):
            if not unfinished_request.is_output(name):
                raise UserError(f"{self.path} already contains {Path(name)}. Pass a new or empty directory as --out.")
            if unfinished_request.request_hash != self._request_hash:
                raise UserError(
                    f"{self.path} contains the unfinished output of a command with other arguments. Run that command "
                    "again to complete it, remove the directory, or pass another --out."
                )

    @contextmanager
    def open(self) -> Iterator[None]:
        """Lock the directory for writing. The request is finished when the block exits without an exception."""
        self.check_available()
        is_new, is_removable = not self.path.exists(), False
        try:
            error_message = f"Another process is writing to {self.path}. Use another --out."
            with attach_path_to_errors(self.path), lock_directory(self._work_directory, error_message):
                try:
                    self.check_available()  # Another process can have finished before the lock was acquired.
                    shutil.rmtree(self.staging_directory, ignore_errors=True)
                    self.staging_directory.mkdir()
                    yield
                    self._request_path.unlink(missing_ok=True)
                finally:
                    shutil.rmtree(self.staging_directory, ignore_errors=True)
                    is_removable = not self._list_unfinished_outputs()
                    if not is_removable:
                        logger.info("%s is unfinished. Run the same command again to complete it.", self.path)
        finally:
            if is_removable:  # After releasing the lock, because Windows cannot delete an open file.
                shutil.rmtree(self._work_directory, ignore_errors=True)
                if is_new:
                    with suppress(OSError):
                        self.path.rmdir()  # Succeeds only if nothing was written.

    def declare_outputs(self, patterns: Sequence[str], content_hash: str | None = None) -> None:
        """Record the `fnmatch` patterns of the relative paths that `commit_file` will receive.

        The outputs of an interrupted attempt are deleted, unless it declared the same `content_hash`.
        """
        if content_hash is None or content_hash != self._read_unfinished_request().content_hash:
            for name in self._list_unfinished_outputs():
                (self.path / name).unlink()
        request = _UnfinishedRequest(
            request_hash=self._request_hash, content_hash=content_hash, output_patterns=tuple(patterns)
        )
        write_json(self._request_path, request.model_dump())

    def commit_file(self, staged_path: Path, name: str) -> None:
        """Atomically move the complete file `staged_path` to the relative path `name`."""
        (self.path / name).parent.mkdir(parents=True, exist_ok=True)
        staged_path.replace(self.path / name)

    def _read_unfinished_request(self) -> _UnfinishedRequest:
        path = self._request_path
        return _UnfinishedRequest.parse(read_json(path) if path.exists() else {}, path)

    def _list_unfinished_outputs(self) -> list[str]:
        unfinished_request = self._read_unfinished_request()
        return (
            list(filter(unfinished_request.is_output, self._iter_file_names()))
            if unfinished_request.output_patterns
            else []
        )

    def _iter_file_names(self) -> Iterator[str]:
        """Yield the relative POSIX path of every file outside the work directory."""
        for directory, _, names in self.path.walk(follow_symlinks=True):
            if not directory.is_relative_to(self._work_directory):
                prefix = "".join(f"{segment}/" for segment in directory.relative_to(self.path).parts)
                yield from (prefix + name for name in names)
