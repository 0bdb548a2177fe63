"""Run a solver until its certificate is small enough."""

import math
import time
from collections.abc import Callable, Iterator
from itertools import chain, islice
from typing import NamedTuple

import numpy as np

from noisebatch.errors import InputError
from noisebatch.linear.automatic import automatic
from noisebatch.linear.compiling import Floats
from noisebatch.linear.first_order import tuned
from noisebatch.linear.newton.line_search import newton
from noisebatch.linear.objective.duality_gap import lower_bound, scaled_gradient
from noisebatch.linear.objective.penalty import inner
from noisebatch.linear.objective.problem import Point, Problem

Seed = Callable[[], np.random.Generator]
SOLVERS: dict[str, Callable[[Point, Seed], Iterator[Point]]] = {
    "auto": lambda start, _: automatic(start),
    "newton": lambda start, _: newton(start),
    "saga": lambda start, seed: tuned.variance_reduced(start, seed(), renew=True),
    "svrg": lambda start, seed: tuned.variance_reduced(start, seed(), renew=False),
    "katyusha": lambda start, seed: tuned.katyusha(start, seed()),
    "sgd": lambda start, seed: tuned.sgd(start, seed()),
    "gd": lambda start, _: tuned.full_gradient(start, extrapolate=False),
    "fista": lambda start, _: tuned.full_gradient(start, extrapolate=True),
}
SECOND_ORDER = ("auto", "newton")
NEWTON_PATIENCE = 8  # steps without a better objective or gap, after which only rounding is left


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


def solve(
    problem: Problem,
    solver: str,
    start: Floats,
    goal: float,
    max_iter: int,
    seed: Seed,
    callback: Callable[[Record], object] | None = None,
    unit: float = 1.0,
) -> Solution:
    """Stop at a gap of `goal`. `unit` is the objective's natural size."""
    began, point = time.perf_counter(), problem.at(start)
    points = chain([point], islice(SOLVERS[solver](point, seed), max_iter))
    history: list[Record] = []
    bound, lowest, closest, idle = 0.0, math.inf, math.inf, 0
    for iteration, point in enumerate(points):
        objective = point.objective
        if not math.isfinite(objective + inner(point.gradient, point.gradient)):
            raise InputError("the objective overflowed; scale the features and the targets down")
        if problem.penalty.l1 or problem.penalty.l2:
            bound = max(bound, lower_bound(point))
            gap = max(objective - bound, 0.0)
        else:
            gap = min(objective, scaled_gradient(point) * math.sqrt(unit))
        seconds = time.perf_counter() - began
        history.append(Record(iteration, problem.evaluations, seconds, objective, gap))
        if callback is not None:
            callback(history[-1])
        idle = 0 if objective < lowest or gap < closest else idle + 1
        lowest, closest = min(lowest, objective), min(closest, gap)
        # Zero weights can be within the gap under a strong penalty, but they rank nothing.
        started = iteration or start[:-1].any() or not (gap and point.gradient[:-1].any())
        if (gap <= goal and started) or (solver in SECOND_ORDER and idle > NEWTON_PATIENCE):
            break
    return Solution(point.weights, history)
