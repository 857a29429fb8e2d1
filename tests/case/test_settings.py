import os
import sys

import pytest

from bisect_cli.case.build import Arguments, build_case
from bisect_cli.case.recording import build_recording
from bisect_cli.errors import CaseError


def side_b(*words, source="org/model"):
    return build_case(Arguments(source, only_b=words)).b.settings


def test_later_wins_from_the_file_to_its_table_to_shared_words_to_a_sides_own(write):
    keys = ("cache_length", "prefill_length", "prefill_chunk", "tensor_parallel")
    lines = ["model='m'", *(f"{key}=1" for key in keys), "[b]", *(f"{key}=2" for key in keys[1:])]
    path = write("case.toml", "\n".join(lines))
    case = build_case(
        Arguments(path, shared=["prefill_chunk=3", "tensor_parallel=3"], only_b=["tensor_parallel=4"])
    )
    assert [case.a.settings[key] for key in keys] == [1, 1, 3, 3]
    assert [case.b.settings[key] for key in keys] == [1, 2, 3, 4]


@pytest.mark.parametrize(
    ("word", "key", "value"),
    [
        ("dtype=bf16", "dtype", "bfloat16"),
        ("DTYPE=FLOAT16", "dtype", "float16"),
        ("norm-dtype = half", "norm_dtype", "float16"),
        ("dtype=torch.float32", "dtype", "float32"),
        ("cache_length=1e3", "cache_length", 1000),
        ("engine=Torch", "engine", "torch"),
        ("env.Mixed_Case=1", "env.Mixed_Case", "1"),
        ("env.XLA_FLAGS=--a=1 --b=2", "env.XLA_FLAGS", "--a=1 --b=2"),
        ("config.eps=1e-5", "config.eps", 1e-5),
        ("config.tied=Yes", "config.tied", True),
        ("config.window=null", "config.window", None),
        ("config.policy=none", "config.policy", "none"),
        ('config.name="12"', "config.name", "12"),
        ("config.rope={type: 'yarn', factor: 4}", "config.rope", {"type": "yarn", "factor": 4}),
        ("names.Block.{layer}.ln=ATTN_NORM", "names", {"Block.{layer}.ln": "attn_norm"}),
    ],
)
def test_a_value_takes_its_keys_type(word, key, value):
    found = side_b(word)[key]
    assert (found, type(found)) == (value, type(value))


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("norm_dtpe=half", "Did you mean norm_dtype"),
        ("confg.eps=1", "Did you mean config.eps"),
        ("device=cpu", "a setting of torch"),
        ("dtype=float17", "Choose from float32"),
        ("engine=jaxx", "Did you mean jax"),
        ("cache_length=0", "at least 1"),
        ("cache_length=1.5", "whole number"),
        ("cache_length=1,024", "whole number"),
        ("dtype", "KEY=VALUE"),
        ("env=1", "env.NAME=VALUE"),
        ("patch=change.py", "a file and a function"),
        ("patch=missing.py:f", "does not exist"),
        ("model=./missing", "does not exist"),
        ("model=missing.gguf", "does not exist"),
        ("model=", "names no model"),
        ("python=no-such-python", "does not exist"),
    ],
)
def test_a_wrong_setting_names_the_way_out(word, message):
    with pytest.raises(CaseError, match=message):
        side_b(word)


def test_an_empty_value_brings_back_the_default():
    assert "dtype" not in side_b("dtype=half", "dtype=")


def test_a_shared_key_need_be_known_to_only_one_side():
    case = build_case(Arguments("m", shared=["device=cpu", "cache_length=9"], only_b=["engine=torch"]))
    assert case.a.settings == {"engine": "jax", "model": "m", "cache_length": 9}
    assert case.b.settings == {"engine": "torch", "model": "m", "device": "cpu"}
    with pytest.raises(CaseError, match="Did you mean device"):
        build_case(Arguments("m", shared=["devise=cpu"], only_b=["engine=torch"]))


def test_an_engine_with_keys_of_its_own_gets_the_shared_ones_that_the_other_cannot_use():
    shared = ["scan_layers=false", "attention=dot_product", "norm_dtype=fp32"]
    case = build_case(Arguments("m", shared=shared, only_b=["engine=open"]))
    assert case.a.settings == {"engine": "jax", "model": "m", "norm_dtype": "float32"}
    assert case.b.settings == {
        "engine": "open",
        "model": "m",
        "scan_layers": False,
        "attention": "dot_product",
    }


def test_two_files_each_describe_one_side_so_a_slip_is_not_blamed_on_the_other(write):
    with pytest.raises(CaseError, match="a.toml.*no setting 'device'"):
        build_case(
            Arguments(
                write("a.toml", "model='m'\ndevice='cpu'"), write("b.toml", "model='m'\nengine='torch'")
            )
        )


