"""What EAGLE-3 and MTP share: a head that makes its drafts one by one, each from its own last state."""
