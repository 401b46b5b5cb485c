import hashlib
import io
import os
import tarfile
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from scripts.download import Archive, DownloadError, install_archive

FILE_CONTENT = os.urandom(5000)


class RangeRequestHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        start = int(self.headers["Range"][6:-1]) if server.supports_ranges else 0
        server.start_offsets.append(start)
        self.send_response(206 if server.supports_ranges else 200)
        self.send_header("Content-Length", str(len(server.body) - start))
        self.end_headers()
        self.wfile.write(server.body[start : server.end_offset])

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), RangeRequestHandler) as server:
        server.supports_ranges, server.end_offset, server.start_offsets = True, None, []
        server.url = f"http://127.0.0.1:{server.server_port}/set"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def pack_archive(extension, name):
    buffer = io.BytesIO()
    if extension == ".zip":
        with zipfile.ZipFile(buffer, "w") as archive:
            archive.writestr(name, FILE_CONTENT)
    else:
        with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
            link, member = tarfile.TarInfo("jpg"), tarfile.TarInfo(name)
            link.type, link.linkname, member.size = tarfile.SYMTYPE, "..", len(FILE_CONTENT)
            archive.addfile(link)
            archive.addfile(member, io.BytesIO(FILE_CONTENT))
    return buffer.getvalue()


@pytest.mark.parametrize(("extension", "supports_ranges"), [(".zip", True), (".tgz", True), (".tgz", False)])
def test_download_resumes_after_an_interruption(server, tmp_path, extension, supports_ranges):
    server.body, server.end_offset, server.supports_ranges = pack_archive(extension, "jpg/a.jpg"), 1000, supports_ranges
    archive = Archive(server.url + extension, hashlib.md5(server.body).hexdigest())
    with pytest.raises(DownloadError, match="again to continue"):
        install_archive(archive, tmp_path / "out")
    server.end_offset = None
    install_archive(archive, tmp_path / "out")
    install_archive(archive, tmp_path / "out")
    assert server.start_offsets == [0, 1000 if supports_ranges else 0]
    assert (tmp_path / "out/jpg/a.jpg").read_bytes() == FILE_CONTENT
    assert not (tmp_path / "a.jpg").exists()


@pytest.mark.parametrize(
    ("extension", "name", "md5", "message"),
    [
        (".tgz", "a.jpg", "0" * 32, "MD5"),
        (".tgz", "../a.jpg", None, "resolves outside"),
        (".zip", "../a.jpg", None, "resolves outside"),
    ],
)
def test_download_removes_an_invalid_archive(server, tmp_path, extension, name, md5, message):
    server.body = pack_archive(extension, name)
    with pytest.raises(DownloadError, match=message):
        install_archive(Archive(server.url + extension, md5), tmp_path / "out")
    assert list(tmp_path.rglob("*")) == [tmp_path / "out"]


def test_download_discards_a_damaged_zip(server, tmp_path):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a.jpg", FILE_CONTENT)
    server.body = buffer.getvalue()[:35] + b"\xff" + buffer.getvalue()[36:]  # The first byte of the stream.
    with pytest.raises(DownloadError, match="discarded"):
        install_archive(Archive(server.url + ".zip", None), tmp_path)
    assert not list(tmp_path.glob(".*.download"))
