"""Newton's method, with and without an L1 term."""
