import gc

import numpy as np
import psutil
import pytest

from bisect_hooks.core.tensorfile import TensorFile, write_tensors

resource = pytest.importorskip("resource", reason="only POSIX limits open files")


def test_more_files_than_may_be_open_are_mapped_at_once_and_their_arrays_outlive_them(tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    allowed = psutil.Process().num_fds() + 32
    paths = [tmp_path / f"part-{number}" for number in range(allowed + 10)]
    for number, path in enumerate(paths):
        write_tensors(path, {"x": np.full(3, number, np.float32)}, {})
    resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, limits[1]))
    try:
        files = [TensorFile(path) for path in paths]
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    arrays = [file["x"] for file in files]
    for path in paths:
        files.pop().release()
        path.unlink()
    gc.collect()
    assert [array[2] for array in arrays] == list(range(len(paths)))
    assert not arrays[0].flags.writeable
