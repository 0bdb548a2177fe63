"""Finds which rows belong to which example, from the graph that a step has just built.

The loss's rows for half of the examples are marked with NaN, which is sent backwards; then those
of the other half. An axis holds the examples if each mark stayed in its own half. Unlike a number,
NaN also passes weights that are still zero.
"""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Sequence, Set
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from noisebatch.noise.engines.taps import Tap, tap_at
from noisebatch.noise.layout.axes import Regular, RowLayout, row_layouts, spread
from noisebatch.tensors.graph import (
    Edge,
    Gradients,
    Node,
    differentiate,
    edge_of,
    filled,
    is_custom,
    is_reentrant,
    nodes_behind,
    propagate,
    shape_of,
    within_backward,
)

DEEPEST_REDUCTION = 3  # how many means in a row may lie between the examples and the loss
Marks = list[Tensor]  # for each axis of a tap's rows, the indices that a mark reached


@dataclass
class Findings:
    """Each tap's layout, or None if no axis holds its examples. One not reached is absent.

    Attributes:
        objections: calls that met more than constants, and whose rows serve several examples.
        separate_calls: those that have a layout.
        is_plain: some tap has the examples on an axis of their own.
    """

    layouts: dict[Hashable, RowLayout | None] = field(default_factory=dict)
    objections: int = 0
    separate_calls: int = 0
    is_plain: bool = False

    @property
    def doubt(self) -> tuple[bool, int, bool]:
        return not self.separate_calls, self.objections, not self.is_plain

    def absorb(self, other: Findings) -> None:
        self.layouts = other.layouts | self.layouts
        self.objections += other.objections
        self.separate_calls += other.separate_calls
        self.is_plain |= other.is_plain


Caches = Collection[dict[Any, Any]]


def discover(
    loss: Tensor, counts: Sequence[int], known: Set[Hashable], caches: Caches
) -> tuple[int, Findings]:
    """The first of these numbers of examples that the graph allows, and what was found with it."""
    root, counts = edge_of(loss), list(dict.fromkeys(counts))
    if len(counts) == 1 and known >= set(map(_key_at, nodes_behind(root[0]))) - {None}:
        return counts[0], Findings()
    tried = {}
    for examples in counts:
        tried[examples] = found = _search([root], examples, caches, DEEPEST_REDUCTION)
        # Rows that cannot be followed are no reason to take another axis for the examples.
        is_unclear = examples == counts[0] and found.layouts and not found.separate_calls
        if not found.objections and (found.is_plain or is_unclear):
            return examples, found
    return min(tried.items(), key=lambda each: each[1].doubt)


def _search(reduced: list[Edge], examples: int, caches: Caches, depth: int) -> Findings:
    """Start from the tensors that were reduced to these, the one that reaches most taps first."""
    found, starts = Findings(), dict.fromkeys(e for edge in reduced for e in _larger_behind(edge))
    graphs = {start: nodes_behind(start[0]) for start in starts} if examples > 1 else {}
    reach = {start: set(map(_key_at, nodes)) - {None} for start, nodes in graphs.items()}
    for start in sorted(reach, key=lambda each: -len(reach[each])):
        if reach[start] <= found.layouts.keys():
            continue
        nearest = next(filter(None, map(tap_at, graphs[start])), None)
        selection = nearest.selection if nearest else None
        trials, shape = [Findings()], shape_of(start)
        for layout in row_layouts(shape, examples, selection):
            owners = layout.owners(shape, examples, selection).cpu()
            owners = owners.view(-1, *[1] * (len(shape) - layout.axis - 1))
            trials.insert(-1, trial := _try(graphs[start], start, owners, examples, caches))
            if not any(trial.doubt):
                break
        best = min(trials, key=lambda each: (each.doubt[0], not each.layouts, each.doubt))
        if not best.separate_calls and depth > 1:
            deeper = _search([start], examples, caches, depth - 1)
            best = deeper if deeper.separate_calls else best
        found.absorb(best)
    return found


def _key_at(node: Node) -> Hashable:
    tap = tap_at(node)
    return tap.key if tap else node if is_reentrant(node) else None


def _larger_behind(reduced: Edge) -> Iterator[Edge]:
    """The nearest tensors behind this one that hold more numbers."""
    size, waiting, seen = shape_of(reduced).numel(), [reduced[0]], set()
    for node in waiting:
        for edge in node.next_functions:
            if edge[0] is not None and edge not in seen:
                seen.add(edge)
                if shape_of(edge).numel() > size:
                    yield edge
                elif tap_at(edge[0]) is None:
                    waiting.append(edge[0])


def _try(nodes: list[Node], start: Edge, owners: Tensor, examples: int, caches: Caches) -> Findings:
    """What follows if the start's numbers belong to these examples."""
    order = torch.randperm(examples, generator=torch.Generator().manual_seed(0), device="cpu")
    first_half, both = order < examples // 2, []
    for marked in (first_half, ~first_half):
        seeds = {start: filled(start, torch.where(marked[owners], torch.nan, 0.0))}
        both.append(reached := dict[Hashable, tuple[Tap, Marks]]())
        within_backward(partial(propagate, nodes, seeds, partial(_mark, reached, ())), caches)
    first, second = both
    calls = [(tap, marks, second.get(at, (tap, marks))[1]) for at, (tap, marks) in first.items()]
    return _judge([call for call in calls if any(map(Tensor.any, call[1] + call[2]))], first_half)


