"""Training: packing, the unrolled step, the optimizer, the loop and its checkpoints."""
