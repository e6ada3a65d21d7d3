# Kimi-K3, with a DSpark draft in vLLM's own MLA class for it, on 8 B300s. It always has the whole vocabulary.
extends: kimi-k3
head:
  kind: dspark
  intermediate_size: 14336  # as in the published draft; the target's one dense layer is far wider
eval:
  k: 7
