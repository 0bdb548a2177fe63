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
from noisebatch.integrations.loop.schedules import Schedules
from noisebatch.integrations.loop.watch import Monitor

ROUND_COUNT = 100  # a turn never passes over a multiple of so many steps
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
        super().__init__(
            Adapter(**own, shows_gradients=True), model, optimizer, population, tensorboard
        )
        self._held_steps = HeldSteps(self.watcher, self._hooks, optimizer)
        self._device = next(model.parameters()).device
        self._schedules = Schedules(self._optimizer)
        self._is_in_window = self._is_used_up = False
        self._turn: tuple[int, float] | None = None  # batches joined and left, until its pass

    def use(self, loader: Iterable[Any], schedulers: Sequence[Any]) -> None:
        if loader is not self:  # it may be given back each epoch
            self._loader = loader
        self._schedules.use(schedulers)
        self.watcher.joiner.attach(self._loader, self._device)

    @property
    def steps(self) -> int:
        """The steps that the loop would have taken by now on its own batches."""
        return self.watcher.windows

    def __len__(self) -> int:
        """The loader's. There are fewer turns once batches are joined."""
        return len(self._loader)  # type: ignore[arg-type]

    def __getattr__(self, name: str) -> Any:
        """`dataset`, `sampler` and the like are the loader's."""
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._loader, name)

    def __iter__(self) -> Iterator[Any]:
        adapter, more, pending = self.watcher, iter(self._loader), deque[Any]()
        left, self._turn, self._is_used_up = _length_of(self._loader), None, False
        self._set_up()
        self._schedules.begin_epoch()
        while True:
            self._hooks.rest_if_idle()
            try:
                batch, joined = adapter.take(pending, more, self._room())
            except StopIteration:
                self._is_used_up = True  # a loop that reads ahead still has a batch
                return
            if math.isinf(left := left - joined) and not pending:
                pending.extend(islice(more, 1))
            self._turn = joined, (left if pending or math.isfinite(left) else 0)
            if obstacle := self._schedules.begin_turn():
                adapter.joiner.hesitate(f"{obstacle}; give adapt the scheduler")
            yield batch
            self._schedules.end_turn(joined)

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

    def _room(self) -> int:
        if self._is_in_window:  # the loop accumulates, or has skipped a step
            return 1
        if self._turn is not None:
            self.watcher.joiner.stop("the loop reads ahead, or passes over batches")
        return ROUND_COUNT - self.steps % ROUND_COUNT

    def _before_pass(self) -> None:
        joined, left = self._turn or (1, 0 if self._is_used_up else math.inf)
        if self.watcher.start and not self._is_in_window:
            # A loop that accumulates may never step on a short last window.
            self.watcher.begin_window(joined, must_step=left < 2 * self.watcher.passes - 1)
        elif self.watcher.start and self._turn is not None:
            self.watcher.continue_window(must_step=left <= 0)
        self._turn, self._is_in_window = None, True

    def _report(self, figures: dict[str, float]) -> None:
        self._is_in_window = False
        super()._report(figures)
        self._set_up()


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
