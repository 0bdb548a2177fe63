"""The meter: watch each pass of a step, then read the step."""

import logging
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from noisebatch.errors import InputError, one_of, whole_from
from noisebatch.noise.calibration import Calibration
from noisebatch.noise.engines import ENGINES
from noisebatch.noise.engines.one_pass import OnePass
from noisebatch.noise.engines.watched_pass import WatchedPass
from noisebatch.noise.layout.discovery import Planner
from noisebatch.noise.reading import Reading
from noisebatch.noise.rules.normalization import couples_examples
from noisebatch.noise.tally import Sums, Tally
from noisebatch.tensors.device import Scale, unscaled
from noisebatch.tensors.norms import norm, row_norms, stack_or_zeros, widen
from noisebatch.tensors.partition import Partition
from noisebatch.tensors.private import check_private_names
from noisebatch.tensors.ranks import ALONE, Ranks
from noisebatch.tensors.sandbox import Losses

log = logging.getLogger("noisebatch")


@dataclass(eq=False)
class NoiseMeter:
    """Measures the noise in whatever gradient its caller computes.

    >>> model, meter, x = nn.Linear(3, 1), NoiseMeter(16), torch.randn(64, 3)
    >>> with meter.watch(model, x, lambda x: iter([model(x).square().mean()])) as begin_backward:
    ...     loss = model(x).square().mean()
    ...     begin_backward()
    ...     loss.backward()
    >>> meter.read().micro_batches
    4

    Args:
        micro_batch: examples in a micro-batch; 1 gives per-example statistics.
        engine: `one_pass` takes shares from the backward pass; `loop` replays the loss on each
            micro-batch; `auto` replays it only for the parameters that `one_pass` would refuse.
        per_layer: also give each layer's reading.
        halve: measure a batch that is too small for two micro-batches in halves.
    """

    micro_batch: int = 16
    engine: str = "auto"
    per_layer: bool = False
    halve: bool = True

    def __post_init__(self) -> None:
        whole_from(1).check(micro_batch=self.micro_batch)
        one_of(*ENGINES).check(engine=self.engine)
        check_private_names()
        self.calibration, self.planner = Calibration(), Planner()
        self.replayed: set[str] = set()  # the parameters that one pass could not measure
        self._tally: Tally | None = None
        self._norms: tuple[Tensor, Tensor] | None = None  # of the mean and the reported gradient
        self._trained: dict[Tensor, str] = {}
        self._calibrating = False

    @contextmanager
    def watch(
        self,
        model: nn.Module,
        batch: Any,
        losses: Losses,
        *,
        among: Collection[Tensor] | None = None,
        alone: bool = True,
        several_losses: bool = False,
        example_weights: Tensor | None = None,
        batch_axis: int | None = None,
        scale: Scale = 1.0,
    ) -> Iterator[Callable[..., None]]:
        """Split one pass into micro-batches, and add it to the step.

        Gives `begin_backward(fraction=1, coefficient=fraction)`. Call it just before
        backpropagating `coefficient` times the mean loss of this `fraction` of the step. A pass
        that does not call it, or that raises, does not count.

        Args:
            losses: computes the same losses again, to find the example axis and for replays.
            among: the parameters that are optimized, if not all that require a gradient.
            alone: this pass is the whole step.
            several_losses: more than one backward call will follow `begin_backward`.
            example_weights: each example's weight in the loss, for a variance weighted alike.
            batch_axis: the batch's example axis, if it is known.
            scale: the loss scale, which `losses` includes.
        """
        parameters = self._find_parameters(model, among)
        plan = self.planner.plan_for(model, batch, losses, batch_axis)
        examples, coupled = plan.batch.count(batch), couples_examples(model)
        split = Partition(examples, self.micro_batch_for(examples, alone, coupled))
        self._calibrating = coupled and len(split) > 1
        if self._calibrating:
            self.calibration.compare(model, parameters, losses, batch, examples, scale)
        given = None if example_weights is None else _summed_weights(example_weights, split)
        taps = plan if plan.tappable and self.engine != "loop" else None
        with closing(OnePass(model, parameters, split, taps, several_losses)) as listener:
            seen = WatchedPass(model, parameters, batch, losses, plan.batch, split, listener, given)
            yield seen.begin_backward
        if seen.factors is not None:
            if listener.plan_is_stale:
                self.planner.mark_stale()
            self._announce_replay([n for p, n in self._trained.items() if p in listener.missed])
            tally = seen.tally(*seen.factors)
            tally = Tally(unscaled(tally.squares, scale**2), tally.totals)
            self._tally = tally if self._tally is None else tally + self._tally

    def read(
        self,
        scale: Scale = 1,
        population: int | None = None,
        ranks: Ranks = ALONE,
        summed: bool = False,
    ) -> Reading | None:
        """End the step, while `.grad` is the weighted mean of its passes. None if it had none.

        Args:
            scale: the loss scale that `.grad` still carries.
            population: the data set's size, if batches are drawn from it without replacement.
            ranks: the processes whose passes make up the step. All of them must call this.
            summed: `.grad` is instead the weighted sum of a rank's passes, averaged over ranks.
        """
        self.record_gradient(scale)
        if self._tally is None or self._norms is None:
            return None
        own, common = self._tally, [*self._norms, self.calibration.pending(self._norms[0])]
        squares, totals, *norms, paired = ranks.pool([own.squares, own.totals], common)
        counts, micro_batches, examples = totals[0], round(totals[1]), round(totals[2])
        weight = totals[3] if totals[3] > 0 else math.nan
        divisor = weight / ranks.count if summed else 1
        mean, reported = ([(n / divisor) * (n / divisor) for n in column] for column in norms)
        squares = [square * counts / weight**2 for square in squares]
        sums = Sums(squares, mean, reported, micro_batches, examples, population)
        everything, ratio = range(len(squares)), 1.0
        if self._calibrating:
            uncorrected = sums.reading(everything).example_variance
            self.calibration.observe(uncorrected, paired[0], list(self._trained), examples)
            ratio = self.calibration.ratio
        layers = _slots_by_layer(self._trained.values()) if self.per_layer else {}
        self.discard()
        by_layer = {name: sums.reading(slots, ratio) for name, slots in layers.items()}
        return replace(sums.reading(everything, ratio), layers=by_layer)

    def record_gradient(self, scale: Scale, reported: Mapping[Tensor, Tensor] = {}) -> None:
        """Look at `.grad` now, for a caller that will change it before `read`.

        `reported` takes its place in `grad_norm`: it may hold terms that all examples have in
        common, such as a penalty, which add nothing to the variance.
        """
        if self._tally is None or self._norms is not None or not self._trained:
            return
        mean = self._norms_of([p.grad for p in self._trained], scale)
        whole = [reported.get(p, p.grad) for p in self._trained]
        self._norms = mean, (self._norms_of(whole, scale) if reported else mean)
        if self._calibrating:
            self.calibration.keep_gradient(list(self._trained), scale)

    def take_gradients(self, model: nn.Module, rows: Mapping[Tensor, Tensor], size: int) -> None:
        """In place of watching: take the stacked micro-batch gradients of `size` examples."""
        norms = torch.stack([row_norms(rows[p]) for p in self._find_parameters(model, rows.keys())])
        count = norms.shape[1]
        self._tally = Tally.of(norms / count, [1 / count] * count, size, 1.0)

    def discard(self) -> None:
        """Forget the step in progress."""
        self._tally, self._norms, self._trained, self._calibrating = None, None, {}, False

    def micro_batch_for(self, examples: int, alone: bool = True, coupled: bool = False) -> int:
        if not alone:
            # Separate passes are independent even under BatchNorm, so they need no calibration.
            return examples if coupled else min(self.micro_batch, examples)
        if self.halve and examples < 2 * self.micro_batch:
            return min(self.micro_batch, math.ceil(examples / 2))
        return min(self.micro_batch, examples)

    def for_rehearsal(self) -> "NoiseMeter":
        """A meter for a tiny batch. This one keeps what it learns of the model's layers."""
        twin = NoiseMeter(2, self.engine)
        twin.planner, twin.replayed = self.planner, self.replayed
        return twin

    def state_dict(self) -> dict[str, Any]:
        """It includes the sums of a step that is not over."""
        tally = None if self._tally is None else vars(self._tally)
        return {"calibration": self.calibration.state_dict(), "tally": tally}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.calibration.load_state_dict(state["calibration"])
        self._tally = None if state["tally"] is None else Tally(**state["tally"])

    def _find_parameters(self, model: nn.Module, among: Collection[Tensor] | None) -> list[Tensor]:
        if not self._trained:
            trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
            if among is not None:
                wanted = set(among)
                trained = {name: p for name, p in trained.items() if p in wanted}
            if not trained:
                raise InputError("the model has no parameter that requires a gradient")
            if any(hasattr(parameter, "device_mesh") for parameter in trained.values()):
                raise InputError("a sharded model cannot be measured; use one device or DDP")
            self._trained = {parameter: name for name, parameter in trained.items()}
        return list(self._trained)

    def _announce_replay(self, names: list[str]) -> None:
        new = [name for name in names if name not in self.replayed]
        if new and self.engine == "one_pass":
            raise InputError(f"engine one_pass cannot measure {', '.join(new)}; use engine auto")
        self.replayed.update(new)
        if new and self.engine == "auto":
            log.warning(
                "noisebatch measures these parameters by running the loss again on each "
                "micro-batch, which is slower (every=n measures less often): %s",
                ", ".join(new),
            )

    def _norms_of(self, gradients: list[Tensor | None], scale: Scale) -> Tensor:
        norms = [None if each is None else norm(each) for each in gradients]
        return unscaled(stack_or_zeros(norms, next(iter(self._trained))), scale)


def _summed_weights(example_weights: Tensor, split: Partition) -> Tensor:
    if (shape := tuple(example_weights.shape)) != (split.examples,):
        raise InputError(f"weights must have shape ({split.examples},), one each; got {shape}")
    return split.stack(widen(example_weights)[:, None]).sum(1)


def _slots_by_layer(names: Iterable[str]) -> dict[str, list[int]]:
    slots = defaultdict(list)
    for slot, name in enumerate(names):
        slots[name.rpartition(".")[0] or name].append(slot)
    return slots
