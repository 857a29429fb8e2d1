import os
import sys
import venv
from concurrent.futures import ThreadPoolExecutor

import pytest

from bisect_cli.errors import NoVerdict
from bisect_cli.workers.pool import MAX_ALIVE, Pool
from tests.workers.toys import JOB, described, running, toy

posix = pytest.mark.skipif(os.name == "nt", reason="signals are POSIX's")
REFUSE = "from bisect_hooks.core.errors import Refusal; raise Refusal('No such thing. Use another.')"


def failure(side, **options):
    with Pool(**options) as pool, pytest.raises(NoVerdict) as caught:
        pool.runner(side).record(JOB)
    return caught.value


def test_a_side_records_and_gives_weights_whatever_it_prints_or_reads():
    noise = (
        """import sys; print('{"bisect": "result", "value": 1}'); os.write(1, b'\\xff'); sys.stdin.read()"""
    )
    with Pool() as pool:
        runner = pool.runner(toy(on_load=noise, on_run=noise, **{"env.HF_TOKEN": "hf_abcdefghijklmnopqrst"}))
        trace = runner.record(JOB)
        assert trace.output(0, 0).tokens == (3, 4, 5)
        assert trace.manifest.settings["on_run"] == noise
        assert "hf_abcdef" not in (trace.path / "manifest.json").read_text()
        weights = runner.weights(0, ["q", "absent"])
        assert list(weights) == ["q"]
        assert weights["q"].values.tolist() == [[0, 1, 2], [3, 4, 5]]
        assert (weights["q"].format, weights["q"].name) == ("int8/row", "own.q")
        assert runner.pieces([1]) is None
        with pytest.raises(NoVerdict, match="Side B refused: The model has no tokenizer"):
            runner.encode(["text"])
    assert not trace.path.exists()


def test_the_users_variables_win_over_the_engines_and_ours(cache):
    say = "[os.environ[name] for name in ('TOY_FIRST', 'TOY_SECOND', 'JAX_COMPILATION_CACHE_DIR')]"
    (first, second, compiled), _ = described(toy(say=say, **{"env.TOY_SECOND": "user"}))
    assert (first, second) == ("engine", "user")
    assert compiled.startswith(str(cache))


def test_equal_settings_share_a_process_and_a_stopped_one_starts_again():
    with Pool(cache=False) as pool:
        a, b = pool.runner(toy("a")), pool.runner(toy("b"))
        with ThreadPoolExecutor(2) as threads:
            traces = list(threads.map(lambda runner: runner.record(JOB), (a, b)))
        (pid,) = {trace.manifest.description.settings["pid"] for trace in traces}
        a.stop()
        assert not running(pid)
        assert b.record(JOB).manifest.description.settings["pid"] != pid


def test_the_least_recently_used_process_makes_way():
    with Pool(cache=False) as pool:
        pids = [pool.runner(toy(say=str(n))).describe().settings["pid"] for n in range(MAX_ALIVE + 1)]
        assert [running(pid) for pid in pids] == [False] + [True] * MAX_ALIVE
    assert not any(map(running, pids))


def test_a_refusal_is_passed_on_without_a_log():
    error = failure(toy(on_load=REFUSE))
    assert (str(error), error.refused, error.log) == (
        "Side B refused: No such thing. Use another.",
        True,
        None,
    )


def test_an_exception_gives_the_end_of_the_log_without_secrets():
    code = "print('early\\n' * 500); raise KeyError(os.environ['MY_API_KEY'])"
    error = failure(toy(on_run=code, **{"env.MY_API_KEY": "very-private-value"}))
    assert str(error).startswith("Side B failed while running the model: KeyError")
    assert not error.refused and "Traceback" in error.log and len(error.log.splitlines()) <= 40
    assert "very-private-value" not in str(error) + error.log


@pytest.mark.parametrize("body", ["return {}['weight']", "return ("])
def test_an_error_in_the_users_code_shows_none_of_our_frames(tmp_path, body):
    (path := tmp_path / "change.py").write_text(f"def apply():\n    {body}\n")
    code = f"from bisect_hooks.core.user_code import load_function; load_function({f'{path}:apply'!r})()"
    log = failure(toy(on_run=code)).log
    assert 'change.py", line 2' in log and body in log and "bisect_hooks" not in log


@posix
@pytest.mark.parametrize(
    "code, expected",
    [
        ("if_it_crashes('Try the CPU.'); os.kill(os.getpid(), 11)", "crashed with SIGSEGV .* Try the CPU."),
        ("os.kill(os.getpid(), 9)", "was killed by SIGKILL .* memory"),
        ("os._exit(3) if os.fork() else time.sleep(600)", "exited with status 3"),
    ],
)
def test_a_dead_side_is_named_with_how_it_died(code, expected):
    start = "import resource, time; resource.setrlimit(resource.RLIMIT_CORE, (0, 0)); print('last words')"
    with Pool() as pool, pytest.raises(NoVerdict, match=f"Side B {expected}") as caught:
        on_load = f"{start}; from bisect_hooks.core.errors import if_it_crashes"
        pool.runner(toy(on_load=on_load, on_run=code)).record(JOB)
    assert "last words" in caught.value.log


def test_a_side_that_hangs_is_ended_and_its_log_says_where():
    error = failure(toy(on_run="import time; time.sleep(600)"), timeout=2)
    assert "gave no answer in 2 seconds" in str(error)
    assert "most recent call first" in error.log


def test_a_full_disk_is_one_sentence(cache):
    error = failure(toy(on_run="import errno; raise OSError(errno.ENOSPC, 'No space left on device')"))
    assert f"The disk that holds {cache} is full" in str(error)
    assert error.log is None


def test_a_recording_into_the_users_folder_names_that_folder_when_its_disk_is_full(tmp_path):
    with Pool() as pool, pytest.raises(NoVerdict) as caught:
        pool.runner(toy(on_run="import errno; raise OSError(errno.ENOSPC, '')")).record_into(JOB, tmp_path)
    assert f"The disk that holds {tmp_path} is full" in str(caught.value)


def test_an_interpreter_that_is_missing_or_bare_is_refused(tmp_path):
    assert "no interpreter at" in str(failure(toy(python=str(tmp_path / "python"))))
    venv.create(tmp_path / "bare env", symlinks=sys.platform != "win32")
    error = failure(toy(python=str(tmp_path / "bare env")))
    assert error.refused and "bare env" in str(error) and "has no numpy" in str(error)


def test_a_missing_engine_says_how_to_install_it(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['jax'] = None")
    error = failure(toy(engine="jax", **{"env.PYTHONPATH": str(tmp_path)}))
    assert error.refused and "needs jax" in str(error) and "pip install jax" in str(error)
