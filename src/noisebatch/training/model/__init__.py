"""The model of a run: building it, its modes, and its weights. Free of Lightning."""
