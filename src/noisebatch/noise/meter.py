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
from noisebatch.noise.inventory import Inventory, trained_parameters
from noisebatch.noise.layout.planner import Planner
from noisebatch.noise.reading import Reading
from noisebatch.noise.succession import flat_gradient, miniature_gradient
from noisebatch.noise.tally import Sums, Tally
from noisebatch.tensors.device import Scale, on_host, unscaled
from noisebatch.tensors.norms import norms_of, row_norms, shrunk
from noisebatch.tensors.partition import Partition
from noisebatch.tensors.private import check_private_names
from noisebatch.tensors.ranks import ALONE, Pool, sharded_norms
from noisebatch.tensors.sandbox import Losses

log = logging.getLogger("noisebatch")
NAMES_SHOWN = 8


@dataclass(eq=False)
class NoiseMeter:
    """Measures the noise in whatever gradient its caller computes.

    >>> model, meter, x = nn.Linear(3, 1), NoiseMeter(16), torch.randn(64, 3)
    >>> with meter.watch(model, x) as begin_backward:
    ...     loss = model(x).square().mean()
    ...     begin_backward(loss)
    ...     loss.backward()
    >>> meter.read().micro_batches
    4

    Args:
        micro_batch: examples in a micro-batch; 1 gives per-example statistics.
        engine: `auto` takes shares from the backward pass, and estimates what it cannot read;
            `one_pass` refuses that; `loop` runs the loss again on each micro-batch.
        per_layer: also give each layer's reading.
        halve: measure a batch that is too small for two micro-batches in halves.
        suspicious: test whether the examples of a batch are independent.
    """

    micro_batch: int = 16
    engine: str = "auto"
    per_layer: bool = False
    halve: bool = True
    suspicious: bool = True

    def __post_init__(self) -> None:
        whole_from(1).check(micro_batch=self.micro_batch)
        one_of(*ENGINES).check(engine=self.engine)
        check_private_names()
        self.calibration, self.planner = Calibration(self.suspicious), Planner()
        self.unread: set[str] = set()  # the parameters whose shares have been missing
        self._inventory: Inventory | None = None
        self._repeated: set[Tensor] = set()
        self._penalized: set[Tensor] = set()
        self._tally: Tally | None = None
        self._norms: list[Tensor] = []  # of the mean and the reported gradient
        self._miniatures: list[Tensor] = []
        self._is_one_pass = False

    @contextmanager
    def watch(
        self,
        model: nn.Module,
        batch: Any,
        losses: Losses | None = None,
        *,
        among: Collection[Tensor] | None = None,
        alone: bool = True,
        several_losses: bool = False,
        example_weights: Tensor | None = None,
        batch_axis: int | None = None,
    ) -> Iterator[Callable[..., None]]:
        """Split one pass into micro-batches, and add it to the step.

        Gives `begin_backward(loss, fraction=1, coefficient=fraction, scale=1)`. Call it just
        before backpropagating `loss`, which is `coefficient` times the mean loss of this `fraction`
        of the step, times `scale`. A pass that does not call it, or raises, does not count.

        Args:
            losses: computes the same losses again, scaled alike. Only the loop engine calls it.
            among: the parameters that are optimized, if not all that require a gradient.
            alone: this pass is the whole step.
            several_losses: more than one backward call will follow `begin_backward`.
            example_weights: each example's weight in the loss, for a variance weighted alike.
            batch_axis: the batch's example axis, if it is known.
        """
        inventory, planner = self.meet(model, among), self.planner
        form, counts = planner.readings_of(batch, batch_axis)
        coupled = inventory.has_batch_statistics or planner.mixes_examples
        # Whole passes are independent whatever the loss, and need no taps.
        is_apart = inventory.is_compiled or inventory.is_sharded or self.calibration.found_coupled
        is_whole = not alone and (coupled or is_apart)

        def micro_batch_for(examples: int) -> int:
            return examples if is_whole else self.micro_batch_for(examples, alone)

        layout, examples = next(iter(counts.items()))
        split, replayed = Partition(examples, micro_batch_for(examples)), None
        if self.engine == "loop" and losses is not None and not inventory.is_sharded:
            replayed = layout.take(batch, slice(None)), losses
        is_unsure = len(set(counts.values())) > 1 or (replayed and not planner.has_searched)
        seeks_axis = bool(is_unsure) and not is_whole
        tapping = (seeks_axis or (len(split) > 1 and not replayed)) and not inventory.is_sharded
        repeated = set(inventory.parameters) if several_losses else self._repeated
        with closing(OnePass(model, inventory, planner, split, tapping, repeated)) as listener:
            found = form, counts, micro_batch_for, replayed, example_weights
            seen = WatchedPass(model, inventory, planner, listener, *found)
            yield seen.begin_backward
        if seen.loss is not None:
            coupled |= listener.interceptor.met_batch_statistics or planner.mixes_examples
            self._penalized |= listener.penalized
            self._add(seen.tally(coupled), alone and not repeated)

    def read(
        self,
        scale: Scale = 1,
        population: int | None = None,
        ranks: Pool = ALONE,
        summed: bool = False,
        examples: int | None = None,
    ) -> Reading | None:
        """End any step, while `.grad` is the weighted mean of its passes. None if none was watched.

        Args:
            scale: the loss scale that `.grad` still carries.
            population: the data set's size, if batches are drawn from it without replacement.
            ranks: the processes whose passes make up the step. All of them must call this.
            summed: `.grad` is instead the weighted sum of a rank's passes, averaged over ranks.
            examples: the size of a step that was not watched, if it is not that of the last.
        """
        if self._inventory is None or not self._inventory.parameters:
            return None
        parameters = self._inventory.parameters
        self.record_gradient(scale)
        if self._tally is None:
            self.calibration.follow(self._flat_gradients, scale, examples)
            self.discard()
            return None
        tally, names = self._tally, list(self._inventory.names.values())
        # Steps on several ranks are never followed, and every rank must send as many numbers.
        lengths = [each.to(tally.squares) for each in self.calibration.awaited if ranks.count == 1]
        squares, totals, *rest = ranks.pool([tally.squares, tally.totals], self._norms + lengths)
        norms = rest[: len(self._norms)]
        self.calibration.receive(rest[len(norms) :])
        penalized = {slot for slot, each in enumerate(parameters) if each in self._penalized}
        sums = Sums.of(squares, totals, norms, 1 / ranks.count if summed else None, penalized)
        *_, weight, loss, coupled_passes = totals
        variances = None
        if sums.micro_batches > 1:
            # A batch of all examples is the same each time, so successive ones show no noise.
            can_vary = sums.passes > 1 or sums.examples < (population or math.inf)
            coupled = can_vary and coupled_passes > 0
            variances = self.calibration.variances(sums, coupled, self._flat_gradients, scale)
        self.discard()
        self._announce([names[slot] for slot in sorted(sums.unread)])
        layers = _slots_by_layer(names) if self.per_layer else {}
        by_layer = {name: sums.reading(variances, s, population) for name, s in layers.items()}
        reading = sums.reading(variances, range(len(names)), population)
        return replace(reading, layers=by_layer, loss=loss / (weight or math.nan))

    def record_gradient(self, scale: Scale, reported: Mapping[Tensor, Tensor] = {}) -> None:
        """Look at `.grad` now, for a caller that will change it before `read`.

        `reported` takes its place in `grad_norm`: it may hold terms that all examples have in
        common, such as a penalty, which add nothing to the variance.
        """
        if self._tally is None or self._norms or self._inventory is None:
            return
        parameters = self._inventory.parameters
        gradients = [] if self._is_one_pass else [p.grad for p in parameters]
        # A lone pass's gradient was seen before any hook could change `.grad`.
        mean = self._norms_of(gradients, scale) if gradients else self._tally.totals[:0]
        whole = [reported.get(p, p.grad) for p in parameters] if reported else []
        self._norms = [mean, self._norms_of(whole, scale) if whole else mean]

    def keep_gradient(self, scale: Scale, is_first: bool) -> None:
        """After each pass, for a caller that cannot tell when `.grad` is about to change.

        Args:
            is_first: the step has had no other pass, so it may be compared with its neighbours.
        """
        self._norms, self._miniatures = [], []
        self.record_gradient(scale)
        is_wanted = self.calibration.is_following if self._tally is None else is_first
        if is_wanted and self._inventory is not None:
            self._miniatures = list(map(miniature_gradient, self._inventory.parameters))

    def _flat_gradients(self) -> list[Tensor]:
        assert self._inventory is not None
        return self._miniatures or list(map(flat_gradient, self._inventory.parameters))

    def take_gradients(self, model: nn.Module, rows: Mapping[Tensor, Tensor], size: int) -> None:
        """In place of watching: take the stacked micro-batch gradients of `size` examples."""
        parameters = self.meet(model, rows.keys()).parameters
        norms = torch.stack([row_norms(rows[p]) for p in parameters])
        count, squares = norms.shape[1], norms.square().mean(1).repeat(3)
        self._tally = Tally.of(squares, 1, count, count, size, 1, math.nan, 0)

    @property
    def tally(self) -> Tally | None:
        """That of the step so far."""
        return self._tally

    def discard(self, back_to: Tally | None = None) -> None:
        """Forget the step in progress, or what it has gained since an earlier tally."""
        self._tally, self._norms, self._miniatures, self._is_one_pass = back_to, [], [], False

    def micro_batch_for(self, examples: int, alone: bool = True) -> int:
        if alone and self.halve and examples < 2 * self.micro_batch:
            return min(self.micro_batch, math.ceil(examples / 2))
        return min(self.micro_batch, examples)

    def for_rehearsal(self) -> NoiseMeter:
        """A meter for a tiny batch. This one keeps what it learns of the model."""
        twin = NoiseMeter(2, self.engine)
        twin.planner, twin.unread, twin._repeated = self.planner, self.unread, self._repeated
        return twin

    def state_dict(self) -> dict[str, Any]:
        """It includes the sums of a step that is not over."""
        tally = None if self._tally is None else vars(self._tally)
        return {"calibration": self.calibration.state_dict(), "tally": tally}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.calibration.load_state_dict(state["calibration"])
        self.discard()
        self._tally = None if state["tally"] is None else Tally(**state["tally"])

    def _add(self, tally: Tally, is_whole_step: bool) -> None:
        self._is_one_pass = is_whole_step and self._tally is None
        self._tally = tally if self._tally is None else tally + self._tally

    def meet(self, model: nn.Module, among: Collection[Tensor] | None = None) -> Inventory:
        """Take stock of the model, as `watch` does. After a resume, unwatched steps need it."""
        if self._inventory is None or self._tally is None:
            trained = trained_parameters(model, among)
            if self._inventory is None or not self._inventory.serves(trained):
                if self._inventory is not None and self._inventory.names.keys().isdisjoint(trained):
                    self.planner = Planner()  # it is another model
                self._inventory = Inventory(model, trained)
        return self._inventory

    def _announce(self, unread: list[str]) -> None:
        if not (new := [name for name in unread if name not in self.unread]):
            return
        listed = ", ".join(new[:NAMES_SHOWN])
        listed += f" and {len(new) - NAMES_SHOWN} more" if len(new) > NAMES_SHOWN else ""
        if self.engine == "one_pass":
            raise InputError(f"engine one_pass cannot measure {listed}; use engine auto")
        self.unread.update(new)
        log.warning(
            "noisebatch cannot split these gradients into micro-batches, and takes their noise "
            "from whole passes or steps: %s",
            listed,
        )

    def _norms_of(self, gradients: list[Tensor | None], scale: Scale) -> Tensor:
        assert self._inventory is not None and self._tally is not None
        if self._inventory.is_sharded:
            pairs = zip(self._inventory.parameters, gradients, strict=True)
            norms = sharded_norms([p.detach() * 0 if g is None else g for p, g in pairs])
        else:
            sizes = [None if each is None else _for_foreach(each) for each in gradients]
            norms = norms_of(sizes, self._inventory.parameters[0])
        return unscaled(norms, scale)


def _for_foreach(gradient: Tensor) -> Tensor:
    """An accelerator's kernel for many norms is accurate at any size."""
    is_fit = not (on_host(gradient) or gradient.is_sparse) and gradient.element_size() >= 4
    return gradient if is_fit else shrunk(gradient)


def _slots_by_layer(names: Iterable[str]) -> dict[str, list[int]]:
    slots = defaultdict(list)
    for slot, name in enumerate(names):
        slots[name.rpartition(".")[0] or name].append(slot)
    return slots
