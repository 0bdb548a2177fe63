"""Several ranks: starting them, joining those of another launcher, and adding their gradients."""