def _judge(calls: list[tuple[Tap, Marks, Marks]], first_half: Tensor) -> Findings:
    """From the rows of each call that the marks of either half reached."""
    options, examples = defaultdict[Hashable, list[list[RowLayout]]](list), len(first_half)
    objections = separate = 0
    for tap, first, second in calls:
        fitting, passing = row_layouts(tap.row_shape, examples, tap.selection), []
        for each in fitting:
            rows = first_half[each.owners(tap.row_shape, examples, tap.selection).cpu()]
            if not ((first[each.axis] & ~rows).any() or (second[each.axis] & rows).any()):
                passing.append(each)
        options[tap.key].append(passing)
        separate += bool(passing)
        overlaps = [(first[each.axis] & second[each.axis]).any() for each in fitting]
        has_own_axis = 0 in tap.row_shape  # the operation says where its batch lies
        objections += (bool(overlaps) or has_own_axis) and all(overlaps) and not tap.is_tentative
    layouts = {
        key: next((each for each in passing if all(each in other for other in others)), None)
        for key, (passing, *others) in options.items()
    }
    is_plain = any(isinstance(e, Regular) and e.part == "whole" for e in layouts.values())
    return Findings(layouts, objections, separate, is_plain)


def _mark(
    reached: dict[Hashable, tuple[Tap, Marks]],
    scope: tuple[Node, ...],
    node: Node,
    marks: Gradients,
) -> Gradients:
    """Pass marks through a node, running none of the user's derivatives."""
    if (tap := tap_at(node)) is not None:
        assert marks[0] is not None
        # The taps inside a checkpoint are new each time, but come in the same order.
        place = (scope, sum(key[0] == scope for key in reached)) if scope else (scope, tap)  # type: ignore[index]
        reached[place] = tap, _marked_indices(marks[0])[: len(tap.row_shape)]
        return marks
    if not node.next_functions:
        return ()
    if is_reentrant(node):
        return _through_checkpoint(reached, scope, node, marks)
    # Batch statistics would spread every mark. They are allowed for in another way.
    if is_custom(node) or "BatchNorm" in node.name():
        return _bridged(node, marks)
    return differentiate(node, marks)


def _marked_indices(marks: Tensor) -> Marks:
    marked = marks.isnan()
    others = [[dim for dim in range(marks.ndim) if dim != axis] for axis in range(marks.ndim)]
    return [(marked.any(dims) if dims else marked).cpu() for dims in others]


def _bridged(node: Node, marks: Gradients) -> Gradients:
    """Take it that the node keeps rows in place, along the axis on which only some are marked."""
    present = [each for each in marks if each is not None and each.ndim]
    axes = [(axis, rows) for each in present for axis, rows in enumerate(_marked_indices(each))]
    partly = [(axis, rows) for axis, rows in axes if rows.any() and not rows.all()]

    def bridge(edge: Edge) -> Tensor | None:
        shape = shape_of(edge)
        if alike := [each for each in present if each.shape == shape]:
            return torch.stack(alike).sum(0)
        for axis, rows in partly:
            if shape[axis : axis + 1] == rows.shape:
                return filled(edge, spread(torch.where(rows, torch.nan, 0.0), axis, shape))
        return None

    edges = node.next_functions if is_custom(node) else node.next_functions[:1]
    return [None if edge[0] is None else bridge(edge) for edge in edges]


def _through_checkpoint(
    reached: dict[Hashable, tuple[Tap, Marks]],
    scope: tuple[Node, ...],
    node: Node,
    marks: Gradients,
) -> Gradients:
    tensors = [each.detach().requires_grad_(each.requires_grad) for each in node.saved_tensors]
    arguments, arrived = list(node.inputs), dict[Tensor, Tensor | None]()
    for place, tensor in zip(node.tensor_indices, tensors, strict=True):
        arguments[place] = tensor
    with torch.enable_grad(), ExitStack() as casts:
        casts.enter_context(torch.autocast("cpu", **node.cpu_autocast_kwargs))
        if node.device_autocast_kwargs:
            casts.enter_context(torch.autocast(node.device_type, **node.device_autocast_kwargs))
        result = node.run_function(*arguments)
        pairs = zip(result if isinstance(result, tuple) else (result,), marks, strict=False)
        seeds = {each: mark for each, mark in pairs if mark is not None and each.requires_grad}
        joint = torch.stack([each.sum() for each in seeds]).sum()

    def through(inner: Node, gradients: Gradients) -> Gradients:
        if hasattr(inner, "variable"):
            arrived[inner.variable] = gradients[0]
        return _mark(reached, (node,), inner, gradients)

    propagate(nodes_behind(joint.grad_fn), {edge_of(t): m for t, m in seeds.items()}, through)
    return [arrived.get(tensor) for tensor in tensors]
