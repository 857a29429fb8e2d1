"""The quantisers that cannot stand beside the other tests' packages.

GPTQModel and llm-compressor pin other releases of numpy and transformers, and once torchao is installed,
transformers imports it for every model, which takes over a second.
"""

CI = False


def build(environment):
    environment.create()
    environment.pip("torch==2.13.0")
    environment.install(
        "torch==2.13.0", "gptqmodel==7.6.0", "llmcompressor==0.15.0", "optimum==2.3.0", "torchao==0.18.0"
    )
