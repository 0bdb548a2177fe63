"""Files as they are stored. Free of torch."""
