"""The three ways to run an operation so that its weights' shares can be taken."""

from collections.abc import Callable, Hashable, Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from noisebatch.noise.engines.origins import Form, Origin, Origins
from noisebatch.noise.engines.taps import Listener, Tap
from noisebatch.noise.layout.axes import RowLayout, Selection
from noisebatch.noise.rules.base import RULES, Arguments
from noisebatch.noise.rules.fallback import AnyOperation
from noisebatch.tensors.graph import Edge, edge_of, kept_whole

Args = tuple[Any, ...]
_ANY_OPERATION, _UNKNOWN, _INPUT = AnyOperation(), object(), object()


class Tapper:
    """Puts taps on outputs, as far as the plan does not say that they hold no examples.

    Attributes:
        selection: the latest rows that were picked out of a tensor.
        met_unknown: it has tapped a call whose layout the plan does not have.
    """

    def __init__(
        self,
        origins: Origins,
        names: Mapping[Tensor, str],
        layouts: Mapping[Hashable, RowLayout | None],
        listener: Listener,
    ) -> None:
        self._origins, self._names, self._layouts = origins, names, layouts
        self._listener = listener
        self.selection: Selection | None = None
        self.met_unknown = False

    def select(self, selection: Selection | None) -> None:
        self.selection = selection

    def note_index(self, source: Tensor, *where: Any, result: Tensor) -> None:
        """Remember the rows that an indexing operation picked, if it picked any."""
        dim, index = where if len(where) == 2 else (0, where[0] if where else None)
        if type(index) is tuple:  # as in `rows[index, :]` and `rows[None, index]`
            places = [each for each in index if isinstance(each, Tensor)]
            rest = [each for each in index if each is not None and not isinstance(each, Tensor)]
            if (
                len(places) == 1
                and places[0].ndim == 1
                and all(e in (slice(None), ...) for e in rest)
            ):
                leading = next(each for each in index if each is not None)
                index = leading if leading is places[0] else None
        if not (isinstance(index, Tensor) and source.is_floating_point() and source.ndim > 1):
            return
        if index.ndim == 1 or (index.dtype == torch.bool and index.ndim):
            dim %= source.ndim
            indexed, earlier = source.shape[dim : dim + index.ndim], self.selection
            rows = result.numel() // max(source.numel() // max(indexed.numel(), 1), 1)
            earlier = earlier if earlier is not None and indexed == (earlier.rows,) else None
            self.selection = Selection(indexed, index, rows, earlier)

    def by_rule(self, func: Any, args: Args, kwargs: Arguments, alone: bool) -> Tensor | None:
        """The output, or None if no rule applies. `alone`: no operand is known to hold examples."""
        rule, known = RULES.get(func), self._origins.known
        if rule is None or (arguments := rule.bind(args, kwargs)) is None:
            return None
        origins = {name: o for name in rule.weights if (o := known.get(id(arguments[name])))}
        if not origins:
            return None
        first, inputs = next(iter(origins.values())).parameter, arguments.get("input")
        key = type(rule), self._names[first], alone, len(args) if inputs is None else inputs.ndim
        if (layout := self._layouts.get(key, _UNKNOWN)) is None:
            return None if alone else func(*args, **kwargs)
        rerun = None
        if layout is not _UNKNOWN and rule.replaces(arguments):
            rerun = _with_open_input(func, args, kwargs, inputs)
            output = rerun(inputs, {id(arguments[n]): arguments[n].detach() for n in origins})
        else:
            self.met_unknown |= layout is _UNKNOWN
            with kept_whole() if alone else nullcontext():
                output = func(*args, **kwargs)
        edges = {n: edge_of(arguments[n]) for n, o in origins.items() if o.form is Form.COMPUTED}
        rows = output.shape[: rule.row_dims(arguments, output)]
        place = key, rule, self._listener, arguments, origins, edges, rows, self.selection
        tap = Tap(*place, is_tentative=alone, rerun=rerun, kept=rule.keep(output))
        saved = rule.save(arguments, output)
        arguments["input"] = None  # autograd keeps it, so that checkpoints can let it go
        output = tap.attach(output, saved)
        if alone and layout is _UNKNOWN:
            self._origins.note(output, first)
        return output

    def by_expanding(self, value: Any, shape: tuple[int, ...], beside: Tensor) -> Any:
        """An operand of a broadcasting operation: if it is a weight, expanded and tapped."""
        if not self._origins.is_weight(value):
            return value
        if not value.ndim:  # as a scalar it would have taken the other's type and device
            cast = value.to(beside.device, torch.result_type(value, beside))
            self._origins.note(cast, value, is_cast=True)
            value = cast
        return self.by_rule(Tensor.expand, (value, *shape), {}, alone=False)

    def by_own_derivative(
        self,
        key: Hashable,
        origin: Origin,
        output: Tensor,
        closed: frozenset[Edge],
        *,
        axis: int | None = None,
        in_place: bool = False,
    ) -> Tensor:
        """Tap an output of an operation that has no rule. `axis`, if given, holds the examples."""
        if (layout := self._layouts.get(key, _UNKNOWN)) is None:
            return output
        self.met_unknown |= layout is _UNKNOWN
        rows = torch.Size(n if axis in (None, dim) else 0 for dim, n in enumerate(output.shape))
        origins = {"output": Origin(origin.parameter, Form.COMPUTED)}
        edges = {"output": edge_of(output)}
        found = origins, edges, rows, self.selection
        tap = Tap(key, _ANY_OPERATION, self._listener, {}, *found, closed=closed)
        return tap.attach(output, None, in_place)


def _with_open_input(
    func: Any, args: Args, kwargs: Arguments, inputs: Tensor | None
) -> Callable[[Tensor | None, Mapping[int, Tensor]], Tensor]:
    """The call as a function of its input and of stand-ins by `id`. It does not hold the input."""
    if inputs is not None:
        args = tuple([_INPUT if value is inputs else value for value in args])
        kwargs = {name: _INPUT if value is inputs else value for name, value in kwargs.items()}
    return partial(_call_with, func, args, kwargs)


def _call_with(
    func: Callable[..., Tensor],
    args: Args,
    kwargs: Arguments,
    inputs: Tensor | None,
    stand_ins: Mapping[int, Tensor],
) -> Tensor:
    given = {id(_INPUT): inputs, **stand_ins}
    named = {name: given.get(id(value), value) for name, value in kwargs.items()}
    return func(*[given.get(id(value), value) for value in args], **named)
