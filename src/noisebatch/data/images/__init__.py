"""Decoding, caching, augmenting and normalising images."""
