"""Traces from a device: imported from .npy files, or written by hand as the manual says."""

import json

import ml_dtypes
import numpy as np
import pytest

from bisect_cli.case.types import Case, Side
from bisect_cli.cli.main import invoke
from bisect_cli.compare import compare_in
from bisect_cli.workers.pool import Pool
from bisect_hooks.core.recording import Job
from bisect_hooks.core.trace import Trace
from bisect_hooks.core.types import Request, Site
from tests.checkpoints import make_checkpoint
from tests.manual import python_block

PROMPT, STEPS, LAYERS = [5, 17, 33, 9], 4, 4


@pytest.fixture(scope="module")
def pool():
    with Pool(cache=False) as pool:
        yield pool


@pytest.fixture(scope="module")
def live(tmp_path_factory):
    return Side("a", {"engine": "jax", "model": str(make_checkpoint(tmp_path_factory.mktemp("llama")))})


@pytest.fixture(scope="module")
def true(pool, live):
    return pool.runner(live).record(Job((Request(0, (tuple(PROMPT),), STEPS),)))


def imported(folder, tokens, *options, **more):
    folder.mkdir(exist_ok=True)
    (folder / "tokens.json").write_text(json.dumps({"prompt": PROMPT, "tokens": tokens, **more}), "utf-8-sig")
    assert invoke(["import", str(folder), "-o", f"{folder}.trace", *options]) == 0
    return Side("b", trace=folder.with_suffix(".trace"))


def test_arrays_and_a_name_table_make_a_side(pool, live, true, tmp_path):
    folder = tmp_path / "dump"
    for site in true.sites():
        if site.tensor in ("out", "logits"):
            (folder / f"step-{site.step}").mkdir(parents=True, exist_ok=True)
            name = "logits" if site.layer is None else f"l_out-{site.layer}"
            np.save(folder / f"step-{site.step}" / name, true.read(site).values.squeeze())
    (folder / "names.toml").write_text('"l_out-{layer}" = "out"')
    assert compare_in(pool, Case(live, imported(folder, true.fed(0, 0)))).verdict == "agree"

    np.save(folder / "step-2" / "l_out-1.npy", np.load(folder / "step-2" / "l_out-1.npy") * 1.01)
    first = compare_in(pool, Case(live, imported(folder, true.fed(0, 0))), confirming=False).first
    assert (first.step, first.layer, first.tensor, first.names.b) == (2, 1, "out", "l_out-1")


def test_tokens_and_log_probabilities_alone_give_the_first_step_and_never_agree(pool, live, true, tmp_path):
    tokens, logprobs = list(true.fed(0, 0)), list(true.output(0, 0).logprobs)
    healthy = imported(tmp_path / "healthy", tokens, logprobs=logprobs)
    assert compare_in(pool, Case(live, healthy)).verdict == "inconclusive"

    unlikely = int(true.read(Site(0, 0, 2, None, "logits")).values.argmin())
    for more in ({"logprobs": [*logprobs[:2], -0.1, -0.1]}, {}):
        stuck = imported(tmp_path / "stuck", [*tokens[:2], unlikely, unlikely], **more)
        for sides in ((live, stuck), (Side("a", trace=stuck.trace), Side("b", live.settings))):
            report = compare_in(pool, Case(*sides))
            assert (report.verdict, report.first.stage, report.first.step) == ("diverge", "decode", 2)


@pytest.mark.parametrize(("logprob", "step"), [(-0.01, 1), (0.0, 1), (-0.8, None)])
def test_two_bare_traces_diverge_where_each_is_sure_of_another_token(pool, tmp_path, logprob, step):
    a, b = (imported(tmp_path / f"d{t}", [7, t, 7], logprobs=[-0.5, logprob, -9]) for t in (1, 2))
    report = compare_in(pool, Case(Side("a", trace=a.trace), b))
    assert (report.verdict, report.first and report.first.step) == (
        "diverge" if step else "inconclusive",
        step,
    )


def test_a_trace_written_by_the_manuals_code_agrees(pool, live, true, tmp_path):
    def rows(step, layer, tensor):
        return true.read(Site(0, 0, step, layer, tensor)).values.tolist()

    manual = {}
    exec(python_block("trace-format.md"), manual)
    outs = [[rows(step, layer, "out") for layer in range(LAYERS)] for step in range(STEPS)]
    manual["write_trace"](
        tmp_path, PROMPT, true.fed(0, 0), outs, [rows(s, None, "logits")[0] for s in range(STEPS)]
    )
    report = compare_in(pool, Case(live, Side("b", trace=tmp_path)))
    assert report.verdict == "agree" and "my phone" in report.summary


@pytest.mark.parametrize("dtype", [">f4", "<f8", "<f2", ml_dtypes.bfloat16])
def test_every_float_type_and_order_gives_the_same_values(tmp_path, dtype):
    values = np.arange(12).reshape(4, 3)
    (tmp_path / "d").mkdir()
    np.save(tmp_path / "d" / "layers.0.out.npy", np.asfortranarray(values.astype(dtype)))
    trace = Trace(imported(tmp_path / "d", [1]).trace)
    np.testing.assert_array_equal(trace.read(Site(0, 0, 0, 0, "out")).values, values)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("logits.npy", np.array([{}]), "Pickles are never read"),
        ("logits.npy", b"\x93NUMPY\x01", "cut short"),
        ("logits.npy", np.zeros(4, np.int8), "holds int8"),
        ("logits.npy", np.zeros((3, 8)), "3 rows where the sequence has 2 tokens"),
        ("step-1/logits.npy", np.zeros(8), "no step's folder"),
        ("tokens.json", b'{"prompt": "Hi", "tokens": [1]}', "wrong at prompt"),
        ("tokens.json", b'{"prompt": [1], "tokens": [1], "logprobs": [-1, -2]}', "as many logprobs"),
    ],
)
def test_a_wrong_folder_gets_one_sentence_and_no_trace(tmp_path, capsys, name, content, message):
    path = tmp_path / "d" / name
    path.parent.mkdir(parents=True)
    (tmp_path / "d" / "tokens.json").write_text('{"prompt": [1, 2], "tokens": [3]}')
    path.write_bytes(content) if isinstance(content, bytes) else np.save(path, content)
    assert invoke(["import", str(tmp_path / "d"), "-o", str(tmp_path / "t")]) == 2
    assert message in capsys.readouterr().err and list(tmp_path.iterdir()) == [tmp_path / "d"]
