"""A batch that follows the noise in any loop, from one line."""

import math
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any
from weakref import WeakValueDictionary

from torch import nn
from torch.optim import Optimizer

from noisebatch.errors import InputError
from noisebatch.integrations.adapting.adapter import Adapter, Adapting, refuse_closures
from noisebatch.integrations.loaders import batch_size_of, population_of
from noisebatch.integrations.loop.held_steps import HeldSteps
from noisebatch.integrations.loop.hooks import innermost
from noisebatch.integrations.loop.watch import Monitor

# By the optimizer's `id`. Its hooks keep each alive for as long as it lives itself.
_OPEN: WeakValueDictionary[int, AdaptedLoader] = WeakValueDictionary()


class AdaptedLoader(Adapting, Monitor):
    """What `adapt` returns: a monitor, and an iterable over the loader's batches."""

    def __init__(
        self, model: nn.Module, optimizer: Optimizer, loader: Iterable[Any], options: dict[str, Any]
    ) -> None:
        self.options, own = options, dict(options)
        population = own.pop("dataset_size", None) or population_of(loader)
        tensorboard, self._optimizer = own.pop("tensorboard", None), innermost(optimizer)
        refuse_closures(self._optimizer)
        super().__init__(Adapter(**own), model, optimizer, population, tensorboard)
        self._held_steps = HeldSteps(self.watcher, self._hooks, optimizer)
        self._device = next(model.parameters()).device
        self._is_in_window = False

    def use(self, loader: Iterable[Any], schedulers: Sequence[Any]) -> None:
        self._loader, self._schedulers = loader, schedulers
        self.watcher.joiner.attach(loader, self._device)

    @property
    def steps(self) -> int:
        """The steps that the loop would have taken by now on its own batches."""
        return self.watcher.windows

    def __len__(self) -> int:
        """The loader's. There are fewer turns once batches are joined."""
        return len(self._loader)  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[Any]:
        adapter, more, pending = self.watcher, iter(self._loader), deque[Any]()
        left, earlier = _length_of(self._loader), None
        while True:
            self._hooks.rest()
            self._set_up()
            try:
                batch, joined = adapter.joiner.take(pending, more, adapter.joinable())
            except StopIteration:
                return
            if math.isinf(left := left - joined) and not pending:
                pending.extend(islice(more, 1))
            # A loop that accumulates may never step on a short last window.
            is_last = left < 2 * adapter.passes - 1 or (math.isinf(left) and not pending)
            self._begin_turn(joined, is_last)
            counts, rates = self._counts(), self._rates()
            if earlier is not None and earlier[0] == counts and earlier[1] != rates:
                self._hesitate("the rate changes within an epoch")
            earlier = counts, rates
            yield batch
            for scheduler, *steps in zip(self._schedulers, counts, self._counts(), strict=True):
                for _ in range(joined - 1 if len(set(steps)) > 1 else 0):
                    scheduler.step()

    def close(self) -> None:
        self._held_steps.close()
        _OPEN.pop(id(self._optimizer), None)
        super().close()

    def _set_up(self) -> None:
        """The first reading shows the loop's batch, with its accumulation and its ranks."""
        adapter, size = self.watcher, batch_size_of(self._loader)
        if adapter.start:
            self._hooks.attach()
            if size and (before := adapter.setup[0]) and size != before:
                adapter.set_up([size], max(adapter.start * size // before, 1))
        elif self.reading is not None:
            adapter.set_up([size], self.reading.batch_size)
        groups = self._optimizer.param_groups
        if not self._schedulers and any("initial_lr" in group for group in groups):
            self._hesitate("the optimizer has a scheduler")

    def _hesitate(self, obstacle: str) -> None:
        """A schedule that counts turns would fall behind if batches were joined."""
        self.watcher.joiner.hesitate(f"{obstacle}; give adapt the scheduler")

    def _begin_turn(self, joined: int, must_step: bool) -> None:
        if self._is_in_window and self.watcher.passes > 1:
            return
        if self._is_in_window and self.watcher.start:  # a scaler has skipped the step, or the loop
            self.watcher.discard_window()
        if self.watcher.start:
            self.watcher.begin_window(joined, must_step)
        self._is_in_window = True

    def _report(self, figures: dict[str, float]) -> None:
        self._is_in_window = False
        super()._report(figures)

    def _rates(self) -> list[Any]:
        return [float(group.get("lr") or 0) for group in self._optimizer.param_groups]

    def _counts(self) -> list[int]:
        """How often each scheduler has stepped. Accelerate wraps them."""
        return [getattr(each, "scheduler", each).last_epoch for each in self._schedulers]


def _length_of(loader: Any) -> float:
    with suppress(TypeError):
        return len(loader)
    return math.inf


def adapt(
    model: nn.Module,
    optimizer: Optimizer,
    loader: Iterable[Any],
    *,
    scheduler: Any = None,
    **options: Any,
) -> AdaptedLoader:
    """Iterate over `loader` with a batch that grows with the noise, and a rate that follows it.

    A turn of the loop may get several batches joined, or its `optimizer.step()` may be held back.
    Called again for the same optimizer, as in a loop over epochs, it goes on where it was.

    Args:
        scheduler: yours, or a list of them. One that the loop steps in each turn is stepped for
            each joined batch too. A schedule that is not given keeps batches from being joined.
        options: as for `AdaptiveBatch` and `watch`.
    """
    schedulers = scheduler if isinstance(scheduler, list | tuple) else [scheduler]
    if (adapted := _OPEN.get(key := id(innermost(optimizer)))) is None:
        adapted = _OPEN[key] = AdaptedLoader(model, optimizer, loader, options)
    elif options != adapted.options:
        raise InputError("this optimizer is adapted with other options; close that first")
    adapted.use(loader, [each for each in schedulers if each is not None])
    return adapted
