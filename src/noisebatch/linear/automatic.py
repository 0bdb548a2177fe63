"""The solver `auto`: Newton's method, after whichever opening spares the most of its steps."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

import numpy as np

from noisebatch.linear.first_order.dual_ascent import dual_ascent, stiffness
from noisebatch.linear.newton.line_search import ROUNDING, newton
from noisebatch.linear.numerics.factoring import factoring_cost
from noisebatch.linear.objective.goal import Goal
from noisebatch.linear.objective.losses import SQUARES
from noisebatch.linear.objective.penalty import Penalty
from noisebatch.linear.objective.problem import Point, Problem
from noisebatch.linear.objective.rows import SparseRows
from noisebatch.theory.step_sizes import LOSS_CURVATURE

# Rough nanoseconds, as in `Rows`: what Python adds to a call, and a dual step on one output.
CALL_COST, DUAL_STEP_COST = 1e5, 35
SMALL_COST = 2e6  # up to here, Newton's far closer answer is worth any difference
MAX_DUAL_PASSES, WIDE_DUAL_PASSES, TALL = 100, 20, 2
SAMPLE_SHARE, LEAST_SAMPLE, SAMPLES_PER_FEATURE = 1 / 8, 1500, 10
FAINT, FAINTEST = 0.003, 1e-8  # an L1 term beside the least that keeps every weight at zero
STRONGER = 10
OPENING_STEPS, SAMPLE_GAIN, STRONGER_GAIN = 12, 0.01, 1e-4


def automatic(point: Point, goal: Goal) -> Iterator[Point]:
    """Dual ascent often reaches the goal alone. A warm start needs no opening."""
    if not point.weights[:-1].any():
        for following in _opening(point, goal):
            if following.objective <= point.objective * (1 + ROUNDING):
                yield (point := following)
    yield from newton(point)


def _opening(start: Point, goal: Goal) -> Iterator[Point]:
    if _dual_pays(start.problem):
        return dual_ascent(start, goal)
    if start.problem.loss.code == SQUARES:
        return _from_stronger_l1(start)
    return _from_sample(start)


def _dual_pays(problem: Problem) -> bool:
    """Its passes grow with the stiffness, unless the rows are too few to hinder one another."""
    if not (problem.penalty.smooth and problem.penalty.l2):
        return False
    rows, outputs = problem.rows, problem.outputs
    if isinstance(rows, SparseRows) and outputs == 1 and rows.examples > TALL * rows.features:
        return False  # conjugate gradients need as few passes here, and read the rows in order
    passes = 7 + 5 * LOSS_CURVATURE[problem.loss.name] * stiffness(problem)
    if rows.examples < rows.features / 2:
        passes = min(passes, WIDE_DUAL_PASSES)
    product = rows.product_cost(outputs)
    dual = passes * (2.5 * product + DUAL_STEP_COST * rows.examples * outputs + CALL_COST)
    hessian = outputs * (rows.gram_cost(rows.features) + factoring_cost(rows.features) + CALL_COST)
    steps = 1 if problem.loss.code == SQUARES else 5
    by_newton = steps * (hessian + 4 * product + 2 * CALL_COST)
    return passes <= MAX_DUAL_PASSES and dual + SMALL_COST < by_newton


def _from_sample(start: Point) -> Iterator[Point]:
    """Where rows are plenty, a sample's rough minimum."""
    problem, rows = start.problem, start.problem.rows
    count = int(SAMPLE_SHARE * rows.examples)
    if count < LEAST_SAMPLE + SAMPLES_PER_FEATURE * rows.features:
        return
    # One fixed seed, so that a default fit can be repeated.
    chosen = ((np.arange(count) + np.random.default_rng(0).random(count)) / SAMPLE_SHARE).astype(
        int
    )
    # At the same alpha, a rare feature's weight does not grow from its few examples in the sample.
    penalty = Penalty(problem.penalty.l2 / SAMPLE_SHARE, *problem.penalty[1:])
    yield _through(problem.among(chosen, penalty), start, SAMPLE_GAIN)


def _from_stronger_l1(start: Point) -> Iterator[Point]:
    """Under a faint L1 term, a wide problem takes on too many weights, and sheds them slowly."""
    problem, rows = start.problem, start.problem.rows
    l2, l1, l1_below = problem.penalty
    if rows.features <= rows.examples or not l1:
        return
    if l1 < FAINT * (emptying := np.abs(start.gradient[:-1]).max()):
        stronger = max(STRONGER * l1, FAINTEST * emptying)
        penalty = Penalty.of(l2, stronger, positive=l1_below > l1)
        yield _through(replace(problem, penalty=penalty, evaluations=0), start, STRONGER_GAIN)


def _through(easier: Problem, start: Point, least_gain: float) -> Point:
    """Go down an easier problem, until a step gains less than this share of its objective."""
    point = easier.at(start.weights)
    for following in islice(automatic(point, Goal(least_gain)), OPENING_STEPS):
        last, point = point, following
        if last.objective - point.objective < least_gain * point.objective:
            break
    start.problem.count(easier.evaluations)
    return start.problem.at(point.weights)
