"""Draw examples in proportion to their importance."""

import numpy as np

from noisebatch.linear.compiling import Floats, Integers


def evenly_spaced_counts(probabilities: Floats, draws: int, offset: float) -> Integers:
    """How often each example is drawn: its expected count, rounded up or down.

    The counts are unbiased for an offset that is uniform in [0, 1).
    """
    reached = (np.cumsum(probabilities) * draws + offset).astype(np.intp)
    return np.diff(reached, prepend=0)


def shuffled_pass(probabilities: Floats, random: np.random.Generator) -> Integers:
    """As many draws as there are examples. With equal probabilities, that is a permutation."""
    examples = len(probabilities)
    counts = evenly_spaced_counts(probabilities, examples, random.random())
    order = np.repeat(np.arange(examples), counts)
    random.shuffle(order)
    return order
