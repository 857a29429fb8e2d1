"""A folder for PYTHONPATH with accelerate alone, which transformers needs to load a model over several ranks."""


def build(environment):
    environment.create()
    environment.install("--no-deps", "--target", environment.path / "packages", "accelerate")
