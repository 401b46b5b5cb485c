"""WebDataset tar shards, which are read in place."""

import posixpath
import tarfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path

from hdgan.data.captions import have_same_text
from hdgan.data.file_index import IGNORED_PREFIXES, MAX_CAPTION_FILE_BYTES, MAX_FILE_BYTES, is_image_name
from hdgan.data.records import ImageFile, hash_content
from hdgan.data.sources.base import CaptionRow, CaptionSource, ReadContext
from hdgan.data.sources.json_documents import read_json_captions
from hdgan.data.sources.table import infer_split_from_path
from hdgan.runtime.errors import UserError

CAPTION_EXTENSIONS = ("txt", "caption", "json")
SAMPLE_MEMBERS = 100

SampleMembers = dict[str, tarfile.TarInfo]  # The members with one key, by extension.


def open_tar_shard(name: str, context: ReadContext) -> CaptionSource:
    path = context.index.get_path(name)
    split = infer_split_from_path(name, context.config)
    with _open_archive(path) as archive:
        samples = _group_members(islice(archive, SAMPLE_MEMBERS))
    has_captions = any(extension in sample for sample in samples.values() for extension in CAPTION_EXTENSIONS)

    def read_rows() -> Iterator[CaptionRow]:
        with _open_archive(path) as archive:
            for key, sample in _group_members(iter(archive)).items():
                location, captions, label, error = f"{name}, {key}", [], None, None
                try:
                    captions = _read_captions(archive, sample, location, context)
                    label = _read_text(archive, sample["cls"]).strip() if "cls" in sample else None
                except ValueError as exception:
                    error = f"its caption is not readable as UTF-8 text or JSON ({exception})"
                members = [member for extension, member in sample.items() if is_image_name(f".{extension}")]
                for member in members:
                    content_hash = hash_content(_read_member(archive, member))
                    image = ImageFile(str(path), content_hash, member.offset_data, member.size)
                    yield CaptionRow(
                        location,
                        posixpath.normpath(f"/{member.name}").lstrip("/"),
                        captions,
                        label,
                        split,
                        image,
                        error,
                    )
                if captions and not members:
                    yield CaptionRow(location, "", captions, error="the sample has no image")

    return CaptionSource(name, "webdataset", read_rows, group="*.tar", has_captions=has_captions)


@contextmanager
def _open_archive(path: Path) -> Iterator[tarfile.TarFile]:
    try:
        if path.stat().st_size % tarfile.BLOCKSIZE:  # tarfile treats a truncated header as the end of the archive.
            raise tarfile.ReadError(f"its size is not a multiple of {tarfile.BLOCKSIZE}")
        with tarfile.open(path, "r:") as archive:
            yield archive
    except tarfile.TarError as error:
        raise UserError(f"{path} is not a complete, uncompressed tar file ({error}). Replace or remove it.") from None


def _group_members(members: Iterator[tarfile.TarInfo]) -> dict[str, SampleMembers]:
    samples: dict[str, SampleMembers] = defaultdict(dict)
    for member in members:
        components = posixpath.normpath(member.name).split("/")
        if member.isreg() and not member.issparse() and not any(c.startswith(IGNORED_PREFIXES) for c in components):
            key, _, extension = member.name.rpartition(".")
            if extension.lower() in samples[key]:
                raise tarfile.ReadError(f"it has two members named {member.name}")
            samples[key][extension.lower()] = member
    return samples


def _read_captions(archive: tarfile.TarFile, sample: SampleMembers, location: str, context: ReadContext) -> list[str]:
    """Return a sample's captions. `data.caption_column` selects a member by extension, or a key of its JSON member."""
    selected = context.config.caption_column
    extensions = CAPTION_EXTENSIONS if not selected else [selected if selected in sample else "json"]
    candidates: list[tuple[str, list[str]]] = []
    for extension in filter(sample.__contains__, extensions):
        text = _read_text(archive, sample[extension])
        if extension == "json":
            captions = read_json_captions(text, location, context)
        else:
            captions = [line for line in text.replace("\r", "\n").split("\n") if line.strip()]
        if captions and candidates and not have_same_text(candidates[0][1], captions):
            first_extension = candidates[0][0]
            raise UserError(
                f"{location}: the .{first_extension} and .{extension} members give different captions. Select one "
                f"with data.caption_column={first_extension}, or set it to the other extension or to a key of the "
                "JSON member."
            )
        candidates += [(extension, captions)] if captions else []
    return candidates[0][1] if candidates else []


def _read_text(archive: tarfile.TarFile, member: tarfile.TarInfo) -> str:
    if member.size > MAX_CAPTION_FILE_BYTES:
        raise ValueError(f"over the limit of {MAX_CAPTION_FILE_BYTES:,} bytes")
    return _read_member(archive, member).decode("utf-8-sig")


def _read_member(archive: tarfile.TarFile, member: tarfile.TarInfo) -> bytes:
    if member.size > MAX_FILE_BYTES:
        raise UserError(f"{member.name} in {archive.name!s} is over the limit of {MAX_FILE_BYTES:,} bytes. Remove it.")
    file = archive.extractfile(member)
    assert file
    return file.read()
