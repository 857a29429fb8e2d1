"""Files as people save and type them, beyond those of tests/case."""

import json

import pytest

from benchmarks.fuzz import command
from bisect_cli.case.bodies import Reader
from bisect_cli.case.entries import Entry
from bisect_cli.case.names import names_table
from bisect_hooks.core.errors import Refusal
from bisect_hooks.core.files import require_no_bom
from bisect_hooks.decoder.checkpoint import Checkpoint


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_with_a_bom_is_read_by_us_and_named_for_libraries_that_cannot(samples, encoding):
    config = samples.fresh(samples.model) / "config.json"
    require_no_bom(config.parent)
    config.write_text(config.read_text(), encoding=encoding)
    assert Checkpoint(config.parent).spec == Checkpoint(samples.model).spec
    with pytest.raises(Refusal, match="config.json starts with a byte-order mark"):
        require_no_bom(config.parent)


@pytest.mark.parametrize(
    ("change", "message"), [({"rope_theta": float("nan")}, "senseless"), ({"hidden_size.x": 1}, "no table")]
)
def test_a_senseless_config_is_refused(samples, change, message):
    with pytest.raises(Refusal, match=message):
        Checkpoint(samples.model, change)


@pytest.mark.parametrize("typed", ["Out.", "\uff4f\uff55\uff54"])
def test_one_of_our_names_is_known_however_it_is_typed(typed):
    assert names_table(Entry("names", json.dumps({"l-{layer}": typed}))) == {"l-{layer}": "out"}


def test_a_batch_is_the_same_however_its_accent_is_stored():
    assert {Reader().prompts({"text": "x", "batch": name})[0].batch for name in ("\xe9", "e\u0301")} == {
        "\xe9"
    }


@pytest.mark.parametrize("model", ["a\0b", "~\0", "\ud800"])
def test_a_path_that_no_system_can_have_is_named(samples, model):
    (case := samples.fresh() / "case.json").write_text(json.dumps({"model": model}))
    status, text = command("run", case, "--dry-run")
    assert (status, "no path can have" in text or "not valid Unicode" in text) == (2, True)


def test_import_finds_its_files_in_any_letter_case(samples):
    folder = samples.fresh()
    (folder / "Tokens.JSON").write_text('{"prompt": [1], "tokens": [5]}')
    assert command("import", folder, "-o", folder / "trace")[0] == 0
