"""Each step's learning rate."""
