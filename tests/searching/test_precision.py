from bisect_cli.report.model import Report
from bisect_cli.searching.precision import fewest_in_float32, patterns
from tests.searching.fakes import fault


def test_an_overflow_is_followed_past_what_it_hides_and_what_it_only_causes():
    needed = [(1, "attn_norm"), (2, "mlp_norm"), (3, "mlp_norm")]

    def ask(kept):
        left = [(layer, tensor) for layer, tensor in needed if (layer, tensor) not in kept]
        findings = [fault(tensor, layer) for layer, tensor in [*left[:1], (3, "act")]] if left else []
        return Report(
            verdict="diverge" if left else "agree", first=(findings or [None])[0], findings=findings
        )

    kept = fewest_in_float32(ask([]), 4, ask)
    assert (kept.operations, kept.fewest) == (needed, True)


def test_with_no_faulty_operation_to_follow_they_are_searched_for():
    needed, asked = {(7, "q"), (None, "logits"), *((layer, "out") for layer in range(8))}, set()

    def ask(kept):
        asked.add(tuple(kept))
        return Report(verdict="agree" if needed <= set(kept) else "diverge")

    kept = fewest_in_float32(ask([]), 8, ask)
    assert sorted(patterns(kept.operations, 8)) == ["*.out", "7.q", "logits"]
    assert kept.fewest and len(asked) < 50


def test_a_fault_that_float32_does_not_heal_has_no_answer():
    report = Report(verdict="diverge", first=fault(), findings=[fault()])
    assert fewest_in_float32(report, 4, lambda kept: report) is None
