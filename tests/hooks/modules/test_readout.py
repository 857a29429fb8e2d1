import json

import pytest

from bisect_hooks.core.errors import Refusal
from bisect_hooks.modules.readout import read_steps


@pytest.mark.parametrize("damaged", ["modules.json", "1_Pooling/config.json"])
def test_a_file_that_is_nested_too_deeply_is_refused_by_its_name(tmp_path, damaged):
    (tmp_path / "1_Pooling").mkdir()
    (tmp_path / "modules.json").write_text(json.dumps([{"type": "models.Pooling", "path": "1_Pooling"}]))
    (tmp_path / damaged).write_text("[" * 200_000)
    with pytest.raises(Refusal, match=damaged):
        read_steps(tmp_path)
