"""Publish a head on the Hugging Face Hub."""
