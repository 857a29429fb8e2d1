"""Draws a saved report as the README's picture.

bisect-cli run examples/overflow.toml --json report.json
python scripts/draw_report.py report.json docs/report.svg
"""

import io
import re
import sys
from pathlib import Path

from rich.console import Console

from bisect_cli.report.model import Report
from bisect_cli.report.views.terminal import print_report

if __name__ == "__main__":
    saved, picture = map(Path, sys.argv[1:])
    console = Console(file=io.StringIO(), width=100, record=True, force_terminal=True)
    text = saved.read_text(encoding="utf-8").replace(f"{Path(__file__).resolve().parents[1]}/", "")
    # The command is never wrapped, so it would run over the picture's edge.
    print_report(Report.model_validate_json(text).model_copy(update={"command": None}), console)
    svg = console.export_svg(title="bisect-cli")
    # Rich's fonts come from the network, which a picture on a web page may not use.
    picture.write_text(re.sub(r"\s*@font-face \{.*?\}", "", svg, flags=re.S), encoding="utf-8")
