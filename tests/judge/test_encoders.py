import numpy as np

from bisect_cli.judge.encoders import decide_for_encoders, result_of
from bisect_cli.judge.towers import TowerEvidence, point_by_its_name
from bisect_cli.judge.verdict import Demands


def test_an_encoder_with_a_suspect_tile_in_any_request_gets_no_verdict():
    point = point_by_its_name("tower:encoder.layers.0", None)
    evidence = TowerEvidence(compared={point.name: point})
    results, demands = [result_of("embedding", np.ones((1, 4)), np.ones((1, 4)))], Demands(1, 0, 1.0)
    assert decide_for_encoders([], evidence, results, (), demands).verdict == "agree"

    evidence.add(TowerEvidence(suspect_tiles={2}))
    evidence.add(TowerEvidence())
    decision = decide_for_encoders([], evidence, results, (), demands)
    assert (decision.verdict, decision.gap.kind, decision.gap.rows) == ("inconclusive", "tiles", {2})
