"""Train an EAGLE-3 draft head on your own LLM traffic."""
