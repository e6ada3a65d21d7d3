"""The multi-token prediction (MTP) layer that ships in a target's checkpoint."""
