"""Block drafts, DFlash and DSpark, which propose all of a round's tokens in one forward pass."""
