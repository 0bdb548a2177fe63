"""Data sets, the resizable stream of batches, and the DataModule."""
