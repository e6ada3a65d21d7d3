"""The target: its spec, its three tensors, its tokenizer, and the model itself where it fits."""
