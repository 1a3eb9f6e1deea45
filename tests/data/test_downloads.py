import gc
import hashlib
import http.server
import importlib.util
import shutil
import socket
import threading
from pathlib import Path

import pooch
import pytest

from jaxcl._data.published import downloads
from jaxcl._data.published.loading import load_dataset
from tests.data.test_published import assert_holds, write

PUBLISHED = downloads.REMOTES


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        name = self.path.lstrip("/")
        self.server.requested.append(name)
        if name not in self.server.files:
            return self.send_error(404)
        content = self.server.files[name]
        self.send_response(200)
        self.send_header("Content-Length", str(len(content) + self.server.withheld))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *args):
        pass


@pytest.fixture(autouse=True, scope="module")
def _close_sockets():
    """A failed download leaves its socket to the collector, which would warn in a later test."""
    yield
    gc.collect()


@pytest.fixture(autouse=True)
def server(monkeypatch):
    """A server on loopback. While it runs, jaxcl knows of no other."""
    monkeypatch.setattr(downloads, "REMOTES", {})
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(pooch.get_logger(), "disabled", True)  # It holds on to an old stderr.
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.requested, server.withheld = {}, [], 0
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def publish(server, tmp_path_factory):
    """Serves a made-up data set under the names of the published files."""

    def publish(name, port=server.server_port):
        root = tmp_path_factory.mktemp("published")
        parts, folder = write(name, root), root / name
        files = [remote.name for remote in PUBLISHED[name]]
        if name.startswith("cifar"):
            (unpacked,) = folder.iterdir()
            stem = folder / files[0].removesuffix(".tar.gz")
            shutil.make_archive(stem, "gztar", folder, unpacked.name)
        server.files = {file: (folder / file).read_bytes() for file in files}
        downloads.REMOTES[name] = [
            downloads.Remote(
                f"http://127.0.0.1:{port}/{file}", len(content), hashlib.sha256(content).hexdigest()
            )
            for file, content in server.files.items()
        ]
        return parts

    return publish


def files_in(folder):
    return sorted(path.name for path in folder.rglob("*") if path.is_file())


@pytest.mark.parametrize("name", PUBLISHED)
def test_files_are_downloaded_once_and_only_on_request(tmp_path, server, publish, capsys, name):
    parts = publish(name)
    with pytest.raises(FileNotFoundError, match="--download"):
        load_dataset(name, tmp_path / "new")
    assert not server.requested

    for _ in range(2):
        assert_holds(load_dataset(name, tmp_path / "new", download=True), parts)
        assert sorted(server.requested) == files_in(tmp_path / "new" / name) == sorted(server.files)
    out, err = capsys.readouterr()
    assert not out
    assert all(f"{file}: 100%" in err for file in server.files)


def test_only_missing_files_are_downloaded(tmp_path, server, publish):
    parts = publish("mnist")
    write("mnist", tmp_path)
    (tmp_path / "mnist" / "t10k-images-idx3-ubyte.gz").unlink()
    assert_holds(load_dataset("mnist", tmp_path, download=True), parts)
    assert server.requested == ["t10k-images-idx3-ubyte.gz"]


def test_a_damaged_file_is_not_overwritten(tmp_path, server, publish):
    publish("svhn")
    write("svhn", tmp_path)
    (tmp_path / "svhn" / "test_32x32.mat").write_bytes(b"mine")
    with pytest.raises(ValueError, match=r"test_32x32\.mat"):
        load_dataset("svhn", tmp_path, download=True)
    assert not server.requested


@pytest.mark.parametrize(
    ("fault", "kind", "reason"),
    [
        ({"files": {}}, FileNotFoundError, "404"),
        ({"withheld": 100}, FileNotFoundError, "Cannot download"),
        ({"files": {"cifar-10-binary.tar.gz": b"<html>"}}, ValueError, "wrong checksum"),
    ],
    ids=["not found", "cut off", "other content"],
)
def test_a_failed_download_leaves_nothing(tmp_path, server, publish, fault, kind, reason):
    publish("cifar10")
    vars(server).update(fault)
    with pytest.raises(kind, match=reason) as caught:
        load_dataset("cifar10", tmp_path, download=True)
    assert f"put cifar-10-binary.tar.gz in {tmp_path / 'cifar10'}" in str(caught.value)
    assert "\n" not in str(caught.value)
    assert not files_in(tmp_path)


def test_a_refused_connection_leaves_nothing(tmp_path, publish):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        publish("svhn", deaf.getsockname()[1])
        with pytest.raises(FileNotFoundError, match=r"Cannot download .*_32x32\.mat"):
            load_dataset("svhn", tmp_path, download=True)
    assert not files_in(tmp_path)


def test_other_data_sets_are_left_to_the_user(tmp_path):
    with pytest.raises(FileNotFoundError, match="Put train/, val/"):
        load_dataset("tiny_imagenet", tmp_path, download=True)


def test_the_urls_and_checksums_are_those_that_tfds_lists():
    root = Path(importlib.util.find_spec("tensorflow_datasets").origin).parent
    for name, remotes in PUBLISHED.items():
        file = (
            "datasets/svhn_cropped/checksums.tsv" if name == "svhn" else f"url_checksums/{name}.txt"
        )
        rows = [line.split() for line in (root / file).read_text().splitlines()]
        listed = {(url, int(size), sha256) for url, size, sha256, _ in rows if "extra" not in url}
        assert set(remotes) == listed
