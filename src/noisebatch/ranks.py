"""The processes that share a run, and what they tell each other. With one, nothing is sent."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, distributed

from noisebatch.tensors.norms import widen
from noisebatch.tensors.sandbox import gradient_of


@dataclass(frozen=True)
class Ranks:
    index: int = 0
    count: int = 1

    @property
    def leads(self) -> bool:
        """Whether this is the rank that writes and prints."""
        return self.index == 0

    def gather(self, *values: float) -> list[list[float]]:
        """For each value, what every rank passed."""
        if self.count == 1:
            return [[value] for value in values]
        device = "cuda" if distributed.get_backend() == "nccl" else "cpu"
        table = torch.zeros(len(values), self.count, dtype=torch.float64)
        table[:, self.index] = torch.tensor(values, dtype=torch.float64)
        distributed.all_reduce(table := table.to(device))
        return table.tolist()

    def gather_objects(self, value: Any) -> list[Any]:
        values = [value] * self.count
        if self.count > 1:
            distributed.all_gather_object(values, value)
        return values

    def follow_leader(self, tensors: Sequence[Tensor]) -> None:
        """Overwrite the tensors with rank 0's, in one message for each type."""
        for dtype in dict.fromkeys(tensor.dtype for tensor in tensors):
            alike = [tensor.detach() for tensor in tensors if tensor.dtype == dtype]
            message = torch.cat([tensor.flatten() for tensor in alike])
            distributed.broadcast(message, 0)
            for tensor, part in zip(alike, message.split([t.numel() for t in alike]), strict=True):
                tensor.copy_(part.view(tensor.shape))

    def sum_gradients(self, parameters: Sequence[Tensor], factor: float, scalars: Tensor) -> Tensor:
        """Add up `factor` times `.grad`, and the scalars, over all ranks in one message."""
        used = scalars.new_tensor([parameter.grad is not None for parameter in parameters])
        parts = [widen(gradient_of(parameter)).flatten() for parameter in parameters]
        message = torch.cat([*parts, used, scalars]).mul_(factor)
        distributed.all_reduce(message)
        *sums, used, scalars = message.split([*map(len, parts), len(used), len(scalars)])
        for slot, (parameter, total) in enumerate(zip(parameters, sums, strict=True)):
            if parameter.grad is not None or used[slot] > 0:
                parameter.grad = torch.empty_like(parameter).copy_(total.view(parameter.shape))
        return scalars

    def rows(self, examples: int, unit: int) -> slice:
        """This rank's part of a batch: whole units if there are enough, or else an even share."""
        unit = unit if examples >= unit * self.count else 1
        units = -(-examples // unit)
        start, stop = (-(-units * rank // self.count) for rank in (self.index, self.index + 1))
        return slice(start * unit, min(stop * unit, examples))


ALONE = Ranks()
