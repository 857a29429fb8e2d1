"""MaxText 0.2.2 for a CPU: its engine runs Flax Linen modules, and imports TensorFlow."""

CI = False

PINNED = "maxtext==0.2.2 jax==0.11.1 jaxlib==0.11.1 flax==0.12.9 tokamax==0.0.14 qwix==0.1.8"
OTHERS = (
    "aqtp omegaconf pydantic safetensors pathwaysutils jinja2 huggingface_hub transformers grain tiktoken "
    "sentencepiece pillow drjax sympy tensorflow-cpu "
    "numpy<2.6"  # with a later one, TensorFlow fails on import
)


def build(environment):
    environment.create("3.12")
    environment.install(*PINNED.split(), *OTHERS.split())
    # Checks the list, and leaves bytecode for just the modules that are used, to start sooner.
    variables = {"DECOUPLE_GCLOUD": "TRUE", "JAX_PLATFORMS": "cpu", "PYTHONDONTWRITEBYTECODE": ""}
    environment.run(environment.python, "-c", "import maxtext.inference.maxengine.maxengine", env=variables)
