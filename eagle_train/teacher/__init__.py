"""Replies and states from the target: in this process, or through vLLM."""
