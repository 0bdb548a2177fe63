"""Tools for tensors and modules that the other parts share."""
