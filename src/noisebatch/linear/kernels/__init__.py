"""Products with the data matrix, and the machine instructions that they use."""
