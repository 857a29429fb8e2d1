"""Reports as a comparison would fill them, and ways to draw them."""

import io

from rich.console import Console

from bisect_cli.report.model import Report

WORDS = [
    " Paris",
    ".",
    " Paris",
    " is",
    " the",
    " largest",
    " city",
    " in",
    " France",
    " and",
    " the",
    " seat",
]
WORDS += [" of", " its", " government", "."]
PROMPT = {
    "token_ids": [504, 3575, 282, 4649, 314],
    "prompt_pieces": ["The", " capital", " of", " France", " is"],
}
TENSORS = ["attn_norm", "q", "k", "v", "q_rope", "k_rope", "k_cache", "attn", "attn_out", "mlp_out", "out"]


def generation(pieces):
    tokens = [sum(piece.encode("utf-8", "replace")) for piece in pieces]
    return {"text": "".join(pieces), "tokens": tokens, "pieces": pieces, **PROMPT}


def request(a=WORDS, b=WORDS, **fields):
    steps = [
        {"token": n, "piece": piece, "a": -0.4 - n / 9, "b": -10.8, "kl": 9.1} for n, piece in enumerate(a)
    ]
    return {
        "token_ids": PROMPT["token_ids"],
        "a": generation(a),
        "b": generation(b),
        "steps": steps,
        **fields,
    }


def detail(position=0, heads=(), broken=True):
    values = [(507, 23.1875), (100, -4.04297), (8, 1.91113), (260, -0.772461)]
    values = [{"channel": c, "expected": x, "actual": 0 if broken else x * 1.0002} for c, x in values]
    return {"position": position, "heads": list(heads), "values": values}


def error_map(layers=30, columns=20, faulty=range(3, 28), heads=9):
    def row(layer):
        bad = layer in faulty
        ratios = [
            500 if bad and n == 0 else 0.02 + (n * 7 + (layer or 0) * 3) % 11 / 25 for n in range(columns)
        ]
        tensors = [
            {"tensor": name, "step": 0, "error": 1.0 if over else 3e-4, "threshold": 0.002}
            | {"detail": detail(0, [1e-4 * (h + 1) for h in range(heads)] if name in "qkv" else [], over)}
            for name in (TENSORS if layer is not None else ["embed", "final_norm", "logits"])
            for over in [bad and name == "attn_norm"]
        ]
        cache = [] if layer is None else [0.1] * columns
        return {"layer": layer, "worst": max(ratios), "ratios": ratios, "cache": cache, "tensors": tensors}

    rows = [*map(row, range(layers)), row(None)]
    return {"request": 0, "prompt_length": 5, "positions": list(range(columns)), "layers": rows}


def finding(**fields):
    return {
        **{"stage": "prefill", "layer": 3, "tensor": "attn_norm", "position": 0, "token": "The", "side": "b"},
        **{"error": 1.0, "threshold": 0.002, "method": "replay", "layers": list(range(3, 28)), "rows": 1},
        "names": {"a": "model.layers.3.input_layernorm", "b": "layers.3.attn_norm"},
        "sources": {"a": "modeling_llama.py:62", "b": "decoder/model.py:41"},
        "detail": detail(),
        **fields,
    }


