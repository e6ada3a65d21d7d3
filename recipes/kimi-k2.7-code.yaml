# Kimi-K2.7-Code, with an MLA head, on 8 H200s.
extends: kimi-k2.5-mla
target:
  model: moonshotai/Kimi-K2.7-Code
