"""Draw examples in proportion to their importance."""

import numpy as np

from noisebatch.linear.compiling import Floats, Integers, kernel


def evenly_spaced(probabilities: Floats, draws: int, offset: float) -> Integers:
    """Ascending draws, in which each example comes its expected number of times, rounded.

    The counts are unbiased for an offset that is uniform in [0, 1).
    """
    drawn = np.zeros(draws + 1, np.intp)
    _draw(probabilities, offset, drawn)
    return drawn[:-1]


@kernel
def _draw(probabilities: Floats, offset: float, drawn: Integers) -> None:
    draws, reached = len(drawn) - 1, offset
    # Draw t is the number of examples that end at or before t. Counting needs no branch.
    for i in range(len(probabilities) - 1):
        reached += probabilities[i] * draws
        drawn[np.uintp(min(reached, draws))] += 1
    for t in range(1, draws):
        drawn[t] += drawn[t - 1]


@kernel
def _shuffle(order: Integers, uniforms: Floats) -> None:
    for t in range(len(order)):
        other = np.uintp(uniforms[t] * (t + 1))
        order[t], order[other] = order[other], order[t]


def shuffle(order: Integers, random: np.random.Generator) -> None:
    """In place, and in half the time of NumPy's."""
    _shuffle(order, random.random(len(order)))


def shuffled_epoch(probabilities: Floats, random: np.random.Generator) -> Integers:
    """As many draws as there are examples. With equal probabilities, that is a permutation."""
    order = evenly_spaced(probabilities, len(probabilities), random.random())
    shuffle(order, random)
    return order


def thinned(curvatures: Floats, draws: int) -> Floats:
    """Factors for about `draws` examples that stand in for all. The sharpest are all kept."""
    unit = curvatures.sum() / draws
    chances = np.minimum(curvatures / unit, 1)
    drawn = evenly_spaced(chances / chances.sum(), round(chances.sum()), 0.5)
    factors = np.zeros(len(curvatures))
    factors[drawn] = np.maximum(curvatures[drawn], unit)
    return factors
