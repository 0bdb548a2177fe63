"""Larger steps out of someone else's batches, in any framework."""
