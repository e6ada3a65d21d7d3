"""The draft network, its rope and vocabulary, and the counting of accepted drafts. Needs only torch."""
