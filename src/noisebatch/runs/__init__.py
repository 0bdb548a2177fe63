"""Run folders, written and read. Free of torch."""
