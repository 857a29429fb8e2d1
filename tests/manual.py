"""The code that the manual shows, so that tests can run it."""

import re
from pathlib import Path

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.S | re.M)


def python_block(page):
    return blocks(ROOT / "docs" / page, "python")[0]


def commands(block):
    """A shell block's commands, each with the exit status that its comment promises: `# exit 1`, else 0."""
    lines = [line for line in block.replace("\\\n", " ").splitlines() if line and not line.startswith("#")]
    return [(line, int((re.search(r"# exit (\d+)", line) or "00")[1])) for line in lines]


def is_slow(block):
    return block.startswith("# slow")
