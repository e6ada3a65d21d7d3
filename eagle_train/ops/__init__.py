"""Attention, loss and sampling kernels. Each fast one stands beside a plain reference."""
