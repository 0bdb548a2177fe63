"""Linear systems and sampling, for the solvers of both orders."""
