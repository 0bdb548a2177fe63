"""The one-pass engine: every micro-batch's squared share, out of the ordinary backward pass."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial

from torch import Tensor, nn

from noisebatch.noise.engines.taps import Tap, tapped
from noisebatch.noise.layout.axes import RowLayout
from noisebatch.noise.layout.discovery import Plan
from noisebatch.noise.rules.base import LayerCall
from noisebatch.noise.shares import Shares, Stacked, norms_of_sum
from noisebatch.tensors.norms import squared_norm
from noisebatch.tensors.partition import Partition

_ANY_ROWS = RowLayout(0, "outer")


class OnePass:
    """Listens to the forward and backward passes over one batch.

    Each parameter's gradient is checked to have come from taps alone. A parameter that fails the
    check lands in `missed`, to be measured by replay. With one micro-batch no tap is needed.

    Args:
        plan: where each layer's examples lie, or None to tap nothing.
        several_losses: more than one backward pass will add to the same shares.
    """

    def __init__(
        self,
        model: nn.Module,
        parameters: Sequence[Tensor],
        micro_batches: Partition,
        plan: Plan | None,
        several_losses: bool,
    ) -> None:
        self._listening = False  # gradients that the loss takes for its own use do not count
        self.norms: dict[Tensor, Tensor] = {}
        self.missed: set[Tensor] = set()
        self.plan_is_stale = False
        # ‖gradient‖² of the missed parameters, where a single backward call gave all of it.
        self.missed_squares: dict[Tensor, Tensor] = {}
        self._micro_batches, self._several_losses = micro_batches, several_losses
        self._layouts, self._reused = (plan.rows, plan.reused) if plan else ({}, frozenset())
        self._shares: defaultdict[Tensor, list[Shares]] = defaultdict(list)
        self._stand_ins: dict[Tensor, Tensor] = {}
        self._from_taps: dict[Tensor, Tensor] = {}
        self._seen: set[Tensor] = set()
        self._parameters = set(parameters)
        self._undo = ExitStack()
        for parameter in parameters:
            self._undo.callback(parameter.register_hook(partial(self._arrive, parameter)).remove)
        if plan is not None and len(micro_batches) > 1:
            self._undo.enter_context(tapped(model, self))

    def listen(self) -> None:
        """Call just before the backward pass."""
        self._listening = True

    def close(self) -> None:
        self._undo.close()
        self._stand_ins.clear()
        for parameter in list(self._shares):
            self._take_norms(parameter)

    def formed_shares(self, parameter: Tensor) -> Tensor:
        """All shares, stacked. They are kept until `close` if there are `several_losses`."""
        count = len(self._micro_batches)
        parts = [part.block(slice(0, count)) for part in self._shares.pop(parameter, ())]
        first, *others = parts or [parameter.new_zeros(count, *parameter.shape)]
        return sum(others, first).to(parameter.dtype)

    def stand_in(self, tap: Tap, parameter: Tensor) -> Tensor:
        """Where several taps share a parameter, an alias of it collects their sum."""
        if tap.name not in self._reused:
            return parameter
        if parameter not in self._stand_ins:
            alias = self._stand_ins[parameter] = parameter.view_as(parameter)
            alias.register_hook(partial(self._from_taps.__setitem__, parameter))
        return self._stand_ins[parameter]

    def gradients(self, tap: Tap, inputs: Tensor, output_grads: Tensor) -> list[Tensor]:
        micro_batches, row_dims = self._micro_batches, len(tap.row_shape)
        layout = self._layouts.get(tap.key)
        if layout is None or not layout.fits(tap.row_shape, micro_batches.examples):
            # The gradient is still needed, so treat all rows as one example.
            self.plan_is_stale |= tap.key not in self._layouts
            self.missed.update(tap.parameters.values())
            micro_batches, layout, row_dims = Partition(1, 1), _ANY_ROWS, row_dims + 1
            inputs, output_grads = inputs[None], output_grads[None]
        call = LayerCall(
            tap.layer,
            layout.arrange(inputs, row_dims, micro_batches.examples),
            layout.arrange(output_grads, row_dims, micro_batches.examples),
            micro_batches,
            tap.kept,
            tap.feeds_batch_norm,
        )
        gradients = []
        for slot, parameter in tap.parameters.items():
            shares = tap.rule.weight(call) if slot == "weight" else tap.rule.bias(call)
            gradients.append(total := shares.total().to(parameter.dtype))
            if tap.name not in self._reused:
                self.plan_is_stale |= parameter in self._from_taps
                # While it is held here, autograd cannot add another gradient to it in place.
                self._from_taps[parameter] = total
            if self._listening and parameter in self._parameters:
                self._shares[parameter].append(shares)
        return gradients

    def _arrive(self, parameter: Tensor, gradient: Tensor | None) -> None:
        """Autograd has summed all that this backward call gives to the parameter."""
        from_taps = self._from_taps.pop(parameter, None)
        if gradient is None or not self._listening:
            return
        if len(self._micro_batches) == 1:
            # The gradient may become `.grad`, which the next backward call adds to in place.
            whole = gradient.to_dense().clone() if self._several_losses else gradient.to_dense()
            self._shares[parameter].append(Stacked(whole[None]))
        elif from_taps is None or gradient.is_sparse or from_taps.data_ptr() != gradient.data_ptr():
            self.missed.add(parameter)
        if self._several_losses:
            return
        if parameter in self._seen:  # reentrant checkpointing runs backward calls of its own
            self.missed.add(parameter)
            self.missed_squares.pop(parameter, None)
        elif parameter in self.missed:
            self.missed_squares[parameter] = squared_norm(gradient)
        self._seen.add(parameter)
        self._take_norms(parameter)

    def _take_norms(self, parameter: Tensor) -> None:
        parts = self._shares.pop(parameter, None)
        if parts and parameter not in self.missed:
            self.norms[parameter] = norms_of_sum(parts, len(self._micro_batches), parameter.numel())
