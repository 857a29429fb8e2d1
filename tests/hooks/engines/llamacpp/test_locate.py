import subprocess
import sys

from bisect_hooks.engines.llamacpp.locate import toolkit_folders

# As on a system that does not list what a process has loaded. The library is refused after its files are noted.
STAMPED = """
import contextlib, sys
from bisect_hooks.core import stamps
from bisect_hooks.engines.llamacpp.library import Library, Refusal

stamps._mapped_files = tuple
tracker = stamps.FileTracker()
with contextlib.suppress(Refusal):
    Library(sys.argv[1])
print(*tracker.news(), sep="\\n")
"""


def test_a_recording_rests_on_every_file_of_the_build(tmp_path):
    files = [tmp_path / name for name in ("libllama.dylib", "libggml-metal.dylib")]
    for file in files:
        file.touch()
    ran = subprocess.run(
        [sys.executable, "-c", STAMPED, files[0]], capture_output=True, text=True, check=True
    )
    assert set(map(str, files)) <= set(ran.stdout.splitlines())


def test_the_toolkits_folders_are_found_by_its_variable(tmp_path, monkeypatch):
    (tmp_path / "bin" / "x64").mkdir(parents=True)
    monkeypatch.setenv("CUDA_PATH", str(tmp_path))
    monkeypatch.setenv("HIP_PATH", ".")
    monkeypatch.chdir(tmp_path)
    assert toolkit_folders() == [tmp_path / "bin", tmp_path / "bin" / "x64"]
