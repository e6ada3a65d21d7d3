"""Replies and states on disk."""
