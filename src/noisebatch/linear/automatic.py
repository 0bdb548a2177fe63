"""The solver `auto`: Newton's method, after some passes of SAGA where those pay."""

import math
from collections.abc import Iterator
from itertools import islice

import numpy as np

from noisebatch.linear.factoring import factoring_cost
from noisebatch.linear.first_order import variance_reduced
from noisebatch.linear.losses import SQUARES
from noisebatch.linear.newton import newton
from noisebatch.linear.problem import Point, Problem

SMALL_COST = 3e6  # nanoseconds
PASS_COST = 10  # of SAGA, in products with the data
MAX_PASSES, SLOW = 6, 0.6


def automatic(point: Point) -> Iterator[Point]:
    """SAGA's gains shrink quickly from pass to pass while κ is not far above n. When they no longer
    do, or the optimum is near, Newton's steps are the cheaper ones."""
    if _saga_pays(point.problem) and not point.weights[:-1].any():
        # One fixed seed, so that a default fit can be repeated.
        passes, gain = variance_reduced(point, np.random.default_rng(0), renew=True), math.inf
        for following in islice(passes, MAX_PASSES):
            earlier_gain, gain = gain, point.objective - following.objective
            yield (point := following)
            if gain >= SLOW * earlier_gain:
                break
    yield from newton(point)


def _saga_pays(problem: Problem) -> bool:
    """SAGA spares the first Newton steps. A quadratic has none to spare, L1 keeps them small, and
    few features or short rows make a whole Hessian cheaper than a pass."""
    if problem.loss.code == SQUARES or not problem.penalty.smooth:
        return False
    rows, outputs = problem.rows, problem.outputs
    hessian = outputs * (rows.gram_cost(rows.features) + factoring_cost(rows.features))
    return hessian > SMALL_COST + PASS_COST * rows.product_cost(outputs)
