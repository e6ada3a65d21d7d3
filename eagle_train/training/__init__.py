"""Training, for a head of any kind: the optimizer, the loop, its ranks and its checkpoints."""
