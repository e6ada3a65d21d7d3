"""EAGLE-3: a decoder layer that drafts one token at a time, on the target's states and then on its own."""
