"""Makes the toy engine importable as one of the package's own, in any process that has this folder on its path."""

import sys
from importlib.machinery import PathFinder
from pathlib import Path


class ToyFinder:
    @staticmethod
    def find_spec(name, path=None, target=None):
        if name == "bisect_hooks.engines.toy":
            return PathFinder.find_spec(name, [str(Path(__file__).parent)])
        return None


sys.meta_path.append(ToyFinder)
