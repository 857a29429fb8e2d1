"""conda-forge's CPU build of llama.cpp: libllama and llama-quantize, with no Python."""

import shutil
import sys

BUILD = 9222


def build(environment):
    conda = next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)
    if conda is None:
        sys.exit("llama.cpp comes from conda-forge. Install micromamba, and try again.")
    channel = ("-c", "conda-forge", "--override-channels")
    environment.run(
        conda, "create", "-y", "-q", "-p", environment.path / "prefix", *channel, f"llama.cpp={BUILD}=cpu*"
    )
