"""Sees every operation of a forward pass, and taps those in which weights meet the examples."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from noisebatch.noise.engines.origins import Form, Origin, Origins
from noisebatch.noise.engines.recurrent import RECURRENT, Slicer, batch_rows, packed_rows
from noisebatch.noise.engines.taps import Listener, Tap, tap_at
from noisebatch.noise.inventory import Inventory
from noisebatch.noise.layout.axes import RowLayout, Selection
from noisebatch.noise.rules.base import RULES, Arguments, Rule
from noisebatch.noise.rules.broadcast import ELEMENTWISE
from noisebatch.noise.rules.fallback import AnyOperation
from noisebatch.tensors.graph import edge_of, kept_whole
from noisebatch.tensors.private import body_of, is_transformed

Args = tuple[Any, ...]


def _named(owner: Any, names: str) -> list[Any]:
    return [getattr(owner, name) for name in names.split()]


_QUESTIONS = frozenset(
    [each.__get__ for each in _named(Tensor, "shape dtype device ndim requires_grad is_cuda grad")]
    + _named(Tensor, "size dim numel is_floating_point data_ptr")
)
_CONSTANT_MAKERS = frozenset(
    _named(torch, "arange linspace eye zeros ones full zeros_like ones_like full_like")
    + _named(Tensor, "new_zeros new_ones new_full")
)
_CASTS = frozenset(_named(Tensor, "to type type_as float double half bfloat16 contiguous clone"))
# A second tensor only lends these its type or shape.
_LIKE_ANOTHER = frozenset(_named(Tensor, "to type_as expand_as view_as reshape_as"))
_SELECTORS = frozenset([Tensor.__getitem__, Tensor.index_select, torch.index_select])
_SUMS = frozenset([torch.add, torch.sub, *_named(Tensor, "add add_ sub sub_ __add__ __iadd__")])
# We look inside these. In a backward pass, that is where checkpoints run their forward pass again.
_OPENED = frozenset(
    [
        functional.multi_head_attention_forward,
        Tensor.backward,
        *_named(torch.autograd, "backward grad"),
    ]
)
_WATCHED = _CONSTANT_MAKERS | _SELECTORS | _OPENED | {functional.batch_norm}
_PLAIN_TYPES = frozenset([Tensor, nn.Parameter])
_ANY_OPERATION, _UNKNOWN = AnyOperation(), object()


class Interceptor(TorchFunctionMode):
    """Open it around a forward pass and its backward pass.

    Attributes:
        met_unknown: it has tapped a call whose layout is not in `layouts`.
        penalized: parameters that reach the loss by a sum, without meeting an example.
    """

    def __init__(
        self,
        inventory: Inventory,
        layouts: Mapping[Hashable, RowLayout | None],
        listener: Listener,
        slicer: Slicer,
    ) -> None:
        self._names, self._layouts, self._listener = inventory.names, layouts, listener
        self._origins, self._slicer = Origins(inventory.origins), slicer
        self._known = self._origins.known
        self._selection: Selection | None = None
        self.met_unknown = self.met_batch_statistics = False
        self.penalties: list[Tensor] = []

    def __torch_function__(self, func: Any, types: Any, args: Args = (), kwargs: Any = None) -> Any:
        kwargs, known = kwargs or {}, self._known
        if func in _WATCHED:
            return self._watch(func, args, kwargs)
        for value in (*args, *kwargs.values()) if kwargs else args:
            if id(value) in known or (type(value) in (list, tuple) and _any_known(value, known)):
                if func in _QUESTIONS:
                    break
                return self._meet(func, args, kwargs)
        return func(*args, **kwargs)

    def _watch(self, func: Any, args: Args, kwargs: Arguments) -> Any:
        if func in _OPENED:
            with self:
                return body_of(func)(*args, **kwargs)
        if func in _CONSTANT_MAKERS:
            self._origins.note(result := func(*args, **kwargs))
            return result
        if func is functional.batch_norm and kwargs["training"]:
            self.met_batch_statistics = True
            if (source := tap_at(args[0].grad_fn)) is not None:
                source.feeds_batch_norm = True
        if func is functional.batch_norm or not args or id(args[0]) in self._known:
            return self._meet(func, args, kwargs)
        result = func(*args, **kwargs)
        self._note_selection(*args, result=result)
        return result

    def _note_selection(self, source: Tensor, *where: Any, result: Tensor) -> None:
        dim, index = where if len(where) == 2 else (0, where[0] if where else None)
        if not (isinstance(index, Tensor) and source.is_floating_point() and source.ndim > 1):
            return
        if index.ndim == 1 or (index.dtype == torch.bool and index.ndim):
            dim %= source.ndim
            indexed, earlier = source.shape[dim : dim + index.ndim], self._selection
            earlier = earlier if earlier is not None and indexed == (earlier.rows,) else None
            self._selection = Selection(indexed, index, result.shape[dim], earlier)

    def _meet(self, func: Any, args: Args, kwargs: Arguments) -> Any:
        """Run an operation that has a weight or a constant among its operands."""
        origins, known = self._origins, self._known
        operands = [args[0]] if func in _LIKE_ANOTHER else _tensors([*args, *kwargs.values()])
        weights = [each for each in operands if known.get(id(each)) is not None]
        alone = all(id(each) in known for each in operands)
        if not (weights and torch.is_grad_enabled() and _are_plain(operands)):
            result = func(*args, **kwargs)
            if alone and not (weights and torch.is_grad_enabled()):
                origins.note(result)
        elif (result := self._by_rule(func, args, kwargs, alone)) is not None:
            return result
        elif alone:
            with kept_whole():
                result = func(*args, **kwargs)
            origins.note(result, weights[0], func in _CASTS)
            if result is None:  # a weight was assigned into a constant
                origins.note(args[0], weights[0])
        elif func in ELEMENTWISE or func is functional.scaled_dot_product_attention:
            result = self._by_expanding(func, args, kwargs, operands)
        else:
            result = self._by_own_derivative(func, args, kwargs, operands, weights)
        if not alone and args and (result is None or result is args[0]):
            origins.forget(args[0])
        return result

    def _by_rule(self, func: Any, args: Args, kwargs: Arguments, alone: bool) -> Tensor | None:
        """The tapped output, or None if no rule is to be applied."""
        rule = RULES.get(func)
        if rule is None or (arguments := rule.bind(args, kwargs)) is None:
            return None
        found = ((name, self._known.get(id(arguments[name]))) for name in rule.weights)
        if not (origins := {name: origin for name, origin in found if origin is not None}):
            return None
        weights, inputs = {name: arguments[name] for name in origins}, arguments.get("input")
        first = next(iter(origins.values())).parameter
        key = (type(rule), self._names[first], alone, getattr(inputs, "ndim", len(args)))
        if (layout := self._layouts.get(key, _UNKNOWN)) is None:
            return None if alone else func(*args, **kwargs)
        places = {id(value): name for name, value in (*weights.items(), ("input", inputs))}
        rerun = None
        if layout is not _UNKNOWN and rule.replaces(arguments):
            rerun = partial(_call_with, func, *_with_blanks(args, kwargs, places))
            output = rerun(inputs, {name: weight.detach() for name, weight in weights.items()})
        elif alone:
            with kept_whole():
                output = func(*args, **kwargs)
        else:
            output = func(*args, **kwargs)
        self.met_unknown |= layout is _UNKNOWN
        tap = Tap(
            key,
            rule,
            self._listener,
            arguments,
            origins,
            {
                n: edge_of(weights[n])
                for n, origin in origins.items()
                if origin.form is Form.COMPUTED
            },
            output.shape[: rule.row_dims(arguments, output)],
            self._selection,
            is_tentative=alone,
            rerun=rerun,
            kept=rule.keep(output),
        )
        saved = rule.save(arguments, output)
        arguments["input"] = None  # autograd keeps it, so that checkpoints can let it go
        output = tap.attach(output, saved)
        if alone and layout is _UNKNOWN:
            self._origins.note(output, first)
        return output

    def _by_expanding(
        self, func: Any, args: Args, kwargs: Arguments, operands: list[Tensor]
    ) -> Any:
        """Give a broadcasting operation its weights already expanded, and tap the expansion."""
        if func in ELEMENTWISE:
            shape, fixed = (
                _broadcast_shape(operands),
                int(func.__name__.endswith("_") and _writes(func)),
            )
        else:  # attention broadcasts only its mask
            shape, fixed = (*args[0].shape[:-1], args[1].shape[-2]), 3
            if len(args) < fixed or any(map(self._origins.is_weight, args[:fixed])):
                weights = list(filter(self._origins.is_weight, operands))
                return self._by_own_derivative(func, args, kwargs, operands, weights)
        if not shape:
            if func in _SUMS:
                self.penalties += filter(self._origins.is_weight, operands)
            return func(*args, **kwargs)

        def expanded(value: Any) -> Any:
            if not self._origins.is_weight(value):
                return value
            if not value.ndim:  # as a scalar it would have taken the others' type and device
                other = next(each for each in operands if each.ndim)
                cast = value.to(other.device, torch.result_type(value, other))
                self._origins.note(cast, value, is_cast=True)
                value = cast
            return self._by_rule(Tensor.expand, (value, *shape), {}, alone=False)

        args = (*args[:fixed], *map(expanded, args[fixed:]))
        return func(*args, **{name: expanded(value) for name, value in kwargs.items()})

    def _by_own_derivative(
        self,
        func: Any,
        args: Args,
        kwargs: Arguments,
        operands: list[Tensor],
        weights: list[Tensor],
    ) -> Any:
        """Tap each output of an operation that has no rule."""
        origin = self._known[id(weights[0])]
        assert origin is not None
        name, selections = self._names[origin.parameter], [self._selection] * 3
        if func in RECURRENT:
            layouts = [self._layouts.get((func, name, place)) for place in range(2)]
            if (sliced := self._slicer.run(func, args, layouts, self._known)) is not None:
                return sliced
            selections[0] = packed_rows(args, self._selection)
        passing = [t for t in operands if t.requires_grad and not self._origins.is_weight(t)]
        closed = frozenset(map(edge_of, passing))
        with kept_whole():
            result = func(*args, **kwargs)

        def tapped(place: int, output: Any, in_place: bool = False) -> Any:
            is_fresh = in_place or not any(output is each for each in operands)
            if not (isinstance(output, Tensor) and output.grad_fn and output.ndim and is_fresh):
                return output
            if (layout := self._layouts.get(key := (func, name, place), _UNKNOWN)) is None:
                return output
            self.met_unknown |= layout is _UNKNOWN
            origins = {"output": Origin(origin.parameter, Form.COMPUTED)}
            rows = batch_rows(args, place, output.shape) if func in RECURRENT else output.shape
            found = origins, {"output": edge_of(output)}, rows, selections[min(place, 2)]
            tap = Tap(key, _ANY_OPERATION, self._listener, {}, *found, closed=closed)
            return tap.attach(output, None, in_place)

        if func is Tensor.__setitem__:
            tapped(0, args[0], in_place=True)
        elif type(result) in (tuple, list):
            return type(result)(tapped(*each) for each in enumerate(result))
        return tapped(0, result)


class _Blank(str):
    """The name of an argument that is to be filled in."""


def _with_blanks(args: Args, kwargs: Arguments, places: dict[int, str]) -> tuple[Args, Arguments]:
    def blank(value: Any) -> Any:
        return _Blank(places[id(value)]) if value is not None and id(value) in places else value

    return tuple(map(blank, args)), {name: blank(value) for name, value in kwargs.items()}


def _call_with(
    func: Callable[..., Tensor],
    args: Args,
    kwargs: Arguments,
    inputs: Tensor | None,
    weights: Mapping[str, Tensor],
) -> Tensor:
    def fill(value: Any) -> Any:
        return weights.get(value, inputs) if type(value) is _Blank else value

    return func(*map(fill, args), **{name: fill(value) for name, value in kwargs.items()})


def _writes(func: Any) -> bool:
    """Whether an operation whose name ends in an underscore changes its first operand."""
    name: str = func.__name__
    return not name.startswith("__") or name.startswith("__i")


def _any_known(values: Iterable[Any], known: Mapping[int, Any]) -> bool:
    return not known.keys().isdisjoint(map(id, values))


def _tensors(values: Iterable[Any]) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif type(value) in (list, tuple):
            found += _tensors(value)
    return found


def _are_plain(operands: list[Tensor]) -> bool:
    return not is_transformed() and all(
        type(t) in _PLAIN_TYPES and t.layout is torch.strided and not t.is_nested and t.numel()
        for t in operands
    )


def _broadcast_shape(operands: list[Tensor]) -> tuple[int, ...]:
    dims = max(each.ndim for each in operands)
    return tuple(map(max, zip(*((1,) * (dims - t.ndim) + t.shape for t in operands), strict=True)))
