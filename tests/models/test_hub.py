"""Downloads, and the hub's bad days, with a hub of our own on the loopback interface."""

import hashlib
import shutil
import socket
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import pytest
from huggingface_hub import constants

import popxl
from popxl_models import Decoder, InputError, ModelFiles, Tokenizer, _hub

NAME = "someone/tiny"


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        hub, (*_, revision, name) = self.server, self.path.split("/")
        hub.requests.append((revision, name))
        path, headers = hub.folder / name, {"X-Repo-Commit": hub.commit}
        content = path.read_bytes() if path.is_file() else b""
        status, headers = 200, headers | {"ETag": hashlib.sha1(content).hexdigest()}
        if not path.is_file():
            status, headers = (
                404,
                {} if hub.is_a_mirror else headers | {"X-Error-Code": "EntryNotFound"},
            )
        status, headers = hub.failure(self.command, name) or (status, headers)
        content = content if status == 200 else b""
        self.send_response(status)
        for header in (headers | {"Content-Length": len(content)}).items():
            self.send_header(*header)
        self.end_headers()
        return content

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def point_at(monkeypatch, tmp_path):
    def point_at(own_socket):
        address = f"http://127.0.0.1:{own_socket.getsockname()[1]}"
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        assert huggingface_hub.hf_hub_url(NAME, "a").startswith(address)

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    return point_at


@pytest.fixture
def hub(plain, point_at):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.folder, server.commit, server.requests = plain, "a" * 40, []
        server.is_a_mirror, server.failure = False, lambda method, name: None
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        point_at(server.socket)
        yield server
        server.shutdown()


@pytest.fixture
def dead_socket():
    with socket.socket() as dead:
        dead.bind(("127.0.0.1", 0))
        yield dead


def read_all(name=NAME):
    """Read every file that a start needs."""
    files = ModelFiles(name)
    with popxl.Ir().main_graph:
        Decoder(files)
    return Tokenizer(files).chat_template, files.companions()


@pytest.mark.parametrize("is_a_mirror", [False, True])
def test_a_model_is_downloaded_once_and_then_needs_no_hub(hub, plain, is_a_mirror):
    hub.is_a_mirror = is_a_mirror
    assert read_all() == read_all(plain)
    hub.requests.clear()
    assert read_all() == read_all(plain)
    assert hub.requests == []


def test_later_files_come_from_the_commit_of_the_first(hub):
    ModelFiles(NAME).read("config.json")
    hub.requests.clear()
    read_all()
    assert {revision for revision, name in hub.requests if name != "config.json"} == {hub.commit}


def test_a_model_that_another_program_cached_starts_offline(hub, plain, point_at, dead_socket):
    for path in plain.iterdir():
        huggingface_hub.hf_hub_download(NAME, path.name)
    point_at(dead_socket)
    assert read_all() == read_all(plain)


def test_half_a_model_does_not_start_offline(hub, point_at, dead_socket):
    huggingface_hub.hf_hub_download(NAME, "config.json")
    point_at(dead_socket)
    with pytest.raises(ConnectionError, match="Cannot reach the hub"):
        ModelFiles(NAME).read("generation_config.json", required=False)


@pytest.mark.parametrize("outage", ["refused", "silent", "503", "portal", "offline"])
def test_a_hub_that_cannot_be_reached_is_reported_without_retries(
    hub, point_at, dead_socket, monkeypatch, outage
):
    hub.failure = lambda method, name: (503 if outage == "503" else 200, {})
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", outage == "offline")
    if outage in ("refused", "silent"):
        point_at(dead_socket)
    if outage == "silent":
        monkeypatch.setattr(_hub, "PATIENCE_SECONDS", 0.05)
        dead_socket.listen()
    monkeypatch.setattr(time, "sleep", pytest.fail)
    with pytest.raises(ConnectionError, match=f"Cannot reach the hub at http://127.*'{NAME}'"):
        read_all()
    assert len(hub.requests) <= 1


@pytest.mark.parametrize(
    ("status", "code", "message"),
    [
        (401, "RepoNotFound", "neither a folder nor a model"),
        (404, "", "neither a folder nor a model"),
        (401, "GatedRepo", "is a gated model"),
    ],
)
def test_a_model_that_cannot_be_had_is_not_taken_for_an_outage(hub, status, code, message):
    hub.failure = lambda method, name: (status, {"X-Error-Code": code})
    with pytest.raises(InputError, match=message):
        read_all()


@pytest.mark.parametrize(
    ("name", "method"), [("generation_config.json", "HEAD"), ("model-", "GET")]
)
def test_a_download_that_fails_is_reported_and_can_be_repeated(hub, plain, name, method):
    hub.failure = lambda *request: request[0] == method and name in request[1] and (400, {})
    with pytest.raises(OSError, match=f"The download of {name}.* status 400. Try again"):
        read_all()
    hub.failure = lambda method, name: None
    assert read_all() == read_all(plain)


def test_a_path_that_is_no_folder_is_not_sent_to_the_hub(hub, plain, tmp_path):
    with pytest.raises(InputError, match="neither a folder nor a model"):
        read_all(tmp_path / "absent")
    with pytest.raises(InputError, match="is a file. Give the folder"):
        read_all(shutil.copy(plain / "config.json", tmp_path))
    assert hub.requests == []
