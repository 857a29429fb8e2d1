import json
from pathlib import Path

import jsonschema
import numpy as np
import pytest

from bisect_cli.errors import CaseError
from bisect_cli.report.model import Report
from bisect_cli.report.views import json_file
from bisect_cli.report.views.json_file import read_report, to_json
from tests.report.samples import HOSTILE, everywhere, masked_search, overflow

SCHEMA = Path(__file__).parents[2] / "docs" / "report.schema.json"


def test_the_published_schema_is_current():
    advice = "Run: python -m bisect_cli.report.views.json_file > docs/report.schema.json"
    assert json.loads(SCHEMA.read_text(encoding="utf-8")) == json.loads(json_file.schema()), advice


def test_reports_fit_the_published_schema_and_a_wrong_verdict_does_not():
    validator = jsonschema.Draft202012Validator(json.loads(SCHEMA.read_text(encoding="utf-8")))
    for report in (Report(verdict="inconclusive"), everywhere(HOSTILE)):
        written = json.loads(to_json(report))
        validator.validate(written)
        assert not validator.is_valid(written | {"verdict": "maybe"})


def test_the_json_is_strict_ascii_whatever_the_settings_hold():
    settings = {"cap": float("inf"), "model": Path("modèle"), "n": np.int64(3), "odd": "\udc80"}
    text = to_json(overflow(sides={"a": {"settings": settings}}, impact={"kl": float("nan")}))
    written = json.loads(text.encode("ascii"), parse_constant=pytest.fail)
    assert written["sides"]["a"]["settings"] == {"cap": None, "model": "modèle", "n": 3, "odd": r"\udc80"}
    assert written["impact"]["kl"] is None


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_a_report_reads_back_the_same_however_the_shell_saved_it(tmp_path, encoding):
    path, report = tmp_path / "report.json", masked_search()
    path.write_bytes(to_json(report).replace("\n", "\r\n").encode(encoding))
    assert read_report(path) == report


def test_fields_from_a_later_release_are_ignored(tmp_path):
    (tmp_path / "r").write_text('{"schema": 1, "verdict": "agree", "novelty": 3}')
    assert read_report(tmp_path / "r").verdict == "agree"


BAD = {
    "cut short": b'{"schema": 1, "verd',
    "is not JSON": b"",
    "not text": b"\x89PNG\xff\xfe",
    'no "schema"': b"[1]",
    "newer bisect-cli": b'{"schema": 2}',
    "verdict: Input should be": b'{"schema": 1, "verdict": "maybe"}',
    "nested": b"[" * 100_000,
    "nested over 64": b'{"schema": 1, "x": ' + b"[" * 70 + b"]" * 70 + b"}",
    "500,000 objects": b"[" + b"{}," * 600_000 + b"{}]",
    "digits": b"9" * 5000,
    r"settings.\\x1b": b'{"schema": 1, "verdict": "agree", "search": {"settings": {"\\u001b": 1}}}',
}


@pytest.mark.parametrize("why", BAD)
def test_a_bad_file_gets_one_sentence(tmp_path, why):
    (tmp_path / "r").write_bytes(BAD[why])
    with pytest.raises(CaseError, match=why) as caught:
        read_report(tmp_path / "r")
    assert str(caught.value).isprintable()


def test_a_file_that_is_missing_or_too_large_is_refused(tmp_path):
    with pytest.raises(CaseError, match="check its path"):
        read_report(tmp_path / "r")
    with open(tmp_path / "r", "wb") as file:
        file.truncate(json_file.MAX_BYTES + 1)
    with pytest.raises(CaseError, match="64 MB"):
        read_report(tmp_path / "r")
