"""What is minimised, and the proof of how far a point is from the minimum."""
