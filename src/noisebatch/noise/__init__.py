"""Gradients in, a noise reading out."""
