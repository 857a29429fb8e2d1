"""Models and paths, as people paste them."""

import json

import pytest

from bisect_cli.case.build import Arguments, build_case
from bisect_cli.case.pasted import hub_reference
from bisect_cli.errors import CaseError
from bisect_cli.progress import silent
from bisect_cli.workers.launch import prepare


@pytest.mark.parametrize(
    "pasted",
    [
        "https://huggingface.co/org/m",
        "huggingface.co/org/m/",
        "https://hf.co/org/m/tree/main",
        "https://huggingface.co/org/m?library=transformers#usage",
        "https://huggingface.co/org/m/blob/main/config.json",
        "https://huggingface.co/org/m/resolve/main/model-00001-of-00002.safetensors?download=true",
        "org/m/model.safetensors",
    ],
)
def test_a_hub_page_names_its_model(pasted):
    case = build_case(Arguments(pasted, only_b={"model": pasted}, options={"referee": pasted}))
    assert case.a.settings == case.b.settings == {"engine": "jax", "model": "org/m"}
    assert case.options.referee == "org/m"


def test_a_hub_page_keeps_its_revision_and_its_model_file():
    assert hub_reference("https://huggingface.co/org/m/tree/refs%2Fpr%2F3") == "org/m@refs/pr/3"
    assert hub_reference("https://huggingface.co/org/m/blob/v2/q4/m.gguf") == "org/m/q4/m.gguf@v2"
    assert hub_reference("https://huggingface.co/gpt2/tree/main") == "gpt2"
    for other in ("datasets/org/d", "org/m/tree/main/checkpoint-500", "org/m/blob/main/other.safetensors"):
        with pytest.raises(CaseError):
            hub_reference(f"https://huggingface.co/{other}")


def test_a_checkpoints_file_names_its_folder_but_other_weights_do_not(write, folder):
    for name in ("config.json", "model.safetensors", "model-fixed.safetensors"):
        write(f"out/{name}", "{}")
    case = build_case(Arguments("out/model.safetensors", "out/config.json"))
    assert case.a.settings["model"] == case.b.settings["model"] == str(folder / "out")
    with pytest.raises(CaseError, match="would load model.safetensors, not model-fixed"):
        build_case(Arguments("out/model-fixed.safetensors"))


def test_a_tilde_is_the_home_folder_wherever_a_report_prints_one(monkeypatch):
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, "/me")
    words = ["env.PYTHONPATH=~/a:~:~/b", "env.FLAGS=--to=~/c", "engine_args.paths=['~/d', '~']", "env.N=a~/b"]
    settings = build_case(Arguments("m", only_b=words)).b.settings
    assert list(settings.values())[2:] == ["/me/a:/me:/me/b", "--to=/me/c", ["/me/d", "~"], "a~/b"]


@pytest.mark.parametrize(
    ("config", "dtype"),
    [
        ({"torch_dtype": "bfloat16"}, "bfloat16"),
        ({"text_config": {"dtype": "float16"}}, "float16"),
        ({}, None),
    ],
)
def test_auto_is_the_checkpoints_own_dtype(write, config, dtype):
    model = write("m/config.json", json.dumps(config)).parent
    side = build_case(Arguments(model, shared=["dtype=Auto"])).b
    assert prepare(side.settings, silent).settings.get("dtype") == dtype


def test_a_redacted_variable_keeps_the_value_that_the_shell_has(write, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "swordfish")
    side = build_case(Arguments(write("m/config.json").parent, shared=["env.MY_TOKEN=<redacted>"])).b
    assert prepare(side.settings, silent).environment["MY_TOKEN"] == "swordfish"
    with pytest.raises(CaseError, match="Put it back"):
        build_case(Arguments("m", shared=["env.PROXY=http://<redacted>@proxy.invalid"]))
