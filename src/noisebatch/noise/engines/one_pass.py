"""The one-pass engine: every micro-batch's squared share, out of the ordinary backward pass."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.utils.hooks import RemovableHandle

from noisebatch.errors import InputError
from noisebatch.noise.engines.carrying import Carrier
from noisebatch.noise.engines.interception import Interceptor
from noisebatch.noise.engines.ledger import Entry, of_whole, settle
from noisebatch.noise.engines.origins import Form
from noisebatch.noise.engines.sizes import Sizes
from noisebatch.noise.engines.taps import Tap
from noisebatch.noise.inventory import Inventory
from noisebatch.noise.layout.axes import Regular, RowLayout
from noisebatch.noise.layout.planner import Planner
from noisebatch.noise.recurrent.slices import Slicer
from noisebatch.noise.rules.base import Call
from noisebatch.noise.shares import Reduced
from noisebatch.noise.tally import MISMATCH
from noisebatch.tensors.device import full_precision
from noisebatch.tensors.graph import edge_of, nodes_behind
from noisebatch.tensors.norms import norm, widen
from noisebatch.tensors.partition import Partition
from noisebatch.tensors.private import compiler_is_loaded, unintercepted
from noisebatch.tensors.ranks import is_sharded

_EAGER_PASSES: set[object] = set()
_EAGER = ExitStack()


@contextmanager
def uncompiled() -> Iterator[None]:
    """Run compiled models eagerly: taps and slices would make them compile again.

    Two models' passes may end in any order, so they share one stance.
    """
    if not _EAGER_PASSES and compiler_is_loaded():
        _EAGER.enter_context(torch.compiler.set_stance("force_eager"))
    _EAGER_PASSES.add(own := object())
    try:
        yield
    finally:
        _EAGER_PASSES.remove(own)
        if not _EAGER_PASSES:
            _EAGER.close()


class OnePass:
    """Listens to the forward and backward passes over one batch.

    Attributes:
        sizes: of the gradients and the shares that have arrived.
        penalized: parameters whose gradient also has a part that all examples have in common.
        repeated: parameters that get their gradient in several pieces. The pass adds to it.
    """

    def __init__(
        self,
        model: nn.Module,
        inventory: Inventory,
        planner: Planner,
        split: Partition,
        tapping: bool,
        repeated: set[Tensor],
    ) -> None:
        self.split, self.repeated, self.is_tapping = split, repeated, tapping
        self.sizes = Sizes()
        self.penalized: set[Tensor] = set()
        self._inventory, self._planner, self._undo = inventory, planner, ExitStack()
        self._entries = defaultdict[Tensor, list[Entry]](list)
        self._hooks: list[RemovableHandle] = []
        self._pieces: dict[Tensor, Tensor] = {}
        self._taking_shares = False
        slicer = Slicer(split, self._take_reduced)
        self.interceptor = Interceptor(inventory, planner.layouts, self, slicer)
        if inventory.is_sharded and not inventory.is_gathered:
            inventory.await_gathering(model, self._undo)
        if tapping:
            self._undo.callback(slicer.close)
            self._undo.enter_context(uncompiled())
            self._undo.enter_context(self.interceptor)

    def listen(self, split: Partition, take_shares: bool, factors: Tensor | None = None) -> None:
        """Call just before the backward pass. Gradients that the loss took itself do not count.

        `factors` weight each micro-batch's share.
        """
        self._stop_listening()
        self.sizes = Sizes(factors)
        self.split, self._taking_shares, gathered = split, take_shares, self._inventory.gathered
        for parameter in self._inventory.parameters:
            if parameter.requires_grad and not is_lazy(parameter):  # the step may have frozen it
                receiver = gathered.get(parameter, parameter) if gathered else parameter
                self._hooks.append(receiver.register_hook(partial(self._arrive, parameter)))
        for penalty in self.interceptor.penalties:
            nodes = nodes_behind(edge_of(penalty)[0])
            self.penalized.update(node.variable for node in nodes if hasattr(node, "variable"))

    def close(self) -> None:
        self._undo.close()
        self._stop_listening()
        self._taking_shares = False
        self.interceptor.penalties.clear()
        self.interceptor.caches.clear()
        while self._pieces:
            self._settle(*self._pieces.popitem())
        self._entries.clear()

    def _stop_listening(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def formed_shares(self) -> dict[Tensor, Tensor] | None:
        """Each parameter's shares, stacked, where all are `repeated`. None if any is incomplete."""
        stacks, complete = {}, []
        for parameter in self._inventory.parameters:
            gradient = self._pieces.pop(parameter, None)
            if (stacked := self._formed(parameter, gradient)) is None:
                return None
            stacks[parameter] = stacked.to(parameter.dtype)
            if gradient is not None:
                complete.append(norm(stacked.sum(0) - gradient) <= MISMATCH * norm(stacked))
        return stacks if not complete or torch.stack(complete).all() else None

    def _formed(self, parameter: Tensor, gradient: Tensor | None) -> Tensor | None:
        count, entries = len(self.split), self._entries.pop(parameter, [])
        if gradient is None:
            return parameter.new_zeros(count, *parameter.shape)
        if count == 1:
            return gradient.to_dense()[None]
        if not entries or any(isinstance(entry.shares, Reduced) for entry in entries):
            return None
        first, *others = (of_whole(parameter, e).shares.block(slice(0, count)) for e in entries)
        return sum(others, widen(first))

    def hear(self, tap: Tap, inputs: Tensor | None, grads: Tensor) -> Mapping[str, Tensor]:
        layout, split, row_dims = self._layout_of(tap), self.split, len(tap.row_shape)
        counts = layout is not None
        if layout is None:
            if tap.rerun is None:
                return {}
            # The gradient is still needed, so take all rows as one example.
            layout, split = Regular(0, "outer"), Partition(1, 1)
            if not row_dims:
                inputs, grads, row_dims = None if inputs is None else inputs[None], grads[None], 1
        trained, is_read = self._inventory.names, lambda tap: self._layout_of(tap) is not None
        carriers = {n: Carrier(edge, tap.closed, trained, is_read) for n, edge in tap.edges.items()}
        wanted = {
            name: tap.arguments.get(name, grads)
            for name in tap.origins
            if tap.rerun or name not in carriers or carriers[name].parameters
        }
        if not wanted:
            return {}
        arguments = tap.arguments | {"input": inputs}
        call = Call(
            arguments, grads, row_dims, layout, tap.selection, split, tap.kept, tap.feeds_batch_norm
        )
        found, gradients = tap.rule.shares(call, wanted), {}
        for name, weight in wanted.items():
            if tap.rerun:
                gradients[name] = found[name].total().to(weight.dtype)
            if counts and name in carriers:
                for parameter, shares in carriers[name].carry(found[name], len(split)).items():
                    self._entries[parameter].append(Entry(Form.WHOLE, shares))
            elif counts:
                parameter, form = tap.origins[name]
                self._entries[parameter].append(Entry(form, found[name], gradients.get(name)))
        return gradients

    def _layout_of(self, tap: Tap) -> RowLayout | None:
        layout = self._planner.layouts.get(tap.key) if self._taking_shares else None
        if layout is None or layout.fits(tap.row_shape, self.split.examples, tap.selection):
            return layout
        self._planner.forget(tap.key)
        return None

    def _take_reduced(self, parameter: Tensor, norms: Tensor, total: Tensor) -> None:
        if self._taking_shares and len(norms) == len(self.split):
            self._entries[parameter].append(Entry(Form.WHOLE, Reduced(norms, total), total))

    def _arrive(self, parameter: Tensor, gradient: Tensor | None) -> None:
        if gradient is None:
            return
        if self._inventory.is_sharded and is_sharded(gradient):
            raise InputError("a tensor-parallel model cannot be measured; use DDP or FSDP2 alone")
        with unintercepted():
            gradient = gradient.detach() if gradient.requires_grad else gradient
            if self.repeated and parameter in self.repeated:
                earlier = self._pieces.get(parameter)
                piece = widen(gradient)
                self._pieces[parameter] = piece.clone() if earlier is None else earlier + piece
            elif parameter in self.sizes:  # a reentrant checkpoint runs backward calls of its own
                self.repeated.add(parameter)
                self.sizes.forget_shares(parameter)
            else:
                self._settle(parameter, gradient)

    def _settle(self, parameter: Tensor, gradient: Tensor) -> None:
        with full_precision(gradient):
            settle(
                parameter, self._entries.pop(parameter, []), gradient, len(self.split), self.sizes
            )
