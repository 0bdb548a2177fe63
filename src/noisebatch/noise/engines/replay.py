"""The loop engine: the loss is run again on each micro-batch."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from noisebatch.errors import InputError
from noisebatch.noise.engines.one_pass import uncompiled
from noisebatch.noise.inventory import uses_batch_statistics
from noisebatch.noise.layout.axes import BatchLayout
from noisebatch.tensors.loss_weights import LossWeight
from noisebatch.tensors.norms import squared_norm, widen
from noisebatch.tensors.partition import Partition
from noisebatch.tensors.private import own_parameters
from noisebatch.tensors.sandbox import Losses, backward, sandbox

SAME_LOSS = 1e-5


def replay(
    model: nn.Module,
    parameters: Sequence[Tensor],
    losses: Losses,
    batch: Any,
    layout: BatchLayout,
    micro_batches: Partition,
    given_weights: Tensor | None,
    whole_loss: Tensor,
) -> Tensor:
    """Each parameter's Σ w_i ‖g_i − ḡ‖², as `Reading` defines it.

    The mean is the replay's own, since dropout draws other masks on slices.
    """
    sums = [torch.zeros_like(widen(parameter)) for parameter in parameters]
    squares, zero = sums[0].new_zeros(len(parameters)), sums[0].new_zeros(())
    counts = squares.new_tensor(micro_batches.sizes) if given_weights is None else given_weights
    with sandbox(model), uncompiled():
        for summed in (False, True):
            total = mean_loss = summed_loss = zero
            for examples, count in zip(micro_batches, counts, strict=True):
                if (
                    examples.stop - examples.start == 1
                ):  # it has no statistics; only such slices follow
                    _freeze_batch_statistics(model)
                with _stand_ins(model, parameters) as stand_ins:
                    loss, found = _backpropagate(losses, layout.take(batch, examples), examples)
                weight = zero + (1 if summed else found if given_weights is None else count)
                total, summed_loss = total + weight, summed_loss + loss.nan_to_num()
                mean_loss = mean_loss + weight * loss.nan_to_num()
                for slot, stand_in in enumerate(stand_ins):
                    if stand_in.grad is not None:  # a mean over nothing is NaN
                        share = torch.where(weight > 0, weight * widen(stand_in.grad.to_dense()), 0)
                        sums[slot] += share
                        squares[slot] += torch.where(count > 0, squared_norm(share) / count, 0)
            if summed or (whole_loss - summed_loss).abs() >= (whole_loss - mean_loss / total).abs():
                break
            for each in (squares, *sums):
                each.zero_()
    mean_squares = torch.stack([squared_norm(gradient_sum) for gradient_sum in sums])
    return (squares * counts.sum() - mean_squares) / (1 if summed else total**2)


def order_matters(model: nn.Module, losses: Losses, batch: Any, layout: BatchLayout) -> bool:
    """Whether the loss changes when the supposed examples change places."""

    def loss_of(index: Tensor) -> float:
        with sandbox(model), uncompiled():
            model.eval()
            return sum(loss.item() for loss in losses(layout.take(batch, index)))

    index = torch.arange(layout.count(batch))
    before, after = loss_of(index), loss_of(index.roll(1))
    return abs(after - before) > SAME_LOSS * abs(before)


@contextmanager
def _stand_ins(model: nn.Module, parameters: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    """Put twins in the parameters' places. They have no hooks, be it the user's or DDP's."""
    twins: dict[Tensor, Tensor] = {p: nn.Parameter(p.detach()) for p in parameters}
    tables = [own_parameters(module) for module in model.modules()]
    places = [(table, name, p) for table in tables for name, p in table.items() if p in twins]
    try:
        for table, name, parameter in places:
            table[name] = twins[parameter]
        yield list(twins.values())
    finally:
        for table, name, parameter in places:
            table[name] = parameter


def _freeze_batch_statistics(model: nn.Module) -> None:
    for layer in filter(uses_batch_statistics, model.modules()):
        layer.training = False
        if layer.running_mean is None:
            like = next(model.parameters())
            layer.running_mean = like.new_zeros(layer.num_features)
            layer.running_var = like.new_ones(layer.num_features)


def _backpropagate(losses: Losses, piece: Any, examples: slice) -> tuple[Tensor, Tensor | float]:
    """Returns the slice's first loss, and its weight in the whole batch's loss."""
    first = None
    try:
        with LossWeight() as seen:
            for loss in losses(piece):
                first = first or (loss.detach(), seen.of(loss, examples.stop - examples.start))
                backward(loss)
    except (RuntimeError, ValueError, IndexError) as error:
        raise InputError(
            f"the loss failed on examples {examples.start} to {examples.stop - 1} of the batch "
            f"({error}). Engine loop needs a loss that accepts any slice; engine auto does not"
        ) from error
    return first or (torch.zeros(()), 0.0)
