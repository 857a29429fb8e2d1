"""The tests that need Ollama itself wait for BISECT_TEST_OLLAMA=1. They hold the expected texts to its own."""

import hashlib
import json
import os
import socket
import subprocess
import time
import urllib.request

import pytest

from bisect_cli.case.types import Case, Options, Prompt, Side
from bisect_cli.compare import compare_in
from bisect_cli.errors import NoVerdict
from bisect_cli.workers.models import resolve
from bisect_hooks.core.errors import Refusal
from bisect_hooks.engines.llamacpp.ollama import read_manifest
from tests import ggufs
from tests.environments import environment

TURNS = [("user", "a"), ("user", "b"), ("assistant", "c"), ("user", "d")]
CHAT = [{"role": role, "content": content} for role, content in TURNS]
# A template, and what it makes of CHAT with the system prompt "S".
TEMPLATES = {
    "turn by turn": (
        "{{ if .System }}[{{ .System }}]{{ end }}<u>{{ .Prompt }}<a>{{ .Response }}<end>",
        "[S]<u>a\n\nb<a>c<end><u>d<a>",
    ),
    "no response": ("Q: {{ .Prompt }} A: ", "Q: a\n\nb A: cQ: d A: "),
    "messages": (
        """{{- if or .System .Tools }}<s>{{ .System }}{{ end }}
        {{- range $i, $_ := .Messages }}
        {{- $last := eq (len (slice $.Messages $i)) 1 -}}
        {{- if eq .Role "user" }}<u>{{ .Content }}
        {{- else if eq .Role "assistant" }}<a>{{ if .ToolCalls }}{{ json .ToolCalls }}{{ end }}{{ .Content }}
        {{- end }}
        {{- if and (ne .Role "assistant") $last }}<a>{{ end }}
        {{- end }}""",
        "<s>S<u>a\n\nb<a>c<u>d<a>",
    ),
    "variables and jumps": (
        """{{- /* the last "user */ -}} {{ $n := -1 }}
        {{- range $i, $m := .Messages }}{{ if ne $m.Role "user" }}{{ continue }}{{ end }}{{ $n = $i }}{{ end }}
        {{- $n }} {{ (index .Messages $n).Content }} {{ with .System }}{{ . }}{{ else }}none{{ end }} {{ "}}" }}
        {{- range .Messages }}{{ .Role | len }}{{ break }}{{ end }}""",
        "3 d S }}6",
    ),
}


@pytest.fixture
def store(tmp_path, monkeypatch):
    """Adds a model to a store, as `ollama create` lays it out."""
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path))
    (tmp_path / "blobs").mkdir()

    def blob(kind, data):
        data = data if isinstance(data, bytes) else data.encode()
        digest = hashlib.sha256(data).hexdigest()
        (tmp_path / "blobs" / f"sha256-{digest}").write_bytes(data)
        return {"mediaType": f"application/vnd.ollama.image.{kind}", "digest": f"sha256:{digest}"}

    def add(name="library/tiny/latest", config="{}", **layers):
        path = tmp_path / "manifests/example.org" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        layers = [blob(kind, data) for kind, data in ({"model": b"GGUF"} | layers).items()]
        path.write_text(json.dumps({"config": blob("config", config), "layers": layers}))
        return path

    return add


def test_a_name_finds_its_manifest_with_or_without_tag_and_namespace(store):
    latest, small, other = store(), store("library/tiny/Q4_0"), store("someone/tiny/latest")
    names = ("ollama:tiny", "ollama:Tiny:q4_0", "ollama:someone/tiny", "ollama:example.org/library/tiny")
    assert [resolve(name) for name in names] == [latest, small, other, latest]


@pytest.mark.parametrize(("name", "words"), [("large", "which has tiny:latest"), ("../tiny", "is no name")])
def test_a_name_that_the_store_lacks_is_refused(store, name, words):
    store()
    with pytest.raises(NoVerdict, match=words):
        resolve(f"ollama:{name}")


