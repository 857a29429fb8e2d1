import numpy as np
import pytest

from bisect_cli.errors import NoVerdict
from bisect_cli.workers.tensors import save_tensors
from bisect_hooks.core.formats import bfloat16_bits, widen
from bisect_hooks.core.tensorfile import TensorFile

VALUES = np.arange(6, dtype=np.float32).reshape(2, 3)


def test_a_worker_reads_what_the_command_saves(tmp_path):
    arrays = {"turned": VALUES.T, "bits": bfloat16_bits(VALUES), "half": VALUES.astype(np.float16)}
    save_tensors(tmp_path / "file", arrays, {"turned": "note"})
    file = TensorFile(tmp_path / "file")
    assert file.metadata == {"turned": "note"} and file.code("bits") == "BF16"
    for name, array in arrays.items():
        assert np.array_equal(widen(file[name]), widen(array))


def test_a_file_that_cannot_be_written_is_one_sentence(tmp_path):
    with pytest.raises(NoVerdict, match="cannot be written"):
        save_tensors(tmp_path / "absent" / "file", {"values": VALUES})
