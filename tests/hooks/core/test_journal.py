import numpy as np

from bisect_hooks.core.journal import Journal, keeping, remembered
from bisect_hooks.core.tensorfile import TensorFile, write_tensors

ROWS = np.ones((2, 256), np.float32)


def weight_in(path, value):
    write_tensors(path, {"w": np.full((256, 256), value, np.float32)}, {})
    return TensorFile(path)["w"]


def product(journal, weight, rows=ROWS):
    """The first value, and whether it had to be computed."""
    computed = []
    with keeping(journal):
        result = remembered(lambda: computed.append(True) or rows @ weight, "product", weight, rows)
    return result[0, 0], bool(computed)


def test_a_result_is_found_again_only_for_the_same_file_and_rows(tmp_path):
    journal, file = Journal(str(tmp_path / "journal"), 1 << 20), tmp_path / "weights"
    assert product(journal, weight_in(file, 1)) == (256, True)
    assert product(journal, TensorFile(file)["w"]) == (256, False)
    assert product(journal, TensorFile(file)["w"], 2 * ROWS) == (512, True)
    weight_in(tmp_path / "new", 3)
    assert product(journal, TensorFile((tmp_path / "new").replace(file))["w"]) == (768, True)


def test_a_damaged_or_full_journal_only_costs_time(tmp_path):
    weight = weight_in(tmp_path / "weights", 1)
    (tmp_path / "damaged").write_bytes(b"not a database" * 100)
    for journal in (Journal(str(tmp_path / "damaged"), 1 << 20), Journal(str(tmp_path / "full"), 0)):
        assert [product(journal, weight) for _ in range(2)] == [(256, True)] * 2
