"""Software Vulkan, on which LiteRT's real GPU accelerator runs in float16 on a machine with no GPU."""

import shutil
import sys


def build(environment):
    conda = next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)
    if conda is None:
        sys.exit("Software Vulkan comes from conda-forge. Install micromamba, and try again.")
    # Debian 12's lavapipe (22.3) is too old: LiteRT finds no adapter on it.
    packages = ("mesa-lavapipe>=26", "libvulkan-loader")
    environment.run(
        conda, "create", "-y", "-q", "-p", environment.path / "usr", "-c", "conda-forge", *packages
    )
