"""The solver `auto`: Newton's method, after whichever opening spares the most of its steps."""

from collections.abc import Iterator
from itertools import islice

import numpy as np

from noisebatch.linear.first_order.dual_ascent import dual_ascent, stiffness
from noisebatch.linear.newton.line_search import ROUNDING, newton
from noisebatch.linear.numerics.factoring import factoring_cost
from noisebatch.linear.objective.goal import Goal
from noisebatch.linear.objective.losses import SQUARES
from noisebatch.linear.objective.penalty import Penalty
from noisebatch.linear.objective.problem import Point, Problem
from noisebatch.theory.step_sizes import LOSS_CURVATURE

# Rough nanoseconds, as in `Rows`: what Python adds to a call, and a dual step on one output.
CALL_COST, DUAL_STEP_COST = 1e5, 35
SMALL_COST = 2e6  # up to here, Newton's far closer answer is worth any difference
MAX_DUAL_PASSES, WIDE_DUAL_PASSES = 100, 20
SAMPLE_SHARE, LEAST_SAMPLE, SAMPLES_PER_FEATURE = 1 / 8, 1500, 10
SAMPLE_STEPS, SAMPLE_GAIN = 12, 0.01


def automatic(point: Point, goal: Goal) -> Iterator[Point]:
    """Dual ascent often reaches the goal alone. A warm start needs no opening."""
    problem, start = point.problem, point
    if not start.weights[:-1].any():
        opening = dual_ascent(start, goal) if _dual_pays(problem) else _from_sample(start)
        for following in opening:
            if following.objective <= point.objective * (1 + ROUNDING):
                yield (point := following)
    yield from newton(point)


def _dual_pays(problem: Problem) -> bool:
    """Its passes grow with the stiffness, unless the rows are too few to hinder one another."""
    if not (problem.penalty.smooth and problem.penalty.l2):
        return False
    rows, outputs = problem.rows, problem.outputs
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
    """Where rows are plenty, a sample's rough minimum. A quadratic has no steps to spare."""
    problem, rows = start.problem, start.problem.rows
    count = int(SAMPLE_SHARE * rows.examples)
    if problem.loss.code == SQUARES or count < LEAST_SAMPLE + SAMPLES_PER_FEATURE * rows.features:
        return
    # One fixed seed, so that a default fit can be repeated.
    chosen = ((np.arange(count) + np.random.default_rng(0).random(count)) / SAMPLE_SHARE).astype(
        int
    )
    # At the same C, a rare feature's weight does not grow from its few examples in the sample.
    penalty = Penalty(problem.penalty.l2 / SAMPLE_SHARE, *problem.penalty[1:])
    sample = problem.among(chosen, penalty)
    point = sample.at(start.weights)
    for following in islice(automatic(point, Goal(SAMPLE_GAIN)), SAMPLE_STEPS):
        last, point = point, following
        if last.objective - point.objective < SAMPLE_GAIN * point.objective:
            break
    problem.count(sample.evaluations)
    yield problem.at(point.weights)
