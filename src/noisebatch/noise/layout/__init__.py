"""Which rows of a batch or a layer belong to which example."""
