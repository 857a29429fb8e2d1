import pytest
from rich.cells import cell_len

from bisect_cli.errors import CaseError
from bisect_cli.report.model import Report
from bisect_cli.report.views.drill import print_drill
from bisect_cli.report.views.terminal import print_report
from tests.report import samples
from tests.report.samples import HOSTILE, WORDS, agreement, drawn, everywhere, finding, overflow, request


def flowing(report):
    """The report with its wrapping undone."""
    return " ".join(drawn(print_report, report, verbose=True).split())


def test_the_report_opens_with_whether_it_matters_where_why_and_what_now():
    first = finding(module="model.layers.3.input_layernorm", layers=[3])
    assert drawn(print_report, overflow(first=first, findings=[]), width=80).splitlines()[:10] == [
        "DIVERGES: B answers differently from the first token",
        '  Where       layer 3, attn_norm (model.layers.3.input_layernorm), token 0 "The"',
        "  Why         overflow: the input reaches 2,410, and its square exceeds",
        "              float16's 65,504. B's row is all zeros. Confirmed.",
        "  Try         Compute the norms in float32.",
        "              -b norm_dtype=float32",
        "",
        "  A  torch, float32   Paris. Paris is the largest city in France and the seat...",
        "  B  jax, float16    <|endoftext|> x16",
        "                     ^ first different token, at step 0",
    ]


def test_the_evidence_is_behind_verbose():
    short, whole = drawn(print_report, overflow()), drawn(print_report, overflow(), verbose=True)
    for evidence in ("norm_dtype=float16\n", "Layers", "modeling_llama.py:62", "23.1875", "norm healed"):
        assert evidence in whole and evidence not in short
    assert "--verbose" in short and len(short.splitlines()) <= 18


def test_an_agreement_takes_eight_lines_and_says_how_deep_it_looked_and_what_it_did_not():
    text = drawn(print_report, agreement(), width=80)
    assert len(text.splitlines()) <= 8
    assert "30 layers (483 tensors) at every prompt position and 16 steps" in text
    assert "never left the window" in text and "--prompt-length 600" in text


def test_an_agreement_whose_texts_part_shows_both_in_one_line_more():
    tie = request(b=[*WORDS[:4], " a"], parting={"step": 4, "margin": 0.09, "near_tie": True})
    text = drawn(print_report, agreement(requests=[tie]), width=80)
    assert len(text.splitlines()) <= 9 and "Paris is a\n" in text and "step 4, a near tie" in text


def test_an_agreement_shows_every_warning_and_counts_the_notes_that_it_leaves_out():
    notes = [{"kind": "k", "message": f"Note {n}."} for n in range(9)]
    warnings = [{"kind": "k", "message": f"Beware {n}."} for n in range(9)]
    report = agreement(not_checked=notes, warnings=warnings)
    text = drawn(print_report, report)
    assert text.count("Beware") == 9 and "Note 2." in text and "and 6 more: see --verbose" in text
    assert "Note 8." in flowing(report)


@pytest.mark.parametrize("width", [24, 40, 59, 60, 73, 80, 100])
@pytest.mark.parametrize(
    "whole",
    [
        "/data/checkpoints/some-organisation/a-model-with-a-long-name-instruct/snapshots/0123456789abcdef/config.json",
        "/data/My Own Models/small llama/config.json",
        r"C:\Users\A Name\models\llama.gguf",
        "--prompt-length 1032 --rows all",
        "-b 'stop=the very end' -s dtype=float32",
        "bisect-cli record MODEL -s engine=torch --follow 'my good.trace' --rows "
        + "1000," * 600
        + "7 -o zoom.trace",
        "pip install 'bisect-cli[torch]'",
    ],
    ids=lambda whole: whole[:20],
)
def test_no_path_flag_or_command_is_broken_at_any_width(whole, width):
    sentence = f"A sentence that is long enough to wrap, and names {whole} (and then goes on a little)."
    report = agreement(summary=f"AGREES: {sentence}", warnings=[{"kind": "k", "message": sentence}])
    assert drawn(print_report, report, width=width).count(whole) == 2


def test_a_piped_report_has_no_escape_codes_or_trailing_spaces_and_a_terminals_has_colour():
    text = drawn(print_report, overflow())
    assert "\x1b" not in text and " \n" not in text and "\n\n\n" not in text
    assert "\x1b[1;31mDIVERGES" in drawn(print_report, overflow(), terminal=True)


@pytest.mark.parametrize("width", [32, 59, 60, 80, 100])
@pytest.mark.parametrize("encoding", ["utf-8", "ascii", "cp1252"])
def test_every_line_fits_the_console_in_its_width_and_encoding(width, encoding):
    wide = request(a=["巴黎", "是"] * 40, b=["巴黎", "是"] * 30 + ["é"] * 20)
    report = overflow(
        requests=[wide],
        map=samples.error_map(layers=126, columns=1),
        command=None,
        first=finding(names={}, sources={}),
    )
    text = drawn(print_report, report, width=width, encoding=encoding, verbose=True)
    assert max(map(cell_len, text.splitlines())) <= width
    assert ("█" if encoding == "utf-8" else "#") in text


def test_the_command_is_never_wrapped():
    command = "bisect-cli run " + "-b key=value " * 200 + "model"
    assert command in drawn(print_report, overflow(command=command), width=40)


