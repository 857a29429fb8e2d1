# bfloat16 rounds every tensor differently, and nothing is wrong: exit status 0.
model: HuggingFaceTB/SmolLM2-135M-Instruct
b:
  dtype: bfloat16
requests:
  - The capital of France is
  - messages: [{role: user, content: Name a prime number.}]