@pytest.mark.parametrize("words", [["engine=open"], []])
def test_an_engines_own_file_is_handed_over_as_the_model(write, words):
    path = write("base.yml", "model_name: default\ndtype: whatever")
    assert side_b(*words, source={"model": "base.yml"}) == {"engine": "open", "model": str(path)}
    assert build_case(Arguments("base.yml", shared=words)).b.settings == {
        "engine": "open",
        "model": str(path),
    }


def test_a_case_file_with_the_same_suffix_is_still_ours(write):
    assert side_b("engine=open", source=write("case.yml", "model: m"))["model"] == "m"


def test_paths_are_relative_to_their_file_and_links_stay(write, folder):
    write("my cases/the model/config.json")
    write("my cases/c:d.py")
    write("my cases/names.yaml", "head: logits")
    (folder / "my cases/env/bin").mkdir(parents=True)
    os.symlink(sys.executable, folder / "my cases/env/bin/python")
    text = "model: the model\npatch: c:d.py:f\npython: .\\env\nnames: names.yaml\ntokenizer: org/name"
    settings = build_case(Arguments(write("my cases/case.yaml", text), trust=True)).a.settings
    base = folder / "my cases"
    assert settings == {
        **{"engine": "jax", "model": str(base / "the model"), "patch": f"{base / 'c:d.py'}:f"},
        **{"python": str(base / "env/bin/python"), "names": {"head": "logits"}, "tokenizer": "org/name"},
    }


@pytest.mark.parametrize(
    "lines",
    [
        "patch: c.py:f",
        "requires: transformers==4.44.2",
        "env: {LD_PRELOAD: x}",
        "B: {Env.X: 1}",
        "engine_args: {trust_remote_code: true}",
        "config: {_attn_implementation: org/kernel}",
        "engine: torch\nattention: org/kernel",
        "engine: open\ntrust-remote-code: yes",
        "engine: open\nworker_cls: a.B",
    ],
)
def test_code_named_in_a_file_needs_trust(write, lines):
    write("c.py")
    path, questions = write("case.yaml", f"model: m\n{lines}"), []
    with pytest.raises(CaseError, match="--trust"):
        build_case(Arguments(path, trust=questions.append))
    assert "run code" in questions[0]
    assert build_case(Arguments(path, trust=lambda _: True)) == build_case(Arguments(path, trust=True))


def test_code_named_on_the_command_line_needs_no_trust_even_over_a_files(write):
    assert (
        build_case(Arguments(write("c.yaml", "model: m\nenv.X: 1"), shared=["env.X=2"])).a.settings["env.X"]
        == "2"
    )


CASE = "model='m'\nrequests=['Hi']\ndevice='cpu'\n[a]\nengine='torch'\n[b]\ndtype='half'\n[run]\nsteps=3"


def test_beside_a_trace_a_case_file_gives_side_b_its_options_and_requests(write):
    trace = write("good.trace/manifest.json").parent
    case = build_case(Arguments("good.trace", write("case.toml", CASE), shared=["cache_length=9"]))
    assert (case.a.trace, case.a.settings) == (trace, {})
    assert case.b.settings == {"engine": "jax", "model": "m", "dtype": "float16", "cache_length": 9}
    assert (case.options.steps, case.prompts[0].text) == (3, "Hi")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (Arguments("t"), "cannot be run again"),
        (Arguments("t", only_b=["dtype=half"]), "cannot be run again"),
        (Arguments("t", "m", only_a=["dtype=half"]), "Side A is a trace"),
        (Arguments("t", "t", shared=["dtype=half"]), "Both sides are traces"),
    ],
)
def test_a_trace_takes_no_settings(write, arguments, message):
    write("t/manifest.json")
    with pytest.raises(CaseError, match=message):
        build_case(arguments)


def test_record_takes_table_a_or_b_when_it_follows(write):
    arguments, trace = Arguments(write("case.toml", CASE)), write("t/manifest.json").parent
    assert build_recording(arguments, "out", None, None).side.settings["engine"] == "torch"
    assert build_recording(arguments, "out", trace, None).side.settings["dtype"] == "float16"
    assert build_recording(arguments, "out", None, "b").side.settings["dtype"] == "float16"


@pytest.mark.parametrize(
    ("out", "follow", "message"),
    [("notes", None, "left alone"), ("t", "t", "would replace"), ("no/t", None, "cannot be written")],
)
def test_record_replaces_nothing_but_another_trace(write, out, follow, message):
    write("t/manifest.json")
    write("notes/todo.txt")
    with pytest.raises(CaseError, match=message):
        build_recording(Arguments("m"), out, follow, None)
