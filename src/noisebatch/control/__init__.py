"""Readings in, the next batch size out. Plain numbers and explicit state, free of torch."""
