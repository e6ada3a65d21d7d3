# Kimi-K2.7-Code, with an MLA head.
extends: kimi-k2.5-mla
target:
  model: moonshotai/Kimi-K2.7-Code
