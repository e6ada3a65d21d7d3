"""A run: its folder, its settings, and what is finished."""
