"""Download and unpack a dataset's official archives: python scripts/download.py flowers

After an interruption, running it again resumes the download. It needs only the standard library.
"""

import argparse
import hashlib
import http.client
import shutil
import sys
import tarfile
import urllib.error
import urllib.request
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath
from typing import IO, NamedTuple


class Archive(NamedTuple):
    url: str
    md5: str | None = None


class DownloadError(Exception):
    pass


def _list_coco_archives(year: int) -> list[Archive]:
    files = (f"annotations/annotations_trainval{year}", f"zips/val{year}", f"zips/train{year}")
    return [Archive(f"http://images.cocodataset.org/{file}.zip") for file in files]


OXFORD_URL, CALTECH_URL = (
    "https://www.robots.ox.ac.uk/~vgg/data/flowers/102",
    "https://data.caltech.edu/records/65de6-vp158",
)
DATASET_DOWNLOADS = {
    "flowers": [Archive(f"{OXFORD_URL}/102flowers.tgz", "52808999861908f626f3c1f4e79d11fa")],
    "birds": [Archive(f"{CALTECH_URL}/files/CUB_200_2011.tgz", "97eceeb196236b17998738112f37df78")],
    "coco2014": _list_coco_archives(2014),
    "coco2017": _list_coco_archives(2017),
}
BLOCK_BYTES = 2**20


def install_archive(archive: Archive, directory: Path) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    name = archive.url.rpartition("/")[2]
    file, done_marker = directory / f".{name}.download", directory / f".{name}.done"
    if done_marker.exists():
        return
    download_file(archive.url, file)
    try:
        if archive.md5:
            with file.open("rb") as stream:
                if hashlib.file_digest(stream, lambda: hashlib.md5(usedforsecurity=False)).hexdigest() != archive.md5:
                    raise DownloadError("its MD5 is not the published one")
        extract_archive(file, directory)
    except (DownloadError, tarfile.TarError, zipfile.BadZipFile, zlib.error, EOFError) as error:
        file.unlink()
        raise DownloadError(f"{name} was discarded: {error}. Run this again, or download it manually.") from None
    done_marker.touch()
    file.unlink()


def download_file(url: str, file: Path) -> None:
    received_bytes = file.stat().st_size if file.exists() else 0
    request = urllib.request.Request(url, headers={"User-Agent": "hdgan", "Range": f"bytes={received_bytes}-"})
    try:
        with urllib.request.urlopen(request, timeout=60) as response:
            if response.status != http.HTTPStatus.PARTIAL_CONTENT:
                received_bytes = 0  # This server ignores the range, and sends the whole file.
            total_bytes = received_bytes + int(response.headers.get("Content-Length", 0))
            with file.open("ab" if received_bytes else "wb") as output:
                while block := response.read(BLOCK_BYTES):
                    received_bytes += output.write(block)
                    if sys.stderr.isatty():
                        print(
                            f"\r{received_bytes / 1e6:,.0f} of {total_bytes / 1e6:,.0f} MB", end="\r", file=sys.stderr
                        )
            if received_bytes < total_bytes:
                raise ConnectionError("the connection closed early")
    except (OSError, http.client.HTTPException) as error:
        is_complete = isinstance(error, urllib.error.HTTPError) and error.code == 416
        if not is_complete:
            raise DownloadError(f"Could not get {url} ({error}). Run this again to continue.") from None


def extract_archive(file: Path, directory: Path) -> None:
    """Extract only regular files, so that no link, device or path in an archive resolves outside `directory`."""
    for name, size, content in _iter_members(file):
        path = PureWindowsPath(name)  # It knows both kinds of slash, and drives.
        if path.anchor or ".." in path.parts or ":" in name:
            raise DownloadError(f"its member {name!r} resolves outside the output directory")
        if size > shutil.disk_usage(directory).free:
            raise OSError(f"{directory} has insufficient space for {name}. Free some space, and run this again.")
        target = directory.joinpath(*path.parts)
        target.parent.mkdir(parents=True, exist_ok=True)
        with content, target.open("wb") as output:
            shutil.copyfileobj(content, output, BLOCK_BYTES)


def _iter_members(file: Path) -> Iterator[tuple[str, int, IO[bytes]]]:
    if file.name.endswith(".zip.download"):
        with zipfile.ZipFile(file) as zip_file:
            yield from (
                (member.filename, member.file_size, zip_file.open(member))
                for member in zip_file.infolist()
                if not member.is_dir()
            )
    else:
        with tarfile.open(file) as tar:
            yield from (
                (member.name, member.size, content)
                for member in tar
                if member.isfile() and (content := tar.extractfile(member))
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", choices=DATASET_DOWNLOADS)
    parser.add_argument("--out", type=Path, help="the output directory (default: data/DATASET)")
    args = parser.parse_args()
    directory = args.out or Path("data", args.dataset)
    try:
        for archive in DATASET_DOWNLOADS[args.dataset]:
            print(archive.url, file=sys.stderr)
            install_archive(archive, directory)
    except (DownloadError, OSError) as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        sys.exit("Interrupted. Run this again to continue.")
    print(directory)
    if not args.dataset.startswith("coco") and not (directory / "text_c10").is_dir():
        print(f"Now add the captions as {directory / 'text_c10'}; data/README.md says where they are.", file=sys.stderr)


if __name__ == "__main__":
    main()
