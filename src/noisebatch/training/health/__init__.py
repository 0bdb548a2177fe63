"""Whether a run is going well, and what it does and says if not."""
