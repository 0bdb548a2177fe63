"""Remembers where a model's examples lie, and decides when to look again."""

import logging
from collections.abc import Hashable, Mapping
from typing import Any

from torch import Tensor, nn
from torch.autograd import set_detect_anomaly

from noisebatch.noise.layout.axes import BatchLayout, RowLayout
from noisebatch.noise.layout.discovery import Caches, Findings, discover
from noisebatch.tensors.nested import tensors_in
from noisebatch.tensors.random_streams import random_streams_restored
from noisebatch.tensors.sandbox import state_reset

log = logging.getLogger("noisebatch")
LONGEST_WAIT = 100  # passes between two searches


class Planner:
    """`layouts` is never changed in place: a pass must see one plan from beginning to end."""

    def __init__(self) -> None:
        self.layouts: Mapping[Hashable, RowLayout | None] = {}
        self.mixes_examples = self.has_searched = False
        # The layouts that a batch may still have, by its tensors' dimensions.
        self._batches: dict[tuple[int, ...], list[BatchLayout]] = {}
        self._wait = self._next_wait = 0

    def readings_of(self, batch: Any, axis: int | None) -> tuple[Any, dict[BatchLayout, int]]:
        """The batch's form, and the examples that it has under each layout still possible."""
        form = tuple(tensor.ndim for tensor in tensors_in(batch))
        layouts = self._batches.get(form) or BatchLayout.candidates(batch, axis)
        return form, {layout: layout.count(batch) for layout in layouts}

    def search(
        self, model: nn.Module, loss: Tensor, counts: list[int], caches: Caches
    ) -> int | None:
        """Find the layouts that are missing. Returns the number of examples, if it looked."""
        if self._wait and len(set(counts)) == 1:
            self._wait -= 1
            return None
        if not loss.isfinite():  # the search marks rows with NaN
            return None
        # Checkpoints run parts of the model again.
        with random_streams_restored(), state_reset(model), set_detect_anomaly(False):
            try:
                examples, found = discover(loss, counts, self.layouts.keys(), caches)
            except RuntimeError as error:  # training must go on; what stays unread is named
                log.warning("noisebatch could not find the example axis: %s", error)
                examples, found = counts[0], Findings()
        is_news = not found.layouts.keys() <= self.layouts.keys()
        self.layouts = {**found.layouts, **self.layouts}
        self.mixes_examples, self.has_searched = self.mixes_examples or found.objections > 0, True
        # A tap that no gradient reaches is looked for ever less often.
        self._wait = 0 if is_news else self._next_wait
        self._next_wait = min(2 * self._next_wait + 1, LONGEST_WAIT)
        return examples

    def settle(self, form: tuple[int, ...], layouts: list[BatchLayout]) -> None:
        self._batches[form] = layouts

    def forget(self, key: Hashable) -> None:
        """A layout has ceased to fit."""
        self.layouts = {each: layout for each, layout in self.layouts.items() if each != key}
