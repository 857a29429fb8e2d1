"""What a recording replaces, and what it leaves when it fails."""

import json
import shutil
import sys

import pytest

from benchmarks.fuzz import command
from bisect_cli.case.types import Options, Prompt
from bisect_cli.errors import NoVerdict
from bisect_cli.recording.one_side import record_side
from bisect_hooks.capture.destination import check_free
from bisect_hooks.core.manifest import UNWATCHED_FOLDER
from tests.workers.conftest import cache  # noqa: F401  (it brings the toy engine)
from tests.workers.toys import toy

SECRET = "swordfish"


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def record(out, **settings):
    record_side(toy(**settings), [Prompt(token_ids=(1, 2))], Options(steps=2), out, None)


@pytest.mark.parametrize("name", ["manifest.json", "notes.txt", f"{UNWATCHED_FOLDER}/notes.txt"])
def test_a_folder_with_a_file_of_the_users_is_never_replaced(samples, tmp_path, name):
    out = shutil.copytree(samples.good, tmp_path / "out")
    shutil.copytree(samples.good, out / UNWATCHED_FOLDER)
    check_free(out)
    (out / name).write_text('{"name": "my web app"}')
    (tmp_path / "tokens.json").write_text('{"prompt": [1], "tokens": [5]}')
    before = contents(tmp_path)
    for status, text in (command("record", samples.model, "-o", out), command("import", tmp_path, "-o", out)):
        assert (status, "left alone" in text) == (2, True)
    assert contents(tmp_path) == before


@pytest.mark.skipif(sys.platform == "win32", reason="needs signals and resource limits")
@pytest.mark.parametrize(
    "fault",
    ["os.kill(os.getpid(), 9)", "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))"],
)
def test_a_recording_that_fails_leaves_the_old_trace_and_nothing_else(samples, tmp_path, fault):
    out = shutil.copytree(samples.good, tmp_path / "out")
    before = contents(tmp_path)
    with pytest.raises(NoVerdict):
        record(out, on_run=fault)
    assert (contents(tmp_path), list(tmp_path.iterdir())) == (before, [out])


def test_a_secret_that_the_engine_repeats_is_not_recorded(tmp_path):
    record(tmp_path / "out", **{"env.MY_TOKEN": SECRET, "say": "os.environ['MY_TOKEN']"})
    text = (tmp_path / "out" / "manifest.json").read_text()
    assert (SECRET in text, json.loads(text)["description"]["settings"]["said"]) == (False, "<redacted>")
