"""Readings that are made up, and the sizes that a controller answers them with."""

import math

from noisebatch import Reading
from noisebatch.control import Decider


def reading(variance, signal):
    variance, signal = float(variance), float(signal)
    return Reading(math.sqrt(abs(signal)), variance, variance, signal, 64, 4)


def sizes(controller, readings):
    """A step takes as long as 100 examples, and its own."""
    decider, chosen = Decider(controller), []
    for each in readings:
        decider.update(each, lambda _: 1 + decider.batch_size / 100)
        chosen.append(decider.batch_size)
    return chosen
