"""Sending gradients through autograd's graph by hand: no hook fires, and nothing is freed."""

import copy
from collections import Counter
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from noisebatch.tensors.private import gradient_forms

Node = Any
Edge = tuple[Node, int]  # a tensor's place in the graph: its node, and which output of it
Gradients = Sequence[Tensor | None]


def edge_of(tensor: Tensor) -> Edge:
    node, output, *_ = torch.autograd.graph.get_gradient_edge(tensor)
    return node, output


def shape_of(edge: Edge) -> torch.Size:
    return torch.Size(gradient_forms(edge[0])[edge[1]].shape)


def filled(edge: Edge, values: Tensor) -> Tensor:
    """A gradient for the edge, of these values broadcast."""
    form = gradient_forms(edge[0])[edge[1]]
    return values.to(form.device, form.dtype).expand(form.shape).contiguous()


def is_custom(node: Node) -> bool:
    """Whether it belongs to an `autograd.Function`, and so runs Python code."""
    return isinstance(node, BackwardCFunction)


def is_reentrant(node: Node) -> bool:
    """Whether it is a checkpoint of the kind that builds its graph only in the backward pass."""
    return is_custom(node) and hasattr(node, "run_function") and hasattr(node, "tensor_indices")


def nodes_behind(root: Node, closed: Container[Edge] = ()) -> list[Node]:
    """The root and all that feed it, each after every node that it feeds."""

    def feeders(node: Node) -> Iterable[Node]:
        return (e[0] for e in node.next_functions if e[0] is not None and e not in closed)

    uses: Counter[Node] = Counter()
    found = [root]
    for node in found:
        for feeder in feeders(node):
            uses[feeder] += 1
            if uses[feeder] == 1:
                found.append(feeder)
    ordered = [root]
    for node in ordered:
        for feeder in feeders(node):
            uses[feeder] -= 1
            if not uses[feeder]:
                ordered.append(feeder)
    return ordered


def differentiate(node: Node, gradients: Gradients) -> Gradients:
    """The node's own derivative: a gradient for each of its edges."""
    if not is_custom(node):
        result = node(*gradients)
        return result if isinstance(result, tuple) else (result,)
    zero = torch.zeros(())
    result = node.apply(
        *(filled((node, i), zero) if g is None else g for i, g in enumerate(gradients))
    )
    results = result if isinstance(result, tuple) else (result,)
    wanted = (each for each, needed in zip(results, node.needs_input_grad, strict=False) if needed)
    return [None if feeder is None else next(wanted) for feeder, _ in node.next_functions]


def propagate(
    nodes: Sequence[Node],
    seeds: Mapping[Edge, Tensor],
    through: Callable[[Node, Gradients], Gradients],
    closed: Container[Edge] = (),
) -> None:
    """Backpropagate the seeds over the nodes, with `through` in place of `differentiate`."""
    waiting = dict(seeds)
    for node in nodes:
        arrived = [waiting.pop((node, i), None) for i in range(len(gradient_forms(node)))]
        if all(gradient is None for gradient in arrived):
            continue
        for edge, gradient in zip(node.next_functions, through(node, arrived), strict=False):
            if edge[0] is not None and gradient is not None and edge not in closed:
                form = gradient_forms(edge[0])[edge[1]]
                gradient = gradient.to_dense().sum_to_size(form.shape).to(form.device, form.dtype)
                waiting[edge] = waiting[edge] + gradient if edge in waiting else gradient


def within_backward(work: Callable[[], None], caches: Iterable[dict[Any, Any]]) -> None:
    """Do it during an empty backward pass, in which a checkpoint recomputes at most once.

    The caches of selective checkpoints are filled again afterwards.
    """
    with torch.enable_grad(), ExitStack() as undo:
        for cache in caches:
            undo.callback(cache.update, {key: copy.copy(saved) for key, saved in cache.items()})
        start = torch.zeros((), requires_grad=True)
        start.register_hook(lambda _: work())
        start.backward()


def kept_whole() -> AbstractContextManager[Any]:
    """Operations inside keep their own saved tensors. A checkpoint lends each out only once."""
    return torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)
