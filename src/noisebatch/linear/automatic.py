"""The solver `auto`: Newton's method, after some epochs of SAGA where those pay."""

import math
from collections.abc import Iterator
from itertools import islice

import numpy as np

from noisebatch.linear.first_order.tuned import variance_reduced
from noisebatch.linear.newton.line_search import newton
from noisebatch.linear.numerics.factoring import factoring_cost
from noisebatch.linear.objective.losses import SQUARES
from noisebatch.linear.objective.problem import Point, Problem

SMALL_COST = 3e6  # nanoseconds
EPOCH_COST = 10  # of SAGA, in products with the data
MAX_EPOCHS, SLOW = 6, 0.6


def automatic(point: Point, goal) -> Iterator[Point]:
    """Take epochs of SAGA while their gains shrink quickly, which they do unless κ is far above n.

    When they no longer do, or the optimum is near, Newton's steps are the cheaper ones.
    """
    if _saga_pays(point.problem) and not point.weights[:-1].any():
        # One fixed seed, so that a default fit can be repeated.
        epochs, gain = variance_reduced(point, np.random.default_rng(0), renew=True), math.inf
        for following in islice(epochs, MAX_EPOCHS):
            earlier_gain, gain = gain, point.objective - following.objective
            yield (point := following)
            if gain >= SLOW * earlier_gain:
                break
    yield from newton(point, goal)


def _saga_pays(problem: Problem) -> bool:
    """SAGA spares the first Newton steps. A quadratic has none to spare, L1 keeps them small, and
    few features or short rows make a whole Hessian cheaper than an epoch."""
    if problem.loss.code == SQUARES or not problem.penalty.smooth:
        return False
    rows, outputs = problem.rows, problem.outputs
    hessian = outputs * (rows.gram_cost(rows.features) + factoring_cost(rows.features))
    return hessian > SMALL_COST + EPOCH_COST * rows.product_cost(outputs)
