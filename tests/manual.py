"""The code that the manual shows, so that tests can run it."""

import re
from pathlib import Path

ROOT = Path(__file__).parent.parent


def python_block(page):
    return re.search(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(encoding="utf-8"), re.S)[1]
