"""Settings are Python: `on_load`, `on_run` and `on_close` are run, and `say` is evaluated and described."""

import os

import numpy as np

from bisect_hooks.core.engine import Engine
from bisect_hooks.core.types import Description, Site, Weight


class Toy(Engine):
    def __init__(self, settings):
        self.settings, self.names = settings, {"os": os, "self": self}
        self.do("on_load")
        self.said = eval(settings.get("say", "None"), self.names)

    def do(self, key):
        exec(self.settings.get(key, ""), self.names)

    def describe(self):
        return Description("toy", settings={"said": self.said, "pid": os.getpid()})

    def run(self, requests, watch, tap):
        self.do("on_run")
        chosen = []
        for request in requests:
            (prompt,) = request.sequences
            tokens = [(prompt[-1] + 1 + step) % 8 for step in range(request.steps)]
            for step, token in enumerate(tokens):
                site = Site(request.index, 0, step, None, "logits")
                tap(site, np.array([len(prompt) - 1 + step]), np.eye(8, dtype=np.float32)[[token]])
            chosen.append([tokens])
        return chosen

    def weights(self, layer):
        values = np.arange(6, dtype=np.float16).reshape(2, 3)
        return {"q": Weight(values, "int8/row", "own.q"), "k": Weight(values.T)}

    def tokenizer(self):
        if "tokenizer" not in self.settings:
            return None
        from pathlib import Path

        from bisect_hooks.text import load_tokenizer

        return load_tokenizer(Path(self.settings["tokenizer"]))

    def close(self):
        self.do("on_close")


load = Toy
