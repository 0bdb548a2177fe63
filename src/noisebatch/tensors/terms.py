"""A gradient as a weighted sum of one batch's gradients at different weights."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass

from torch import Tensor

from noisebatch.tensors.random_streams import random_state, set_random_state
from noisebatch.tensors.sandbox import weights_swapped

ByParameter = Mapping[Tensor, Tensor]
NOTHING: ByParameter = {}


@dataclass(frozen=True)
class Term:
    """`coefficient` times the batch's gradient at `weights`; None stands for the current ones."""

    coefficient: float = 1.0
    weights: ByParameter | None = None


PLAIN = (Term(),)


def each_term(
    terms: Sequence[Term], keep_buffers: Callable[[], AbstractContextManager[None]]
) -> Iterator[Term]:
    """Put each term's weights in place until the next is asked for.

    All terms draw the same dropout masks, and only the current weights move running statistics.
    """
    stream = random_state() if len(terms) > 1 else None
    for index, term in enumerate(terms):
        with ExitStack() as stack:
            if stream is not None and index:
                set_random_state(stream)
            if term.weights is not None:
                stack.enter_context(keep_buffers())
                stack.enter_context(weights_swapped(term.weights))
            yield term


def add_to_gradients(values: ByParameter, coefficient: float = 1.0) -> None:
    for parameter, value in values.items():
        if parameter.grad is None:
            parameter.grad = coefficient * value
        else:
            parameter.grad = parameter.grad.to_dense().add_(value, alpha=coefficient)
