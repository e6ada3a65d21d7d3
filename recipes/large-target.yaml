# What the recipes of large targets share. It names no model.
version: 1
generate:
  max_tokens: 8192  # room for thinking
server:
  launch: true  # unless --server is given
  timeout: 3600
train:
  unroll: 4
