"""Networks whose sizes follow the data."""
