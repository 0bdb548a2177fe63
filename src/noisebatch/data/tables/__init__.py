"""From the cells of a table to inputs and targets."""
