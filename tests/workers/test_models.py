"""The real hub client, against a hub on the loopback interface."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants, hf_api

from bisect_cli.errors import NoVerdict
from bisect_cli.workers.models import resolve, resolve_tokenizer

COMMIT = "1" * 40
SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
INDEX = "model.safetensors.index.json"
FOR_SERVERS = ["hf_quant_config.json", "params.json", "tekken.json", "additional_chat_templates/rag.jinja"]
REPOS = {
    "org/served": ["config.json", "model.safetensors", *FOR_SERVERS],
    "org/sharded": [
        "config.json",
        "tokenizer.json",
        INDEX,
        *SHARDS,
        "consolidated.safetensors",
        "onnx/config.json",
    ],
    "org/bare": ["config.json", "model.safetensors", "pytorch_model.bin"],
    "org/pickled": ["config.json", "pytorch_model.bin"],
    "org/quantised": ["small.gguf", "Q8/big-00001-of-00002.gguf", "Q8/big-00002-of-00002.gguf"],
    "org/forbidden": ["small.gguf"],
    "org/gated": ["config.json", "model.safetensors"],
}


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        parts = self.path.partition("?")[0].removeprefix("/api/models").strip("/").split("/")
        repo, (kind, revision, *file) = "/".join(parts[:2]), parts[2:] or ("revision", "main")
        if repo not in REPOS:
            return self.answer(401, error="RepoNotFound")
        if revision not in ("main", "v1", COMMIT):
            return self.answer(404, error="RevisionNotFound")
        if kind == "revision":
            siblings = [{"rfilename": name} for name in REPOS[repo]]
            return self.answer(200, {"id": repo, "sha": COMMIT, "siblings": siblings})
        if repo == "org/gated":
            return self.answer(403, error="GatedRepo")
        if repo == "org/forbidden":  # as for a token that may not read gated repositories
            return self.answer(403)
        if "/".join(file) not in REPOS[repo]:
            return self.answer(404, error="EntryNotFound")
        return self.answer(200, {"weight_map": dict(enumerate(SHARDS))} if file == [INDEX] else file)

    do_HEAD = do_GET

    def answer(self, status, value=None, error=""):
        body = json.dumps(value or {}).encode()
        self.send_response(status)
        headers = {"X-Error-Code": error, "X-Repo-Commit": COMMIT, "ETag": hashlib.sha1(body).hexdigest()}
        for name, text in {**headers, "Content-Length": str(len(body))}.items():
            self.send_header(name, text)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.asked = []
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    address = f"http://127.0.0.1:{server.server_port}"
    monkeypatch.setenv("HF_ENDPOINT", address)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    # The client read its variables when it was imported.
    monkeypatch.setattr(constants, "ENDPOINT", address)
    monkeypatch.setattr(hf_api.api, "endpoint", address)
    monkeypatch.setattr(
        constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}"
    )
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    yield server
    server.shutdown()
    server.server_close()


def names(folder):
    return {path.name for path in folder.iterdir()}


@pytest.mark.parametrize(
    "reference, files",
    [
        ("org/sharded", {"config.json", "tokenizer.json", INDEX, *SHARDS}),
        ("org/bare@v1", {"config.json", "model.safetensors"}),
    ],
)
def test_only_what_is_needed_is_fetched_and_only_once(reference, files, hub):
    folder = resolve(reference)
    assert names(folder) == files
    hub.asked.clear()
    assert resolve(reference) == folder
    assert hub.asked == []


def test_a_tokenizer_brings_no_weights_and_a_partial_copy_is_completed():
    folder = resolve_tokenizer("org/sharded")
    assert names(folder) == {"config.json", "tokenizer.json"}
    with pytest.raises(NoVerdict, match="not on this machine yet"):
        resolve("org/sharded", download=False)
    (resolve("org/sharded") / SHARDS[1]).unlink()
    assert SHARDS[1] in names(resolve("org/sharded"))


def test_the_files_that_servers_read_are_fetched_too():
    folder = resolve("org/served")
    assert [name for name in FOR_SERVERS if not (folder / name).is_file()] == []
    assert resolve_tokenizer("org/served", download=False) == folder


def test_one_file_of_a_repository_keeps_its_suffix():
    assert resolve("org/quantised/small.gguf").name == "small.gguf"


def test_one_part_of_a_split_gguf_brings_the_others():
    first = resolve("org/quantised/Q8/big-00001-of-00002.gguf")
    first.with_name("big-00002-of-00002.gguf").unlink()
    assert resolve("org/quantised/Q8/big-00001-of-00002.gguf") == first
    assert names(first.parent) == {"big-00001-of-00002.gguf", "big-00002-of-00002.gguf"}


@pytest.mark.parametrize(
    "reference, expected",
    [
        ("org/gated", "is gated.*hf auth login"),
        ("org/forbidden/small.gguf", "denies access"),
        ("org/misspelt", "Check its spelling"),
        ("org/bare@v9", "no such revision"),
        ("org/pickled", "no safetensors.*save_pretrained"),
        ("org/quantised", "such as org/quantised/small.gguf"),
        ("org/quantised/large.gguf", "Check its spelling"),
        ("./my models/none", "no file or folder"),
    ],
)
def test_what_cannot_be_had_is_refused_in_one_line(reference, expected):
    with pytest.raises(NoVerdict, match=expected) as caught:
        resolve(reference)
    assert caught.value.refused and "\n" not in str(caught.value)


def test_a_hub_that_drops_the_connection_is_named(monkeypatch):
    monkeypatch.setattr(Hub, "do_GET", lambda self: None)
    with pytest.raises(NoVerdict, match="the hub cannot be reached"):
        resolve("org/bare")