def overflow(**fields):
    cause = {
        "kind": "overflow",
        "evidence": "the input reaches 2,410, and its square exceeds float16's 65,504. B's row is all zeros.",
        "advice": "Compute the norms in float32. Try -b norm_dtype=float32",
    }
    first = finding(causes=[cause])
    report = {
        "verdict": "diverge",
        "summary": 'DIVERGES at layer 3, attn_norm, position 0 "The" (prefill): error 1, allowed 0.002',
        "first": first,
        "causes": [cause],
        "findings": [first, finding(tensor="mlp_norm", layer=2, step=1, stage="decode", causes=[cause])],
        "confirmation": [
            {"kind": "heal", "confirmed": True, "message": "with this norm healed, B answers as A does."}
        ],
        "impact": {"kl": 9.1, "top1_agreement": 0.0},
        "coverage": {
            "referee": "the built-in decoder",
            "layers": 30,
            "compared": 483,
            "weights": 272,
            "cache": True,
        },
        "not_checked": [
            {
                "kind": "window",
                "message": "The run never left the window of 512.",
                "rerun_with": "--prompt-length 600",
            }
        ],
        "headroom": [
            {"side": "b", "layer": 11, "tensor": "out", "what": "value", "peak": 31200, "headroom": 2.1}
        ],
        "differences": [
            {"kind": "setting", "key": "dtype", "a": "float32", "b": "float16"},
            {"kind": "setting", "key": "norm_dtype", "b": "float16"},
        ],
        "sides": {
            "a": {
                "settings": {"engine": "torch", "dtype": "float32"},
                "versions": {"torch": "2.13.0"},
                "device": "cpu",
            },
            "b": {
                "settings": {"engine": "jax", "dtype": "float16"},
                "versions": {"jax": "0.10.2"},
                "device": "cpu",
            },
        },
        "requests": [request(b=["<|endoftext|>"] * 16, parting={"step": 0, "margin": 3.2})],
        "map": error_map(),
        "command": "bisect-cli run ./model -b dtype=float16 -b norm_dtype=float16 -p 'The capital of France is'",
        "hardware": "Linux x86_64, 2 cores",
    }
    return Report.model_validate(report | fields)


def agreement(**fields):
    report = {
        "verdict": "agree",
        "summary": "AGREES: A (torch in float32) and B (jax in float16) differ only by rounding",
        **{"first": None, "causes": [], "findings": [], "confirmation": [], "requests": [request()]},
        "impact": {"kl": 2e-5, "top1_agreement": 1.0, "max_kl": 1.1},
    }
    return overflow(**report | fields)


def culprit_line():
    old = ["        x = x.float()", "        variance = x.pow(2).mean(-1)"]
    file = "transformers/models/llama/modeling_llama.py"
    return {
        **{"file": file, "number": 66, "code": old[1]},
        "candidates": [{"file": file, "number": 67, "code": "x = x * rsqrt(variance)"}],
        "releases": {
            "a": {"file": file, "first": 65, "lines": old},
            "b": {"file": file, "first": 66, "lines": old[1:]},
        },
    }


def masked_search():
    attended = {"position": 19, "expected": [(12, 19)], "actual": [(0, 2), (17, 19)], "padding": 5}
    search = {
        "settings": {"cache_length": {"good": 1024, "bad": 1025}},
        "versions": {"transformers": {"good": "4.42.4", "bad": "4.42.3"}},
        "runs": 14,
        "summary": ["Wrong as soon as cache_length exceeds 1,024."],
        "trials": [
            {"changed": {"cache_length": 2048}, "result": "same fault"},
            {"changed": {"cache_length": 3}, "result": "skipped", "message": "shorter than the prompt"},
        ],
        "notes": [{"kind": "flaky", "message": "One trial did not repeat."}],
    }
    return overflow(
        causes=[{"kind": "mask", "evidence": "the window is shifted.", "attended": attended}], search=search
    )


def everywhere(text):
    """A report in which every free text is `text`."""
    fixed = {"verdict", "stage", "method", "side", "what", "result", "kind"}

    def fill(value, key=None):
        if isinstance(value, dict):
            free = key in ("settings", "versions", "changed")
            return {text if free else name: fill(item, name) for name, item in value.items()}
        if isinstance(value, list):
            return [fill(item) for item in value]
        return text if isinstance(value, str) and key not in fixed else value

    sample = overflow(map=error_map(layers=4), first=finding(module="norm", line=culprit_line()))
    report = masked_search().model_copy(update={"map": sample.map, "first": sample.first})
    extra = {"error": {"message": "!" + text, "log": text}, "plan": {"sentences": [text]}}
    return Report.model_validate(fill(report.model_dump()) | extra)


def drawn(view, subject, *args, width=100, encoding="utf-8", terminal=False, **options):
    file = io.TextIOWrapper(io.BytesIO(), encoding=encoding, newline="")
    colours = "standard" if terminal else None
    view(
        subject,
        Console(file=file, width=width, force_terminal=terminal, color_system=colours),
        *args,
        **options,
    )
    file.flush()
    return file.buffer.getvalue().decode(encoding)


HOSTILE = (
    "\x1b[2J\u202e[red]x[/] :smile: </script><img src=x><b>\n# h\n``` `c` | *e* _u_ [l](y) @me #12 $$x$$ \\"
)
