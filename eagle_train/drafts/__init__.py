"""Heads of every kind. `base` and `interface` say what a kind supplies, `kinds` lists them, and each has a folder."""
