# A small target that runs on a CPU, for trying eagle-train.
version: 1
target:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
generate:
  temperature: 0
  max_tokens: 96
compute:
  nproc: 1
