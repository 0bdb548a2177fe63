"""Run a solver until its certificate is small enough."""

import math
import time
from collections.abc import Callable, Iterator
from itertools import chain, islice
from typing import NamedTuple

import numpy as np

from noisebatch.linear.automatic import automatic
from noisebatch.linear.compiling import Floats
from noisebatch.linear.first_order import tuned
from noisebatch.linear.newton.line_search import newton
from noisebatch.linear.objective.goal import Goal
from noisebatch.linear.objective.problem import Point, Problem

Seed = Callable[[], np.random.Generator]
SOLVERS: dict[str, Callable[[Point, Goal, Seed], Iterator[Point]]] = {
    "auto": lambda start, goal, _: automatic(start, goal),
    "newton": lambda start, *_: newton(start),
    "saga": lambda start, _, seed: tuned.variance_reduced(start, seed(), renew=True),
    "svrg": lambda start, _, seed: tuned.variance_reduced(start, seed(), renew=False),
    "katyusha": lambda start, _, seed: tuned.katyusha(start, seed()),
    "sgd": lambda start, _, seed: tuned.sgd(start, seed()),
    "gd": lambda start, *_: tuned.full_gradient(start, extrapolate=False),
    "fista": lambda start, *_: tuned.full_gradient(start, extrapolate=True),
}
SECOND_ORDER = ("auto", "newton")
# Iterations without a better objective or shortfall, after which only rounding is left.
NEWTON_PATIENCE, PATIENCE, ROUNDING = 4, 30, 1e-15


class Record(NamedTuple):
    """One iteration. Number 0 is the start."""

    iteration: int
    grad_evals: int
    seconds: float
    objective: float
    gap: float


class Solution(NamedTuple):
    weights: Floats
    history: list[Record]
    cut_short: bool


def solve(
    problem: Problem,
    solver: str,
    start: Floats,
    goal: Goal,
    max_iter: int,
    seed: Seed,
    callback: Callable[[Record], object] | None = None,
) -> Solution:
    """Stop at the goal, at `max_iter`, or where only rounding is left."""
    began, point = time.perf_counter(), problem.at(start)
    points = chain([point], islice(SOLVERS[solver](point, goal, seed), max_iter))
    patience = NEWTON_PATIENCE if solver in SECOND_ORDER else PATIENCE
    history: list[Record] = []
    lowest, closest, idle = math.inf, math.inf, 0
    for iteration, point in enumerate(points):
        objective, (gap, shortfall) = point.objective, goal.assess(point)
        seconds = time.perf_counter() - began
        history.append(Record(iteration, problem.evaluations, seconds, objective, gap))
        if callback is not None:
            callback(history[-1])
        idle = 0 if objective < lowest * (1 - ROUNDING) or shortfall < closest else idle + 1
        lowest, closest = min(lowest, objective), min(closest, shortfall)
        # Zero weights can be within the gap under a strong penalty, but they rank nothing.
        done = shortfall <= 1 and (
            iteration or start[:-1].any() or not (gap and point.gradient[:-1].any())
        )
        proven = solver in SECOND_ORDER or gap <= goal.tol * goal.unit
        if done or (idle > patience and proven):
            return Solution(point.weights, history, False)
    return Solution(point.weights, history, iteration == max_iter)
