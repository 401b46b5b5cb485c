"""The listing of a dataset's files. Readers open only listed files, so no name resolves outside the root."""

import hashlib
import io
import os
import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase, translate
from functools import cached_property
from pathlib import Path

import numpy as np

from hdgan.data.images import IMAGE_EXTENSIONS
from hdgan.data.records import HASH_BYTES, ImageFile
from hdgan.runtime.cache import compute_hash, get_cache_root, get_or_build
from hdgan.runtime.errors import UserError
from hdgan.runtime.files import read_text
from hdgan.runtime.progress import make_progress_bar

MAX_FILE_BYTES = 2**30
MAX_CAPTION_FILE_BYTES = 2**20
MAX_SCANNED_MATCHES = 8
HASH_CHUNK_BYTES = 2**20
HASH_CACHE_VERSION = 2
BULK_EXTENSIONS = (".pickle", ".parquet", ".tar")  # These hold many images, so they have no size limit.
TEXT_EXTENSIONS = (".txt", ".caption", ".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".token")
DATA_EXTENSIONS = (*IMAGE_EXTENSIONS, *BULK_EXTENSIONS, *TEXT_EXTENSIONS)
ANY_EXTENSION = ("",)
IGNORED_PREFIXES = (".", "__MACOSX", "~$", "@eaDir")  # Hidden files, and metadata of archivers and Office.
_OUTSIDE_ROOT = re.compile(r"/|\.\.(/|$)|[A-Za-z]:/")

FileStats = tuple[int, int, int]  # Size, modification time and change time.


class FileIndex:
    """The data files under the entries of `root` that match `root_patterns`, by relative POSIX path."""

    def __init__(
        self, root: Path, root_patterns: Sequence[str] = ("*",), extensions: tuple[str, ...] = DATA_EXTENSIONS
    ) -> None:
        self.root, self._root_patterns = root, root_patterns
        self._file_stats = dict(walk_files(root, root_patterns, extensions=extensions))
        self.used_names: set[str] = set()  # Files that `get_image` or `read_captions` returned.
        self._images_by_parent: dict[str, dict[str, list[str]]] = {}

    def __iter__(self) -> Iterator[str]:
        return iter(self._file_stats)

    def glob(self, *patterns: str) -> list[str]:
        """Return the names that match a lower-case glob, whose `*` also matches `/`."""
        regex = re.compile("|".join(map(translate, patterns)))
        return [name for name in self._file_stats if regex.match(name.lower())]

    @cached_property
    def images(self) -> list[str]:
        return [name for name in self._file_stats if is_image_name(name)]

    @cached_property
    def excluded_images(self) -> list[str]:
        """The images under the root that `root_patterns` excludes. They are reported but never opened."""
        return [name for name, _ in walk_files(self.root, self._root_patterns, invert=True) if is_image_name(name)]

    @cached_property
    def images_by_short_name(self) -> dict[str, list[str]]:
        """The images by normalized base name, with and without the extension."""
        images = defaultdict(list)
        for name in self.images:
            base_name = normalize_filename(name.rpartition("/")[2])
            images[base_name].append(name)
            images[base_name.rpartition(".")[0]].append(name)
        return dict(images)

    def list_images_named(self, short_name: str, directory: str) -> list[str]:
        """Return the images with the normalized `short_name`.

        If there are many, as when every class has a `0.jpg`, prefer those whose parent has the name of `directory`.
        """
        images = self.images_by_short_name.get(short_name, [])
        if len(images) <= MAX_SCANNED_MATCHES:
            return images
        if short_name not in self._images_by_parent:
            by_parent = self._images_by_parent[short_name] = {}
            for image in images:
                by_parent.setdefault(_get_parent_name(posixpath.dirname(image)), []).append(image)
        return self._images_by_parent[short_name].get(_get_parent_name(directory), images)

    def find(self, *names: str) -> str | None:
        """Return the first of `names` that exists, as it is spelled on disk."""
        for name in names:
            if name in self._file_stats:
                return name
            name = self.to_relative_path(name)
            if (
                matched_name := name
                if name in self._file_stats
                else self._by_normalized_name.get(normalize_filename(name))
            ):
                return matched_name
        return None

    def require_file(self, name: str, hint: str) -> str:
        if matched_name := self.find(name):
            return matched_name
        raise self.make_missing_file_error(name, hint)

    def make_missing_file_error(self, description: str, hint: str) -> UserError:
        return UserError(f"{self.root} has {summarize_directory(self.root)}, but not {description}. {hint}")

    def to_relative_path(self, name: str) -> str:
        """Normalize a name from a table or a pickle. Raise UserError if it is outside the root."""
        relative = posixpath.normpath(name.replace("\\", "/"))
        if _OUTSIDE_ROOT.match(relative) and Path(relative).is_absolute():  # Possibly through a symbolic link.
            roots = (parent for parent in Path(relative).parents if os.path.realpath(parent) == str(self.root))
            relative = next((Path(relative).relative_to(parent).as_posix() for parent in roots), relative)
        if _OUTSIDE_ROOT.match(relative):
            raise UserError(
                f"The file name {name!r:.200} resolves outside {self.root}. Use names within that directory."
            )
        return relative

    def get_path(self, name: str) -> Path:
        self._check_size(name)
        return self.root / name

    def get_image(self, name: str) -> ImageFile:
        self._check_size(name)
        self.used_names.add(name)
        return ImageFile(f"{self.root}/{name}", self.content_hashes[name])

    def read_text(self, name: str) -> str:
        return read_text(self.get_path(name))

    def read_captions(self, name: str | None) -> tuple[list[str], str | None]:
        """Return the non-blank lines of a caption file, and an error message if it is unreadable."""
        if name is None:
            return [], None
        self.used_names.add(name)
        if self._file_stats[name][0] > MAX_CAPTION_FILE_BYTES:
            return [], f"its caption file is over the limit of {MAX_CAPTION_FILE_BYTES:,} bytes"
        try:
            return [line for line in self.read_text(name).split("\n") if line.strip()], None
        except (UserError, OSError) as error:
            return [], str(error)

    def get_fingerprint(self) -> str:
        """Return a hash of the names and contents of all files."""
        return read_text(self._hash_directory / "content")

    @cached_property
    def content_hashes(self) -> dict[str, int]:
        """`hash_content` of each file; 0 for one that is unreadable."""
        return dict(zip(self._file_stats, np.load(self._hash_directory / "files.npy").tolist(), strict=True))

    @cached_property
    def _hash_directory(self) -> Path:
        """The cache entry with the hashes. Files are read again only when a size or a timestamp has changed."""

        def write_hashes(directory: Path) -> None:
            hashes = [
                self._hash_file(name) for name in make_progress_bar(self._file_stats, "Checking files", unit="file")
            ]
            (directory / "content").write_text(compute_hash(list(self._file_stats), hashes))
            prefixes = [int(value[: 2 * HASH_BYTES], 16) if value else 0 for value in hashes]
            buffer = io.BytesIO()  # With a file, NumPy reports a full disk without an errno.
            np.save(buffer, np.array(prefixes, np.uint64))
            (directory / "files.npy").write_bytes(buffer.getvalue())

        return get_or_build("hashes", compute_hash(HASH_CACHE_VERSION, self._file_stats), write_hashes)

    def _hash_file(self, name: str) -> str | None:
        try:
            self._check_size(name)
            content_hash = hashlib.sha256()
            # hashlib.file_digest allocates a buffer per call, which dominates for small files.
            with open(f"{self.root}/{name}", "rb", buffering=0) as file:  # noqa: PTH123 (Path is slow in this loop)
                while chunk := file.read(HASH_CHUNK_BYTES):
                    content_hash.update(chunk)
        except UserError, OSError:
            return None  # A reader that needs this file reports it.
        return content_hash.hexdigest()

    def _check_size(self, name: str) -> None:
        if self._file_stats[name][0] > MAX_FILE_BYTES and not name.lower().endswith(BULK_EXTENSIONS):
            raise UserError(f"{self.root / name} is over the limit of {MAX_FILE_BYTES:,} bytes. Split or remove it.")

    @cached_property
    def _by_normalized_name(self) -> dict[str, str]:
        return {normalize_filename(name): name for name in self._file_stats}


def is_image_name(name: str) -> bool:
    return name.lower().endswith(IMAGE_EXTENSIONS)


def normalize_filename(name: str) -> str:
    """Windows and macOS ignore case, and macOS decomposes accents."""
    normalized = unicodedata.normalize("NFC", name).lower()
    return name if normalized == name else normalized  # Avoids a second copy in memory.


def _get_parent_name(directory: str) -> str:
    return normalize_filename(posixpath.basename(directory))


def get_stem(name: str) -> str:
    return posixpath.splitext(posixpath.basename(name))[0]


def iter_entries(directory: Path | str) -> Iterator[os.DirEntry[str]]:
    """Yield the entries of `directory` in any order, without those that start with one of `IGNORED_PREFIXES`."""
    with suppress(FileNotFoundError, NotADirectoryError), os.scandir(directory) as entries:
        yield from (entry for entry in entries if not entry.name.startswith(IGNORED_PREFIXES))


def list_entries(directory: Path | str) -> list[os.DirEntry[str]]:
    return sorted(iter_entries(directory), key=lambda entry: entry.name)


def has_match(directory: Path, *patterns: str) -> bool:
    """Test whether a lower-case glob, such as `train/*.pickle`, matches an entry of `directory`."""
    heads_and_tails = [pattern.partition("/")[::2] for pattern in patterns]
    head_pattern = re.compile("|".join(translate(head) for head, _ in heads_and_tails))
    return any(
        fnmatchcase(entry.name.lower(), head) and (not tail or has_match(Path(entry), tail))
        for entry in iter_entries(directory)
        if head_pattern.match(entry.name.lower())
        for head, tail in heads_and_tails
    )


def summarize_directory(directory: Path) -> str:
    names = [entry.name + "/" * entry.is_dir() for entry in list_entries(directory)]
    return ", ".join(names[:6]) + (f" and {len(names) - 6:,} more" if len(names) > 6 else "") or "nothing"


def walk_files(
    root: Path, patterns: Sequence[str] = ("*",), invert: bool = False, extensions: tuple[str, ...] = DATA_EXTENSIONS
) -> Iterator[tuple[str, FileStats]]:
    """Yield the data files under the entries of `root` that match `patterns`, or with `invert` under the others."""

    def visit_entries(
        entries: list[os.DirEntry[str]], prefix: str, ancestors: set[str]
    ) -> Iterator[tuple[str, FileStats]]:
        for entry in entries:
            if entry.is_dir():
                # Symbolic links are followed, except in cycles. Run directories and the cache are not data.
                real_path = os.path.realpath(entry)
                if real_path not in ancestors and not Path(entry, "provenance.json").exists():
                    yield from visit_entries(
                        list_entries(entry.path), f"{prefix}{entry.name}/", ancestors | {real_path}
                    )
            elif entry.name.lower().endswith(extensions) and entry.is_file():
                stat_result = os.stat(entry)  # noqa: PTH116 (`entry.stat` would keep every result in memory)
                yield prefix + entry.name, (stat_result.st_size, stat_result.st_mtime_ns, stat_result.st_ctime_ns)

    if invert and "*" in patterns:
        return iter(())
    entries = [entry for entry in list_entries(root) if "*" in patterns or matches_any(entry.name, patterns) != invert]
    return visit_entries(entries, "", {os.path.realpath(root), os.path.realpath(get_cache_root())})


def matches_any(name: str, patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(name.lower(), pattern) for pattern in patterns)
