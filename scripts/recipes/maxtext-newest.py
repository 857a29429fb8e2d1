"""MaxText 0.2.7 for a CPU: the long-cache fault of Gemma 3 is fixed, and a reused decode state has another."""

PINNED = "maxtext==0.2.7 jax==0.12.1 jaxlib==0.12.1 flax==0.12.12 tokamax==0.0.18 qwix==0.1.10"
OTHERS = (
    "aqtp omegaconf pydantic safetensors pathwaysutils jinja2 huggingface_hub transformers grain tiktoken "
    "sentencepiece pillow drjax sympy"
)


def build(environment):
    environment.create("3.12")
    environment.install(*PINNED.split(), *OTHERS.split())
    # Checks the list, and leaves bytecode for just the modules that are used, to start sooner.
    variables = {"DECOUPLE_GCLOUD": "TRUE", "JAX_PLATFORMS": "cpu", "PYTHONDONTWRITEBYTECODE": ""}
    environment.run(environment.python, "-c", "import maxtext.inference.maxengine.maxengine", env=variables)
