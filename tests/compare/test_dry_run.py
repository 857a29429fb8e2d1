import json

from bisect_cli.case.types import Case, Options, Side
from bisect_cli.report.build.plan import dry_run


def planned(model):
    a, b = (Side(name, {"engine": "torch", "model": str(model)}) for name in "ab")
    return " ".join(dry_run(Case(a, b, (), Options())).plan.sentences)


def test_a_model_is_called_absent_only_if_it_is(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "whisper", "d_model": 8}))
    assert "not estimated" in planned(tmp_path) and "not on this machine" not in planned(tmp_path)
    assert "not on this machine" in planned(tmp_path / "absent")
