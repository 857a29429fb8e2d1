"""A program written against the first release's Python API. Usage: script.py MODEL SCRATCH_FOLDER"""

import sys
from pathlib import Path

import bisect_cli

model, scratch = sys.argv[1], Path(sys.argv[2])
narrow = {"dtype": "float16", "norm_dtype": "float16"}

trace = bisect_cli.record(model, scratch / "a.trace", prompts=["Paris", [5, 6, 7]], steps=2)
report = bisect_cli.run(trace, model, b_settings=narrow, cache=False, timeout=600)
first = report.first
print(report.verdict, report.exit_status, first.layer, first.tensor, first.side, report.causes[0].kind)
print(isinstance(report, bisect_cli.Report), report.model_dump(mode="json")["schema"])
print(bisect_cli.assert_agree(trace, model, b_settings={"dtype": "bfloat16"}).verdict)
try:
    bisect_cli.run(model, b_settings={"dtipe": "float16"})
except bisect_cli.CaseError:
    print("CaseError")
try:
    bisect_cli.run(model, b_settings={"dtype": "float16"}, prompts=[[10**6]])
except bisect_cli.NoVerdict as error:
    print("NoVerdict", error.log is None or isinstance(error.log, str))
