"""Which solver `auto` runs."""

from noisebatch.linear.problem import Problem


def choose_solver(problem: Problem) -> str:
    return "newton"
