"""LiteRT's converter, for the scripts in examples/litert/. It is 2 GB, and pins an older runtime than ours."""

CI = False


def build(environment):
    environment.create()
    environment.pip("torch==2.13.0")
    environment.install("torch==2.13.0", "litert-torch==0.10.0", "transformers==5.27.1")
    # The exporter's patch of transformers clashes with this package, which it installs itself.
    environment.run(environment.python, "-m", "pip", "uninstall", "--yes", "kernels")
