import os

import pytest

from bisect_cli.case.types import Side
from bisect_cli.errors import NoVerdict
from bisect_hooks.core.errors import Refusal
from bisect_hooks.engines.llamacpp import layouts
from bisect_hooks.engines.llamacpp.locate import locate
from tests import ggufs

pytestmark = pytest.mark.environment


@pytest.fixture
def refusal(pool):
    def load(model, **settings):
        with pytest.raises(NoVerdict) as caught:
            pool.runner(Side("b", ggufs.side(model, **settings))).encode(["text"])
        assert caught.value.refused
        return str(caught.value)

    return load


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda data: data[:-100], "cut short: it ends at byte"),
        (lambda data: data[:300], "cut short or damaged"),
        (lambda data: b"<!DOCTYPE html>", "not a GGUF file"),
        (lambda data: b"", "is empty"),
    ],
)
def test_a_truncated_or_foreign_file_gets_one_sentence(refusal, healthy, tmp_path, spoil, words):
    (tmp_path / "bad.gguf").write_bytes(spoil(healthy.read_bytes()))
    assert words in refusal(tmp_path / "bad.gguf")


def test_a_missing_or_misshapen_tensor_is_named(refusal, llama, tmp_path):
    name = "blk.1.ffn_up.weight"
    missing = ggufs.make_gguf(llama, tmp_path / "a.gguf", change=lambda c: c.tensors.pop(name))
    assert f"missing tensor '{name}'" in refusal(missing)
    turned = ggufs.make_gguf(
        llama, tmp_path / "b.gguf", change=lambda c: c.tensors.update({name: c.tensors[name].T})
    )
    message = refusal(turned)
    assert name in message and "It is transposed" in message


def test_a_library_that_is_no_libllama_is_refused(refusal, healthy):
    other = next(ggufs.prefix().glob("lib/libggml-base.*"))
    assert "it is no libllama" in refusal(healthy, library=str(other))
    assert "cannot be loaded" in refusal(healthy, library=str(healthy))


def test_an_unknown_key_of_the_metadata_gets_the_nearest(refusal, healthy):
    assert "config.rope.freq_base?" in refusal(healthy, **{"config.rope.freq_bass": 5.0})


def test_a_struct_with_a_new_field_anywhere_is_refused():
    from bisect_hooks.engines.llamacpp.engine import _library

    library = _library(locate(str(ggufs.prefix())))
    params, fields = library.context_params()
    data = bytes(params)
    for offset in range(0, type(fields).offload_kqv.offset, 4):
        grown = layouts.Params.from_buffer_copy(data[:offset] + bytes(8) + data[offset:])
        with pytest.raises(Refusal, match="layout of llama_context_params that is not known"):
            library._viewed(grown, layouts.CONTEXT_LAYOUTS, "llama_context_params")


def test_the_library_is_found_beside_llama_cli(monkeypatch):
    monkeypatch.setenv("PATH", str(ggufs.prefix() / "bin"), prepend=os.pathsep)
    assert os.path.samefile(os.path.dirname(locate(None)), ggufs.prefix() / "lib")