@pytest.mark.parametrize(
    ("layers", "words"),
    [
        ({"adapter": b"GGUF"}, "with an adapter"),
        ({"params": "{"}, "cannot be followed"),
        ({"config": '{"renderer": "built-in"}'}, "with its own code"),
        ({"template": '{{ printf "%s" .Prompt }}'}, "it calls printf"),
        ({"template": "{{ if .Prompt }}"}, "has no end"),
    ],
)
def test_what_cannot_be_done_as_ollama_does_it_is_refused(store, layers, words):
    with pytest.raises(Refusal, match=words):
        read_manifest(store(**layers)).render(CHAT)


@pytest.mark.parametrize(("template", "text"), TEMPLATES.values(), ids=TEMPLATES)
def test_a_template_is_rendered(store, template, text):
    assert read_manifest(store(template=template, system="S")).render(CHAT) == text


@pytest.fixture(scope="module")
def reader(tmp_path_factory):
    folder = ggufs.with_tokenizer(tmp_path_factory.mktemp("reader"))
    return ggufs.make_gguf(folder, folder / "model.gguf")


@pytest.mark.environment
def test_ollamas_template_and_parameters_take_the_place_of_the_files(store, pool, reader):
    same = "<s>{{ range .Messages }}{{ .Role }}: {{ .Content }}\n{{ end }}assistant:"
    store("library/same/latest", model=reader.read_bytes(), template=same, params='{"mirostat": 1}')
    store("library/system/latest", model=reader.read_bytes(), template=same, system="S")
    store(
        "library/penalty/latest", model=reader.read_bytes(), template=same, params='{"repeat_penalty": 0.01}'
    )

    def against_file(name):
        sides = Side("a", ggufs.side(reader)), Side("b", ggufs.side(f"ollama:{name}"))
        return compare_in(pool, Case(*sides, (Prompt(messages=(CHAT[0],)),), Options(steps=3)))

    report = against_file("same")
    assert report.verdict == "agree", report.summary
    assert any("mirostat=1" in note.message for note in report.not_checked)
    assert against_file("system").first.stage == "tokens"
    assert "repetition_penalty" in against_file("penalty").causes[0].evidence


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    if os.environ.get("BISECT_TEST_OLLAMA") != "1":
        pytest.skip("set BISECT_TEST_OLLAMA=1")
    home, program = tmp_path_factory.mktemp("ollama"), environment("ollama") / "prefix/bin/ollama"
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = probe.getsockname()
    variables = {
        "HOME": str(home),
        "OLLAMA_MODELS": str(home / "models"),
        "OLLAMA_HOST": f"127.0.0.1:{address[1]}",
        "OLLAMA_NO_CLOUD": "1",
    }
    with subprocess.Popen([program, "serve"], env=variables, stderr=subprocess.DEVNULL) as server:
        try:
            for _ in range(300):
                with socket.socket() as client:
                    if client.connect_ex(address) == 0:
                        break
                time.sleep(0.1)
            yield program, variables
        finally:
            server.terminate()


@pytest.mark.environment
@pytest.mark.parametrize(("template", "text"), TEMPLATES.values(), ids=TEMPLATES)
def test_a_model_that_ollama_made_is_rendered_as_ollama_does(
    ollama, reader, tmp_path, monkeypatch, template, text
):
    program, variables = ollama
    recipe = tmp_path / "Modelfile"
    recipe.write_text(f'FROM {reader}\nSYSTEM S\nPARAMETER temperature 0.5\nTEMPLATE """{template}"""\n')
    subprocess.run([program, "create", "tiny", "-f", recipe], env=variables, check=True, capture_output=True)
    body = {"model": "tiny", "messages": CHAT, "stream": False, "_debug_render_only": True}
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"http://{variables['OLLAMA_HOST']}/api/chat", json.dumps(body).encode(), 60) as reply:
        assert json.load(reply)["_debug_info"]["rendered_template"] == text

    monkeypatch.setenv("OLLAMA_MODELS", variables["OLLAMA_MODELS"])
    model = read_manifest(resolve("ollama:tiny"))
    assert (model.render(CHAT), model.generation()) == (text, {"temperature": 0.5})
    assert model.gguf.read_bytes()[:4] == b"GGUF"
