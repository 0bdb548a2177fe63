"""The methods exactly as published, on a given order of examples and with given steps.

Nothing here is tuned, preconditioned or stopped. Each method starts at `start`, and yields its
output after each stretch of `orders`. `problem.evaluations` counts the gradients so far.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from scipy import sparse

from noisebatch.errors import InputError
from noisebatch.linear.compiling import Floats, Integers
from noisebatch.linear.first_order.methods import FullGradient, Katyusha, TableMethod
from noisebatch.linear.objective.losses import Loss
from noisebatch.linear.objective.penalty import Penalty
from noisebatch.linear.objective.problem import Point, Problem
from noisebatch.linear.objective.rows import rows_of
from noisebatch.theory.step_sizes import katyusha_constants


def origin(
    matrix: Any, loss: Loss, l2: float = 0.0, l1: float = 0.0, intercept: bool = False
) -> Point:
    """The point w = 0 of the mean loss plus the penalty. `matrix` is C-ordered, or sorted CSR."""
    examples = len(loss.targets)
    if matrix.shape[0] != examples:
        raise InputError(f"there are {matrix.shape[0]} rows and {examples} targets")
    fractions = np.full(examples, 1 / examples)
    problem = Problem(rows_of(matrix), loss, Penalty.of(l2, l1), fractions, intercept)
    return problem.at(problem.zeros())


def saga(start: Point, orders: Iterable[Integers], rate: float) -> Iterator[Point]:
    """The table starts at zero."""
    problem = start.problem
    method = TableMethod(problem, start.weights, renew=True)
    for order in orders:
        method.run(*_plain(problem, order, rate))
        yield problem.at(method.x.copy())


def svrg(start: Point, orders: Iterable[Integers], rate: float) -> Iterator[Point]:
    """Each order is a round, whose last iterate is the next snapshot."""
    problem, point = start.problem, start
    method = TableMethod(problem, start.weights, renew=False)
    for order in orders:
        method.snapshot(point)
        method.run(*_plain(problem, order, rate))
        yield (point := problem.at(method.x))


def katyusha(
    start: Point, orders: Iterable[Integers], smoothness: float, convexity: float
) -> Iterator[Point]:
    """Each order is a round. A convexity of 0 gives the form that needs none."""
    problem, point = start.problem, start
    method = Katyusha(problem, start.weights)
    for number, order in enumerate(orders):
        tau, alpha = katyusha_constants(smoothness, convexity, len(order), number)
        plain = _plain(problem, order, 1 / (3 * smoothness))
        yield (point := problem.at(method.run_round(point, *plain, tau, alpha * convexity)))


def sgd(start: Point, order: Integers, rates: Floats | float) -> tuple[Point, Point]:
    """The last iterate, and the mean of the iterates. Each step may have its own rate."""
    problem = start.problem
    if sparse.issparse(problem.rows.matrix):
        raise InputError("a running mean touches every weight at every step; pass dense rows")
    method = TableMethod(problem, start.weights, renew=False)
    total = np.zeros(start.weights.T.shape)
    method.run(*_plain(problem, order, 1.0), np.full(len(order), rates, dtype=np.float64), total)
    return problem.at(method.x), problem.at(np.ascontiguousarray(total.T) / len(order))


def full_gradient(start: Point, rate: float, extrapolate: bool) -> Iterator[Point]:
    """Gradient descent, or FISTA. It yields after every step, without end."""
    method, steps = FullGradient(start, extrapolate), _steps(start.problem, rate)
    while True:
        yield method.step(steps)


def _steps(problem: Problem, rate: float) -> Floats:
    return np.append(np.full(problem.rows.features, float(rate)), rate * problem.intercept)


def _plain(problem: Problem, order: Integers, rate: float) -> tuple[Integers, Floats, Floats]:
    """The order, one step for all features, and no importance weights."""
    order, examples = np.array(order, dtype=np.intp), problem.rows.examples
    if len(order) and not 0 <= order.min() <= order.max() < examples:
        raise InputError(f"an order must name examples from 0 to {examples - 1}")
    return order, _steps(problem, rate), np.ones(examples)
