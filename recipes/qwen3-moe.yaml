# Qwen3-30B-A3B, on 1 H100. For the other mixtures of experts, pass --target.
extends: qwen3
target:
  model: Qwen/Qwen3-30B-A3B
