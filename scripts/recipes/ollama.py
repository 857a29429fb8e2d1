"""conda-forge's CPU build of Ollama: `prefix/bin/ollama`. In one prefix with llama.cpp it crashes."""

import shutil
import sys

CI = False


def build(environment):
    conda = next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)
    if conda is None:
        sys.exit("Ollama comes from conda-forge. Install micromamba, and try again.")
    channel = ("-c", "conda-forge", "--override-channels")
    environment.run(
        conda, "create", "-y", "-q", "-p", environment.path / "prefix", *channel, "ollama=0.24.0=cpu*"
    )
