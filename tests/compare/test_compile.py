"""torch.compile: an honest compilation agrees, and a miscompiled operator is found."""

import pytest

from bisect_cli.case.types import Prompt
from bisect_cli.errors import NoVerdict


@pytest.fixture
def run(lab):
    def run(body=None, b=None, both=None, **options):
        b = dict(b or {})
        if body:
            b["patch"] = lab.patch(f"import torch\nfrom benchmarks.accuracy import miscompile as m\n{body}")
        both = {
            "engine": "torch",
            "dtype": "float32",
            "model": lab.model(num_hidden_layers=2),
            **(both or {}),
        }
        return lab.run(b=b, both=both, **{"steps": 1, **options})

    return run


def where(report):
    first = report.first
    return first and (first.side, first.layer, first.tensor, first.module, [c.kind for c in first.causes])


def messages(report):
    return " ".join(note.message for note in (*report.warnings, *report.not_checked))


def test_a_backend_named_by_the_setting_agrees(run):
    report = run(b={"compile": "aot_eager"}, steps=2)
    assert report.verdict == "agree"
    assert "The layers ran uncompiled" in messages(report)
    assert "no compiled code ran" not in messages(report)


def test_watching_does_not_change_what_is_compiled(run, tmp_path):
    sizes = tmp_path / "sizes"
    backend = f"""
def backend(graph, examples):
    with open({str(sizes)!r}, "a") as file:
        print(len(graph.graph.nodes), file=file)
    return graph.forward
model.compile(backend=backend, fullgraph=True)
ids = torch.tensor([[5, 17, 33, 9, 64, 21]])
model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=1, do_sample=False)
torch.compiler.reset()
"""
    assert run(backend).verdict == "agree"
    plain, ours = sizes.read_text().split()
    assert plain == ours


@pytest.mark.parametrize("way", ["method", "forward", "returned"])
def test_a_miscompiled_operator_is_found_however_the_model_was_compiled(run, way):
    report = run(f"return m.miscompiled(model, 'model.layers.1.mlp.act_fn', 'silu', 1.05, {way!r})")
    assert where(report) == ("b", 1, "act", "model.layers.1.mlp.act_fn", ["compile"])
    assert "silu" in report.first.line.code and report.first.position == 0
    assert report.impact.kl > 1e-8  # of the compiled run: the uncompiled one is A's
    assert len(report.findings) == 1


def test_layers_that_share_one_graph_are_told_apart(run):
    body = """
backend = m.scaling(lambda graph: m.named(graph, "rsqrt"), 1.05)
for layer in model.model.layers:
    layer.post_attention_layernorm = torch.compile(layer.post_attention_layernorm, backend=backend)
"""
    report = run(body, confirming=True)
    assert where(report) == ("b", 0, "mlp_norm", "model.layers.0.post_attention_layernorm", ["compile"])
    assert report.first.layers == [0, 1]
    assert "The first wrong operator is rsqrt" in report.first.causes[0].evidence


def test_a_function_that_is_compiled_on_first_use_is_checked_in_decode_and_in_a_padded_batch(run):
    body = """
backend = m.scaling(lambda graph: m.named(graph, "silu"), 1.05)
mlp, silu = model.model.layers[1].mlp, lambda x: torch.nn.functional.silu(x)
act = lambda x: (torch.compile(silu, backend=backend) if x.shape[1] == 1 else silu)(x)
mlp.forward = lambda x: mlp.down_proj(act(mlp.gate_proj(x)) * mlp.up_proj(x))
"""
    prompts = [Prompt(token_ids=ids, batch="one") for ids in ((5, 17, 33), (9, 64, 21, 7, 8))]
    report = run(body, steps=2, prompts=prompts)
    first = report.first
    assert (first.stage, first.request, first.position, first.module) == (
        "decode",
        0,
        3,
        "model.layers.1.mlp",
    )


def test_a_fault_too_small_to_stand_out_in_bfloat16_logits_is_found(run):
    body = "m.miscompiled(model, 'model.layers.0.self_attn.v_proj', 'linear', 1.05)"
    report = run(body, both={"dtype": "bfloat16"})
    assert where(report) == ("b", 0, "v", "model.layers.0.self_attn.v_proj", ["compile"])


def test_code_that_runs_otherwise_when_traced_is_found_by_compiling_parts_alone(run):
    body = """
mlp = model.model.layers[1].mlp
forward = mlp.forward
mlp.forward = lambda x: forward(x) * (1.1 if torch.compiler.is_compiling() else 1.0)
model.compile(backend="eager")
"""
    report = run(body)
    assert where(report) == ("b", 1, "mlp_out", "model.layers.1.mlp", ["compile"])
    assert "before any backend sees them" in report.first.causes[0].evidence


def test_a_fusion_that_vanishes_once_watched_is_said_to_and_still_found(run):
    body = """
fused = lambda graph: [n for n in m.named(graph, "silu") if [user.name[:3] for user in n.users] == ["mul"]]
model.model.layers[1].compile(backend=m.scaling(fused, 1.1))
"""
    report = run(body)
    assert where(report) == ("b", 1, "mlp_out", "model.layers.1.mlp", ["compile"])
    assert "vanishes once it is watched" in report.first.causes[0].evidence


def test_a_fault_that_no_part_shows_alone_is_bracketed_by_the_cache(run):
    body = """
def fused(graph):
    nodes = [node for node in m.named(graph, "silu") if len(node.users) == 1]
    return nodes[:1] if len(nodes) == 2 else []
model.compile(backend=m.scaling(fused, 1.1))
"""
    report = run(body)
    assert where(report) == ("b", 1, "k_cache", None, ["compile"])
    assert "Watching changes B" in messages(report)


def test_a_fault_of_the_model_itself_is_not_laid_on_the_compiler(run):
    report = run(
        "model.model.layers[1].self_attn.scaling *= 2\nmodel.model.layers[1].compile(backend='eager')"
    )
    assert where(report)[:3] == ("b", 1, "attn")
    assert all(cause.kind != "compile" for found in report.findings for cause in found.causes)


def test_a_wrong_inductor_pass_is_found(run):
    report = run("m.wrong_inductor_pass(model)")
    assert where(report) == ("b", 1, "mlp_norm", "model.layers.1.post_attention_layernorm", ["compile"])


def test_a_compiled_function_that_never_runs_is_disclosed(run):
    report = run("torch.compile(torch.sin, backend='eager')")
    assert report.verdict == "agree" and "no compiled code ran" in messages(report)


def test_an_unknown_backend_is_refused(run):
    with pytest.raises(NoVerdict, match="has no backend inducter"):
        run(b={"compile": "inducter"})


def test_a_backend_that_fails_is_refused_in_a_sentence(run):
    body = """
def backend(graph, examples):
    raise OSError("no C++ compiler")
model.model.norm.compile(backend=backend)
"""
    with pytest.raises(NoVerdict, match=r"cannot compile this model: .*no C\+\+ compiler"):
        run(body)
