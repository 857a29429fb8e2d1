import ctypes
import shutil

import pytest

from bisect_hooks.core.errors import Refusal
from bisect_hooks.engines.llamacpp import layouts
from bisect_hooks.engines.llamacpp.header import find_header, read_struct
from bisect_hooks.engines.llamacpp.library import Library
from bisect_hooks.engines.llamacpp.locate import locate
from tests import ggufs


def test_a_struct_is_read_up_to_the_first_field_of_unknown_size(tmp_path):
    (tmp_path / "llama.h").write_text(
        """struct params {
            uint32_t n;  // a comment; with { marks }
            enum llama_kind   kind; /* another */
            const float * split;
            ggml_abort_callback abort;
            bool flag;
            struct other nested;
            bool later;
        };"""
    )
    fields = read_struct(tmp_path / "llama.h", "params")
    assert [(name, ctypes.sizeof(type)) for name, type in fields] == [
        ("n", 4),
        ("kind", 4),
        ("split", 8),
        ("abort", 8),
        ("flag", 1),
    ]


@pytest.mark.parametrize("library", ["lib/libllama.so", "build/bin/libllama.so", "llama_cpp/lib/libllama.so"])
def test_the_header_is_found_from_an_installation_a_source_tree_and_a_wheel(tmp_path, library):
    (tmp_path / "include").mkdir()
    (tmp_path / "include/llama.h").touch()
    assert find_header(tmp_path / library) == (tmp_path / "include/llama.h").resolve()


@pytest.fixture
def library():
    return Library(locate(str(ggufs.prefix() / "lib")))


@pytest.fixture
def unlisted(monkeypatch):
    """As if this build were newer than every layout that is listed."""
    monkeypatch.setattr(layouts, "CONTEXT_LAYOUTS", layouts.CONTEXT_LAYOUTS[:2])


@pytest.mark.environment
def test_a_build_that_fits_no_listed_layout_is_read_by_its_header(library, unlisted):
    _, fields = library.context_params()
    assert (fields.n_rs_seq, fields.n_threads, fields.type_k) == (0, 4, 1)


@pytest.mark.environment
def test_the_header_of_another_build_is_never_trusted(library, tmp_path, request):
    header = shutil.copy(ggufs.prefix() / "include/llama.h", tmp_path / "llama.h")
    header.write_text(header.read_text().replace("uint32_t n_ubatch;", "uint32_t n_ubatch; int32_t n_new;"))
    library._header = header
    assert not hasattr(library.context_params()[1], "n_new")
    request.getfixturevalue("unlisted")
    with pytest.raises(Refusal, match=r"llama\.h does not fit"):
        library.context_params()
