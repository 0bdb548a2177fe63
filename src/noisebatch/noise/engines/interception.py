"""Sees every operation of a forward pass, and picks those in which weights meet the examples."""

from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from noisebatch.noise.engines import operations as kinds
from noisebatch.noise.engines.origins import Origins
from noisebatch.noise.engines.tapping import Args, Tapper
from noisebatch.noise.engines.taps import Listener, tap_at
from noisebatch.noise.inventory import Inventory
from noisebatch.noise.layout.axes import Regular, RowLayout
from noisebatch.noise.recurrent.call import RECURRENT, RecurrentCall
from noisebatch.noise.recurrent.slices import Slicer
from noisebatch.noise.recurrent.unrolled import is_a_loop_anyway, unrolled
from noisebatch.noise.rules.base import Arguments
from noisebatch.tensors.graph import edge_of, kept_whole
from noisebatch.tensors.private import (
    Mode,
    body_of,
    dispatch_depth,
    is_transformed,
    selective_caches,
)

_WATCHED = kinds.CONSTANT_MAKERS | kinds.SELECTORS | kinds.OPENED | {functional.batch_norm}
_PLAIN_TYPES = frozenset([Tensor, nn.Parameter])


class Interceptor(Mode):
    """Open it around a forward pass and its backward pass.

    Attributes:
        penalties: weights that reach the loss by a sum, without meeting an example.
        caches: those of the selective checkpoints that it met, by `id`.
    """

    def __init__(
        self,
        inventory: Inventory,
        layouts: Mapping[Hashable, RowLayout | None],
        listener: Listener,
        slicer: Slicer,
    ) -> None:
        self._names, self._layouts, self._slicer = inventory.names, layouts, slicer
        self._origins = Origins(inventory.origins)
        self._known = self._origins.known
        self.tapper = Tapper(self._origins, inventory.names, layouts, listener)
        self.met_batch_statistics = False
        self.penalties: list[Tensor] = []
        self.caches: dict[int, dict[Any, Any]] = {}

    def __torch_function__(self, func: Any, types: Any, args: Args = (), kwargs: Any = None) -> Any:
        kwargs, known = kwargs or {}, self._known
        if dispatch_depth():
            self.caches.update((id(cache), cache) for cache in selective_caches())
        if func in _WATCHED:
            return self._watch(func, args, kwargs)
        for value in (*args, *kwargs.values()) if kwargs else args:
            if id(value) in known or (
                type(value) in (list, tuple) and not known.keys().isdisjoint(map(id, value))
            ):
                if func in kinds.QUESTIONS:
                    break
                return self._meet(func, args, kwargs)
        return func(*args, **kwargs)

    def _watch(self, func: Any, args: Args, kwargs: Arguments) -> Any:
        if func in kinds.OPENED:
            with self:
                return body_of(func)(*args, **kwargs)
        if func in kinds.CONSTANT_MAKERS:
            self._origins.note(result := func(*args, **kwargs))
            return result
        if func is functional.batch_norm and kwargs["training"] and id(args[0]) not in self._known:
            self.met_batch_statistics = True
            if (source := tap_at(args[0].grad_fn)) is not None:
                source.note_batch_norm()
        if func is functional.batch_norm or not args or id(args[0]) in self._known:
            return self._meet(func, args, kwargs)
        result = func(*args, **kwargs)
        self.tapper.note_index(*args, result=result)
        return result

    def _meet(self, func: Any, args: Args, kwargs: Arguments) -> Any:
        """Run an operation that has a weight or a constant among its operands."""
        origins, known = self._origins, self._known
        operands = [args[0]] if func in kinds.LIKE_ANOTHER else _tensors([*args, *kwargs.values()])
        weights = [each for each in operands if known.get(id(each))]
        alone = known.keys() >= set(map(id, operands))
        is_learning = bool(weights) and torch.is_grad_enabled()
        if not (is_learning and _are_plain(operands)):
            result = func(*args, **kwargs)
            if alone and not is_learning:
                origins.note(result)
        elif (result := self.tapper.by_rule(func, args, kwargs, alone)) is not None:
            return result
        elif alone:
            with kept_whole():
                result = func(*args, **kwargs)
            # Without a result, a weight was assigned into a constant.
            origins.note(args[0] if result is None else result, weights[0], func in kinds.CASTS)
        elif func in kinds.ELEMENTWISE:
            shape, fixed = _broadcast_shape(operands), int(func in kinds.IN_PLACE)
            if not shape and func in kinds.SUMS:
                self.penalties += weights
            result = self._expanded(func, args, kwargs, shape, fixed, operands)
        elif func is functional.scaled_dot_product_attention and self._is_only_mask(args):
            shape = (*args[0].shape[:-1], args[1].shape[-2])
            result = self._expanded(func, args, kwargs, shape, 3, operands)
        elif func in RECURRENT and not kwargs:
            result = self._recurrent(func, args, operands, weights[0])
        else:
            result = self._without_rule(func, args, kwargs, operands, weights[0])
        if not alone and args and (result is None or result is args[0]):
            origins.forget(args[0])
        return result

    def _is_only_mask(self, args: Args) -> bool:
        return len(args) >= 3 and not any(map(self._origins.is_weight, args[:3]))

    def _expanded(
        self,
        func: Any,
        args: Args,
        kwargs: Arguments,
        shape: tuple[int, ...],
        fixed: int,
        operands: list[Tensor],
    ) -> Any:
        """Give the operation its weights already broadcast, but for the first `fixed` arguments."""
        if shape:
            expand, beside = self.tapper.by_expanding, next(t for t in operands if t.ndim)
            args = (*args[:fixed], *(expand(value, shape, beside) for value in args[fixed:]))
            kwargs = {name: expand(value, shape, beside) for name, value in kwargs.items()}
        return func(*args, **kwargs)

    def _recurrent(self, func: Any, args: Args, operands: list[Tensor], weight: Tensor) -> Any:
        call, tapper = RecurrentCall.of(func, args), self.tapper

        def tapped(operation: Any, *arguments: Any) -> Any:
            output = tapper.by_rule(operation, arguments, {}, alone=False)
            return operation(*arguments) if output is None else output

        if is_a_loop_anyway(call):
            tapper.select(call.selection(tapper.selection))
            return unrolled(call, tapped)
        is_planned = any(
            self._layouts.get(self._key(func, weight, place))
            == Regular(call.batch_axis(place), "whole")
            for place in range(3)
        )
        if is_planned and self._slicer.serves(call, self._known):
            return self._slicer.run(call, self._known)
        return self._without_rule(func, args, {}, operands, weight, call)

    def _without_rule(
        self,
        func: Any,
        args: Args,
        kwargs: Arguments,
        operands: list[Tensor],
        weight: Tensor,
        recurrent: RecurrentCall | None = None,
    ) -> Any:
        origin, tapper, sorting = self._known[id(weight)], self.tapper, self.tapper.selection
        passing = [t for t in operands if t.requires_grad and not self._origins.is_weight(t)]
        closed, in_place = frozenset(map(edge_of, passing)), func is Tensor.__setitem__
        with kept_whole():
            result = func(*args, **kwargs)

        def tapped(place: int, output: Any) -> Any:
            is_fresh = in_place or not any(output is each for each in operands)
            if not (isinstance(output, Tensor) and output.grad_fn and output.ndim and is_fresh):
                return output
            assert origin is not None
            if recurrent is not None:
                tapper.select(sorting if place else recurrent.selection(sorting))
            key, axis = self._key(func, weight, place), recurrent and recurrent.batch_axis(place)
            return tapper.by_own_derivative(
                key, origin, output, closed, axis=axis, in_place=in_place
            )

        if in_place:
            tapped(0, args[0])
        elif type(result) in (tuple, list):
            return type(result)(tapped(*each) for each in enumerate(result))
        return tapped(0, result)

    def _key(self, func: Any, weight: Tensor, place: int) -> Hashable:
        origin = self._known[id(weight)]
        assert origin is not None
        return getattr(func, "__name__", None), self._names[origin.parameter], place


def _tensors(values: Iterable[Any]) -> list[Tensor]:
    found = []
    for value in values:
        if type(value) in (list, tuple):
            found += _tensors(value)
        elif isinstance(value, Tensor):
            found.append(value)
    return found


def _are_plain(operands: list[Tensor]) -> bool:
    for each in operands:
        is_dense = type(each) in _PLAIN_TYPES and each.layout is torch.strided
        if not is_dense or each.is_nested or each.is_complex() or not each.numel():
            return False
    return not is_transformed()


def _broadcast_shape(operands: list[Tensor]) -> tuple[int, ...]:
    dims = max(each.ndim for each in operands)
    return tuple(map(max, zip(*((1,) * (dims - t.ndim) + t.shape for t in operands), strict=True)))
