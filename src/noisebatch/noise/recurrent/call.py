"""The arguments of torch's recurrent functions, by name."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from noisebatch.noise.layout.axes import Selection

RECURRENT = frozenset([torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu])
State = tuple[Tensor, ...]


class RecurrentCall(NamedTuple):
    """`running` counts the sequences at each step of a packed input. Any other is time first."""

    func: Any
    inputs: Tensor
    running: Tensor | None
    start: State
    weights: list[Tensor]
    has_bias: bool
    layers: int
    dropout: float
    train: bool
    ways: int
    batch_first: bool

    @classmethod
    def of(cls, func: Any, args: tuple[Any, ...]) -> RecurrentCall:
        if isinstance(args[1], Tensor) and not args[1].is_floating_point():
            args = (*args, False)
        else:
            args = (args[0].transpose(0, 1) if args[-1] else args[0], None, *args[1:])
        inputs, running, start, weights, has_bias, layers, dropout, train, both, batch_first = args
        start = tuple(start) if func is torch.lstm else (start,)
        dropout = dropout if train and layers > 1 else 0.0
        settings = has_bias, layers, dropout, train, 1 + both, batch_first
        return cls(func, inputs, running, start, list(weights), *settings)

    def returning(self, output: Tensor, *ends: Tensor) -> State:
        """What the function returns, given an output that is time first."""
        return output.transpose(0, 1) if self.batch_first else output, *ends

    def selection(self, sorting: Selection | None) -> Selection | None:
        """The rows of a packed input, as a selection from its sequences."""
        if self.running is None:
            return sorting
        sequences = torch.arange(count := int(self.running[0]), device="cpu")
        index = sequences.expand(len(self.running), -1)[sequences < self.running[:, None]]
        earlier = sorting if sorting is not None and sorting.rows == count else None
        return Selection(torch.Size([count]), index.to(self.inputs.device), len(index), earlier)

    def batch_axis(self, place: int) -> int:
        """Of the output at this place."""
        return int(place > 0 or not (self.batch_first or self.running is not None))
