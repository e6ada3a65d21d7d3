# Kimi-K2.5, with an MLA head, on 8 H200s: a far smaller KV cache at long context.
extends: kimi-k2.5
head:
  attention: mla