@pytest.mark.parametrize("prefix", [[], WORDS[:4], WORDS * 10])
def test_the_caret_points_at_the_first_different_token(prefix):
    report = overflow(requests=[request(a=[*prefix, " Yes", "."], b=[*prefix, " No", "."])])
    lines = drawn(print_report, report).splitlines()
    n, column = next((n, line.index("^")) for n, line in enumerate(lines) if "^" in line)
    assert (lines[n - 2][column:], lines[n - 1][column:]) == ("Yes.", "No.")


def test_repeats_are_folded_but_the_zeros_of_a_number_are_not():
    pieces = ["1", "0", "0", "0", "0", *[" again"] * 9, "end"]
    assert "10000 again x9 end" in flowing(overflow(requests=[request(a=pieces, b=pieces)]))


def test_outputs_are_ids_when_there_is_no_tokenizer():
    bare = {"token_ids": [1, 2], "a": {"tokens": [7, 8, 9]}, "b": {"tokens": [7, 5, 9]}}
    assert "float32 7 8 9 B jax, float16 7 5 9 ^ first different token, at step 1" in flowing(
        overflow(requests=[bare])
    )


def test_a_near_tie_is_given_with_its_margin():
    tie = request(b=[*WORDS[:2], " It"], parting={"step": 2, "margin": 0.013, "near_tie": True})
    assert "step 2, a near tie: A prefers its token by 0.013" in flowing(overflow(requests=[tie]))


def test_of_several_requests_the_first_findings_is_shown():
    requests = [request(), request(b=[" other"]), request(b=[" guilty"])]
    text = flowing(overflow(requests=requests, first=finding(request=2)))
    assert "float16 guilty" in text and "float16 other" not in text
    assert "3 in all; outputs differ in request 1-2; 1 with the same output; request 2 is shown" in text


def test_different_token_ids_are_shown_piece_by_piece():
    pair = request()
    pair["b"] |= {"token_ids": [1, 504], "prompt_pieces": ["<s>", "The"]}
    text = flowing(
        overflow(requests=[pair], first={"stage": "tokens", "tensor": "token_ids", "method": "exact"})
    )
    assert (
        "position 0* 1" in text and 'A "The" 504 " capital" 3575' in text and 'B "<s>" 1 "The" 504 -' in text
    )


def test_without_a_cause_the_errors_shape_and_worst_heads_are_given():
    first = finding(shape="one head carries it", detail=samples.detail(heads=[0.01, 0.9, None]))
    text = flowing(overflow(first=first, causes=[]))
    assert "no cause confirmed: error 1, allowed 0.002 one head carries it" in text
    assert "heads: 2 (not finite), 1 (0.9), 0 (0.01)" in text


def test_like_findings_are_grouped_and_the_first_is_not_repeated():
    text = flowing(overflow(findings=[finding(), *(finding(tensor="q", request=n) for n in range(50))]))
    assert "and 49 more like it" in text and "Also layer 3, q," in text


def test_a_layer_that_was_not_compared_is_not_drawn_as_healthy():
    map = samples.error_map(layers=4, faulty=[3])
    map["layers"][1]["worst"] = None
    assert "·?·█ ? not compared" in flowing(overflow(map=map))


def test_a_failure_shows_the_end_of_the_log():
    log = "\n".join(f"line {n}." for n in range(100))
    text = flowing(Report(verdict="inconclusive", error={"message": "B was killed.", "log": log}))
    assert text.startswith("NO VERDICT Error B was killed.") and "line 99." in text and "line 5." not in text


def test_strangers_text_stays_text():
    text = drawn(print_report, everywhere(HOSTILE), terminal=True)
    assert "\x1b[2J" not in text and "\u202e" not in text
    assert r"\x1b[2J\u202e[red]x[/] :smile:" in text


def test_a_drill_shows_a_layer_a_tensor_or_both():
    def drill(layer, tensor):
        return " ".join(drawn(print_drill, overflow(), layer, tensor).split())

    assert "attn_norm 0 0 1 0.002 OVER q 0 0 0.0003" in drill(3, None)
    assert "2 0 0 0.0003 0.002 3 0 0 1 0.002 OVER" in drill(None, "attn_norm")
    assert "head error 0 0.0001 1 0.0002" in drill(3, "q") and "507 23.1875 23.1921" in drill(3, "q")
    assert '14 " government"' in drill(None, "logits")


@pytest.mark.parametrize(
    ("layer", "tensor", "said"), [(30, None, "layers 0-29"), (3, "qq", "it has attn_norm, q,")]
)
def test_a_drill_into_nothing_says_what_there_is(layer, tensor, said):
    with pytest.raises(CaseError, match=said):
        drawn(print_drill, overflow(), layer, tensor)


def test_the_line_names_its_file_and_the_evidence_has_the_whole_path():
    line = {"file": "/a/long/way/down/modeling_llama.py", "number": 66, "code": "y = x.pow(2)"}
    report = overflow(first=finding(line=line))
    short = drawn(print_report, report)
    assert " modeling_llama.py:66   y = x.pow(2)" in short and "/a/long" not in short
    assert line["file"] in drawn(print_report, report, verbose=True)
