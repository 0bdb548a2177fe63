"""The kinds of torch's operations that the interceptor tells apart."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


def _named(owner: Any, names: str, pattern: str = "{}") -> frozenset[Any]:
    return frozenset(getattr(owner, pattern.format(name), None) for name in names.split()) - {None}


QUESTIONS = _named(Tensor, "size dim numel is_floating_point data_ptr") | {
    each.__get__ for each in _named(Tensor, "shape dtype device ndim requires_grad is_cuda grad")
}
CONSTANT_MAKERS = _named(Tensor, "new_zeros new_ones new_full") | _named(
    torch, "arange linspace eye zeros ones full zeros_like ones_like full_like"
)
CASTS = _named(Tensor, "to type type_as float double half bfloat16 contiguous")
# A second tensor only lends these its type or shape.
LIKE_ANOTHER = _named(Tensor, "to type_as expand_as view_as reshape_as")
SELECTORS = _named(Tensor, "__getitem__ index_select") | {torch.index_select}
SUMS = _named(torch, "add sub") | _named(Tensor, "add add_ sub sub_ __add__ __iadd__")

_ARITHMETIC = "add sub mul div true_divide pow addcmul addcdiv lerp where maximum minimum"
_OPERATORS = "add sub mul truediv pow"
IN_PLACE = _named(Tensor, _ARITHMETIC, "{}_") | _named(Tensor, _OPERATORS, "__i{}__")
# These broadcast their operands, and so may be given a weight already expanded.
ELEMENTWISE = IN_PLACE.union(
    *(_named(owner, _ARITHMETIC) for owner in (torch, Tensor)),
    *(_named(Tensor, _OPERATORS, pattern) for pattern in ("__{}__", "__r{}__")),
)

# The interceptor looks inside these. In a backward pass, checkpoints run operations again.
OPENED = _named(torch.autograd, "backward grad") | {
    Tensor.backward,
    functional.multi_head_attention_forward,
}
