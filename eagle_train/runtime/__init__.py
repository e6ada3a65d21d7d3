"""Lossless speculative decoding with an exported head."""
