"""Step sizes that have a proof. Free of torch."""
