"""Which rows of a batch, a layer or a loss belong to which example."""
