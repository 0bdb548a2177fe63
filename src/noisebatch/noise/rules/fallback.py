"""The rule for any other operation: torch's own derivative, a micro-batch at a time."""

from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor

from noisebatch.noise.layout.axes import spread
from noisebatch.noise.rules.base import Arguments, Call, Rule
from noisebatch.noise.shares import Blockwise, Shares


class AnyOperation(Rule):
    """It gives the shares of the output itself, to be carried back like those of any weight."""

    weights = ("output",)

    def row_dims(self, arguments: Arguments, output: Tensor) -> int:
        return output.ndim

    def shares(self, call: Call, wanted: Mapping[str, Tensor]) -> dict[str, Shares]:
        belongs_to = spread(call.owners // call.split.size, call.layout.axis, call.grads.shape)
        block = partial(_only, call.grads, belongs_to)
        return {"output": Blockwise(block, len(call.split), call.grads)}


def _only(grads: Tensor, belongs_to: Tensor, which: slice) -> Tensor:
    kept = [torch.where(belongs_to == each, grads, 0) for each in range(which.start, which.stop)]
    return torch.stack(kept)
