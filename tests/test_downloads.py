"""Downloading and extracting a named data set, from a mirror on the loopback interface."""

import hashlib
import http.server
import io
import socket
import tarfile
import threading
from unittest import mock

import pytest

from plumbing.data import datasets, downloads

from .helpers import raises_usage_error


def create_archive(member_name="set/a.txt"):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as tar:
        member = tarfile.TarInfo(member_name)
        member.size = 5
        tar.addfile(member, io.BytesIO(b"hello"))
    return buffer.getvalue()


ARCHIVE = create_archive()
MD5 = hashlib.md5(ARCHIVE).hexdigest()


@pytest.fixture
def get_mirror_url(monkeypatch):
    """A function from a behavior (valid, refused, missing, stalled, truncated or corrupt) to a mirror's URL."""
    monkeypatch.setattr(downloads, "TIMEOUT_SECONDS", 0.5)
    test_finished = threading.Event()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            behavior = self.path.split("/")[1]
            self.send_response(404 if behavior == "missing" else 200)
            self.send_header("Content-Length", str(len(ARCHIVE)))
            self.end_headers()
            self.wfile.write({"valid": ARCHIVE, "corrupt": ARCHIVE[::-1]}.get(behavior, ARCHIVE[:100]))
            if behavior == "stalled":
                test_finished.wait(10)

    with socket.socket() as refusing_socket, http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        refusing_socket.bind(("127.0.0.1", 0))  # reserves a port without listening on it

        def get_url(behavior):
            _, port = (refusing_socket if behavior == "refused" else server.socket).getsockname()
            return f"http://127.0.0.1:{port}/{behavior}/set.tar"

        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield get_url
        test_finished.set()
        server.shutdown()


def locate_dataset(data_directory, *urls, md5=MD5):
    return datasets.locate_dataset(datasets.Source(read=None, directory="set", urls=urls, md5=md5), data_directory)


@pytest.mark.parametrize("behavior", ["refused", "missing", "stalled", "truncated", "corrupt"])
def test_a_failing_mirror_leaves_no_file_and_the_next_is_tried(tmp_path, get_mirror_url, behavior):
    with raises_usage_error(f"{behavior}/set.tar.*\n.*{MD5}.*set.tar"):
        locate_dataset(tmp_path, get_mirror_url(behavior))
    assert not list(tmp_path.iterdir())
    directory = locate_dataset(tmp_path, get_mirror_url(behavior), get_mirror_url("valid"))
    assert (directory / "a.txt").read_text() == "hello"


def test_an_existing_archive_or_directory_needs_no_connection(tmp_path, get_mirror_url):
    (tmp_path / "set.tar").write_bytes(ARCHIVE)
    assert (locate_dataset(tmp_path, get_mirror_url("refused")) / "a.txt").exists()
    (tmp_path / "set.tar").unlink()
    assert (locate_dataset(tmp_path, get_mirror_url("refused")) / "a.txt").exists()


def test_an_interrupted_download_or_extraction_is_repeated(tmp_path, get_mirror_url):
    (tmp_path / "set.tar").write_bytes(ARCHIVE[:600])
    with (
        mock.patch.object(tarfile.TarFile, "makefile", side_effect=KeyboardInterrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        locate_dataset(tmp_path, get_mirror_url("valid"))
    assert not (tmp_path / "set").exists()
    assert (locate_dataset(tmp_path, get_mirror_url("refused")) / "a.txt").read_text() == "hello"


def test_an_archive_cannot_write_outside_its_directory(tmp_path, get_mirror_url):
    archive = create_archive("../outside.txt")
    (tmp_path / "set.tar").write_bytes(archive)
    with pytest.raises(tarfile.FilterError):
        locate_dataset(tmp_path, get_mirror_url("refused"), md5=hashlib.md5(archive).hexdigest())
    assert not (tmp_path / "outside.txt").exists()
