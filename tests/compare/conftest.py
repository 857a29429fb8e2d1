import itertools
import textwrap

import pytest

from benchmarks.accuracy.local import LocalPool
from bisect_cli.case.types import Case, Options, Prompt, Side
from bisect_cli.compare import compare_in
from tests.checkpoints import make_checkpoint

IDS = (5, 17, 33, 9, 64, 21)


class Lab:
    """Tiny models on the real engines, in this process, with faults written as patches."""

    def __init__(self, folder, pool):
        self.folder, self.pool, self._count = folder, pool, itertools.count()

    def model(self, family="llama", **config):
        folder = self.folder / "-".join([family, *(f"{key}{value}" for key, value in config.items())])
        return str(folder if folder.exists() else make_checkpoint(folder, family, **config))

    def patch(self, body):
        """`body` is that of a function of `model`."""
        path = self.folder / f"patch{next(self._count)}.py"
        imports = "import numpy as np\n"
        path.write_text(f"{imports}def apply(model):\n{textwrap.indent(textwrap.dedent(body), '    ')}\n")
        return f"{path}:apply"

    def tap(self, *rules):
        """A jax patch from pairs of a condition on `name`, and what `x` then becomes."""
        lines = "".join(f"    if {condition}:\n        return {value}\n" for condition, value in rules)
        return self.patch(f"def tap(name, x):\n{lines}    return x\nreturn tap")

    def side(self, name, settings):
        return Side(name, {"engine": "jax", "model": self.model(), **settings})

    def run(self, a=None, b=None, both=None, prompts=(IDS,), confirming=False, **options):
        """A side is its settings, or a trace's path."""
        self.pool.begin(None)
        sides = [
            self.side(name, {**(both or {}), **(own or {})})
            if isinstance(own, dict | None)
            else Side(name, trace=own)
            for name, own in (("a", a), ("b", b))
        ]
        asked = tuple(
            prompt if isinstance(prompt, Prompt) else Prompt(token_ids=prompt) for prompt in prompts
        )
        return compare_in(
            self.pool, Case(*sides, asked, Options(**{"steps": 4, **options})), confirming=confirming
        )

    @staticmethod
    def place(report):
        first = report.first
        return first and (first.stage, first.layer, first.tensor, first.position)


@pytest.fixture(scope="session")
def lab(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("BISECT_CLI_CACHE", str(tmp_path_factory.mktemp("cache")))
        with LocalPool() as pool:
            yield Lab(tmp_path_factory.mktemp("lab"), pool)
