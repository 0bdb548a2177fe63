"""The meter: watches the passes that make up one step, then gives their reading."""

import logging
import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from noisebatch.errors import InputError
from noisebatch.noise.calibration import Calibration
from noisebatch.noise.one_pass import OnePass
from noisebatch.noise.probe import Planner
from noisebatch.noise.reading import Reading
from noisebatch.noise.rules.normalization import uses_batch_statistics
from noisebatch.noise.tally import Tally, reading_from_sums
from noisebatch.noise.watch import WatchedPass, group_weights
from noisebatch.tensors.groups import Groups
from noisebatch.tensors.norms import norm, row_norms, stack_or_zeros
from noisebatch.tensors.sandbox import Losses

log = logging.getLogger("noisebatch")

ENGINES = ("auto", "one_pass", "loop")


class NoiseMeter:
    """Measures the noise in whatever gradient its caller computes.

    For each batch, or chunk of one: `start`, compute the loss, `see_loss`, backpropagate,
    `finish`. Then `read`, while `.grad` holds the sum of those passes and nothing else.

    Args:
        micro_batch: examples in a micro-batch; 1 gives per-example statistics.
        engine: `one_pass` takes shares from the backward pass and replays the loss only for
            parameters that have no rule; `loop` replays it for all; `auto` takes the fastest.
        per_layer: also give each layer's reading.

    Attributes:
        halve: measure a batch that is too small for two micro-batches in halves.
    """

    def __init__(
        self, micro_batch: int = 16, engine: str = "auto", per_layer: bool = False
    ) -> None:
        if not isinstance(micro_batch, int) or micro_batch < 1:
            raise InputError(f"micro_batch must be a whole number of at least 1, not {micro_batch}")
        if engine not in ENGINES:
            raise InputError(f"engine must be one of {', '.join(ENGINES)}, not {engine!r}")
        self.micro_batch, self.engine = micro_batch, engine
        self.per_layer, self.halve = per_layer, True
        self.calibration = Calibration()
        self.replayed: set[str] = set()  # the parameters that one pass could not measure
        self.planner = Planner()
        self._pass: WatchedPass | None = None
        self.reset()

    @property
    def watching(self) -> bool:
        return self._pass is not None

    def abandon_pass(self) -> None:
        """Leave the model as it was, after a pass that never reached `finish`."""
        if self._pass is not None:
            self._pass.listener.close()
        self._pass = None

    def reset(self) -> None:
        """Forget the step in progress."""
        self.abandon_pass()
        self._tally: Tally | None = None
        self._names: list[str] = []
        self._parameters: list[Tensor] = []
        self._settled_norms: Tensor | None = None
        self._final_norms: Tensor | None = None
        self._calibrating = self._pooled = False

    def start(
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
        scale: Tensor | float = 1.0,
    ) -> None:
        """Begin to watch one pass.

        Args:
            losses: computes the same losses again, for probes and replays.
            among: the parameters that are optimized, if not all that require a gradient.
            alone: this pass is the whole step.
            example_weights: each example's weight in the loss, if the loss does not show them.
            batch_axis: the batch's example axis, if it is known.
            scale: the loss scale, which `losses` includes.
        """
        self._find_parameters(model, among)
        plan = self.planner.plan_for(model, batch, losses, batch_axis)
        examples = plan.batch.count(batch)
        coupled = any(map(uses_batch_statistics, model.modules()))
        groups = Groups(examples, self.group_size(examples, alone, coupled))
        self._calibrating = coupled and len(groups) > 1
        if self._calibrating:
            self.calibration.compare(model, self._parameters, losses, batch, examples, scale)
        given = None if example_weights is None else group_weights(example_weights, groups)
        taps = plan if plan.tappable and self.engine != "loop" else None
        listener = OnePass(model, self._parameters, groups, taps, several_losses)
        self._pass = WatchedPass(
            model, self._parameters, batch, losses, plan, groups, listener, scale, given
        )

    def _find_parameters(self, model: nn.Module, among: Collection[Tensor] | None) -> None:
        if not self._parameters:
            trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
            if among is not None:
                wanted = set(among)
                trained = {name: p for name, p in trained.items() if p in wanted}
            if not trained:
                raise InputError("the model has no parameter that requires a gradient")
            self._names, self._parameters = list(trained), list(trained.values())

    def take_gradients(
        self, model: nn.Module, rows: Mapping[Tensor, Tensor], examples: int
    ) -> None:
        """In place of watching: take each micro-batch's gradient. `.grad` must be their mean."""
        self._find_parameters(model, rows.keys())
        norms = torch.stack([row_norms(rows[parameter]) for parameter in self._parameters])
        count = norms.shape[1]
        self._tally = Tally.of(norms / count, [1 / count] * count, examples)

    def see_loss(self, loss: Tensor) -> None:
        """Call with the loss, just before it is backpropagated."""
        assert self._pass is not None
        self._pass.see_loss(loss)

    def finish(self, weight: Tensor | float = 1.0) -> None:
        """End a pass that backpropagated `weight` times its mean loss."""
        assert self._pass is not None
        watched, self._pass = self._pass, None
        tally = watched.tally(weight)
        self.planner.stale |= watched.listener.plan_is_stale
        self._announce(self._names[slot] for slot in watched.missed_slots)
        self._tally = tally if self._tally is None else tally + self._tally

    def normalize(self) -> None:
        """Call after dividing `.grad` by the passes' total weight."""
        if self._tally is not None:
            self._tally = self._tally.normalized()

    def pool(self, factor: float) -> None:
        """Call on every rank, once `.grad` is `factor` times the sum of the ranks' gradients."""
        if self._tally is not None:
            self._tally, self._pooled = self._tally.pooled(factor), True

    def open_tally(self) -> dict[str, Any] | None:
        """The sums of a step that is not over, for a checkpoint."""
        return None if self._tally is None else vars(self._tally)

    def reopen_tally(self, sums: dict[str, Any] | None) -> None:
        self._tally = None if sums is None else Tally(**sums)

    def settle(self, scale: Tensor | float = 1.0) -> None:
        """Call before adding a term that is common to all micro-batches, such as a penalty."""
        if self._tally is not None and self._settled_norms is None:
            self._settled_norms = self._norms([p.grad for p in self._parameters], scale)
            if self._calibrating:
                self.calibration.keep_gradient(self._parameters, self._tally.weight * scale)

    def conclude(self, gradients: Mapping[Tensor, Tensor], scale: Tensor | float = 1.0) -> None:
        """Take `grad_norm` from these gradients, and from `.grad` as it is now for the rest."""
        if self._tally is not None and self._final_norms is None:
            self.settle(scale)
            whole = [gradients.get(p, p.grad) for p in self._parameters]
            self._final_norms = self._norms(whole, scale)

    def read(
        self,
        scale: Tensor | float = 1.0,
        population: int | None = None,
    ) -> Reading | None:
        """End the step. This is the one place that waits for a GPU.

        Args:
            scale: the loss scale that `.grad` still carries.
            population: the data set's size, if batches are drawn from it without replacement.
        """
        if (tally := self._tally) is None or not self._parameters:
            return None
        if self._settled_norms is not None:
            self.conclude({}, scale)
        self.settle(scale)
        settled = self._settled_norms
        assert settled is not None
        final = settled if self._final_norms is None else self._final_norms
        paired = [self.calibration.pending(final)] * self._calibrating
        sums = torch.cat([tally.totals, tally.squares, settled, final, *paired])
        if self._pooled:  # a last digit that differed could make ranks choose different batches
            torch.distributed.broadcast(sums, 0)
        values = sums.tolist()
        (weight, micro_batches, examples), count = values[:3], len(final)

        def reading(slots: Sequence[int], calibration: float) -> Reading:
            squares = sum(values[3 + slot] for slot in slots)
            sum_square, final_square = (
                sum(values[start + slot] * values[start + slot] for slot in slots)
                for start in (3 + count, 3 + 2 * count)
            )
            mean_square = final_square / weight**2 if weight > 0 else math.nan
            return reading_from_sums(
                squares=squares,
                sum_square=sum_square,
                weight=weight,
                mean_square=mean_square,
                micro_batches=round(micro_batches),
                examples=round(examples),
                population=population,
                calibration=calibration,
            )

        ratio = 1.0
        if self._calibrating:
            uncorrected = reading(range(count), ratio).example_variance
            self.calibration.observe(uncorrected, values[-1], self._parameters, round(examples))
            ratio = self.calibration.ratio
        result = reading(range(count), ratio)
        if self.per_layer:
            layers = _slots_by_layer(self._names).items()
            result = replace(result, layers={name: reading(slots, ratio) for name, slots in layers})
        self.reset()
        return result

    def group_size(self, examples: int, alone: bool, coupled: bool) -> int:
        if not alone:
            # Separate passes are independent even under BatchNorm, so they need no calibration.
            return examples if coupled else min(self.micro_batch, examples)
        if self.halve and examples < 2 * self.micro_batch:
            return min(self.micro_batch, -(-examples // 2))
        return min(self.micro_batch, examples)

    def _announce(self, names: Iterable[str]) -> None:
        new = [name for name in names if name not in self.replayed]
        self.replayed.update(new)
        if new and self.engine != "loop":
            log.warning(
                "noisebatch measures these parameters by running the loss again on each "
                "micro-batch, which is slower (every=n measures less often): %s",
                ", ".join(new),
            )

    def _norms(self, gradients: list[Tensor | None], scale: Tensor | float) -> Tensor:
        norms = stack_or_zeros(
            [None if each is None else norm(each) for each in gradients], self._parameters[0]
        )
        return norms / scale if isinstance(scale, Tensor) or scale != 1 else norms


def _slots_by_layer(names: Sequence[str]) -> dict[str, list[int]]:
    slots = defaultdict(list)
    for slot, name in enumerate(names):
        slots[name.rpartition(".")[0] or name].append(slot)
    return slots
