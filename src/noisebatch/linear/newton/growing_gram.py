"""The Hessian of least squares on dense rows, among the features that have been asked for so far.

It does not depend on the weights, so a new working set costs only the entries of its newcomers.
"""

import numpy as np

from noisebatch.linear.compiling import Floats, Integers
from noisebatch.linear.kernels.dense_products import copy_columns
from noisebatch.linear.objective.problem import Problem


class GrowingGram:
    """Once it would hold more than `capacity` features, it starts afresh."""

    def __init__(self, problem: Problem, capacity: int) -> None:
        self._rows, self._roots = problem.rows, np.sqrt(problem.fractions)
        # The intercept's column comes first. The others take no memory until they are written.
        self._columns = np.empty((min(self._rows.features, capacity) + 1, len(self._roots)))
        self._columns[0] = self._roots
        self._places = np.append(np.full(self._rows.features, -1), 0)
        self._gram = problem.fractions.sum().reshape(1, 1)

    def among(self, features: Integers) -> Floats:
        """The intercept is the feature after the last."""
        if len(self._gram) + np.count_nonzero(self._places[features] < 0) > len(self._columns):
            self._places[:-1], self._gram = -1, self._gram[:1, :1]
        if len(new := features[self._places[features] < 0]):
            self._add(new)
        places = self._places[features]
        return self._gram.take(places, axis=0).take(places, axis=1)

    def margins(self, features: Integers, change: Floats) -> Floats:
        """By how much they move with the weights of the features last asked for."""
        placed = np.zeros(len(self._gram))
        placed[self._places[features]] = change
        return np.divide(placed @ self._columns[: len(placed)], self._roots)[:, None]

    def _add(self, features: Integers) -> None:
        first, last = len(self._gram), len(self._gram) + len(features)
        old, new = self._columns[:first], self._columns[first:last]
        copy_columns(self._rows.matrix, features, new)
        new *= self._roots
        across = new @ old.T
        self._gram = np.block([[self._gram, across.T], [across, new @ new.T]])
        self._places[features] = np.arange(first, last)
