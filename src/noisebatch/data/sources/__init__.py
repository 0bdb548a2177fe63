"""One module for each option of the `data` group."""
