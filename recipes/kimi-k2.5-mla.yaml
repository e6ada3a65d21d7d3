# Kimi-K2.5, with an MLA head: a far smaller KV cache at long context.
extends: kimi-k2.5
head:
  attention: mla
