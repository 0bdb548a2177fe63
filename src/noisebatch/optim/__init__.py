"""Optimizers, usable in any PyTorch loop."""
