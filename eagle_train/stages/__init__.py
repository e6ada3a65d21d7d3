"""The stages of `distill`. Each takes a run, and leaves its output in the run's folder."""
