import hashlib
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pytest
from data.builders import HTML, IDX_NAMES, read, refusal, write, write_idx

from replaybench.data.named import download

NAMES = [f"{name}.gz" for name in IDX_NAMES]


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Serves tmp_path/served on this machine, in place of every real mirror. Only the second mirror has the files."""

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *_):
            server.requests.append(self.path)

        def log_error(self, *_):
            pass

    server = HTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path / "served"))
    server.requests, server.url = [], f"http://127.0.0.1:{server.server_port}"
    server.x, _ = write_idx(tmp_path / "served/second", names=NAMES, packed=True)
    sums = {name: hashlib.sha256((tmp_path / "served/second" / name).read_bytes()).hexdigest() for name in NAMES}
    mirrors = (f"{server.url}/first/", f"{server.url}/second/")
    monkeypatch.setattr(download, "DOWNLOADS", {"mnist": download.Download(mirrors, sums)})
    monkeypatch.delenv("REPLAYBENCH_OFFLINE")
    monkeypatch.delenv("REPLAYBENCH_MIRROR", raising=False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def test_mirrors_that_fail_or_lie_are_skipped_and_nothing_is_fetched_twice(server, tmp_path):
    write(tmp_path / "served/first" / NAMES[0], HTML)
    assert np.array_equal(read("mnist", tmp_path / "root").x, server.x)
    assert len(server.requests) == 8
    read("mnist", tmp_path / "root")
    assert len(server.requests) == 8


def test_a_failure_says_what_to_put_where_and_a_retry_fetches_only_the_rest(server, tmp_path, capfd):
    last = tmp_path / "served/second" / NAMES[3]
    content = last.read_bytes()
    last.write_bytes(HTML)
    message = refusal("mnist", tmp_path / "root")
    assert "HTTP 404, wrong checksum" in message and capfd.readouterr() == ("", "")
    assert f"put {NAMES[3]} from {server.url}/first/ into {tmp_path / 'root/mnist'}" in message
    assert sorted(path.name for path in (tmp_path / "root/mnist").iterdir()) == sorted(NAMES[:3])

    last.write_bytes(content)
    server.requests.clear()
    assert np.array_equal(read("mnist", tmp_path / "root").x, server.x)
    assert server.requests == [f"/first/{NAMES[3]}", f"/second/{NAMES[3]}"]


def test_an_own_mirror_replaces_the_others(server, tmp_path, monkeypatch):
    (tmp_path / "served/second").rename(tmp_path / "served/mnist")
    monkeypatch.setenv("REPLAYBENCH_MIRROR", server.url)
    assert np.array_equal(read("mnist", tmp_path / "root").x, server.x)
    assert server.requests == [f"/mnist/{name}" for name in NAMES]


def test_offline_nothing_is_requested(server, tmp_path, monkeypatch):
    monkeypatch.setenv("REPLAYBENCH_OFFLINE", "1")
    assert ", ".join(NAMES) in refusal("mnist", tmp_path / "root")
    assert not server.requests


def test_banking77_is_downloaded_and_checked(server, tmp_path):
    content = "text,category\n" + "".join(f"question {n},intent {n}\n" for n in range(77))
    sums = dict.fromkeys(("train.csv", "test.csv"), hashlib.sha256(content.encode()).hexdigest())
    download.DOWNLOADS["banking77"] = download.Download((f"{server.url}/",), sums)
    write(tmp_path / "served/train.csv", content)
    write(tmp_path / "served/test.csv", content + "one more,intent 0\n")
    assert "test.csv: wrong checksum" in refusal("banking77", tmp_path / "root")
    write(tmp_path / "served/test.csv", content)
    assert read("banking77", tmp_path / "root").x[76] == b"question 76"
