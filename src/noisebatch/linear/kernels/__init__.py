"""How kernels are compiled, and the products with the data matrix."""
