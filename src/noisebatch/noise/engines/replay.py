"""The loop engine: the loss is run again on each micro-batch. It handles any model."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from noisebatch.errors import InputError
from noisebatch.noise.engines.taps import uncompiled
from noisebatch.noise.layout.axes import BatchLayout
from noisebatch.noise.loss_weights import LossWeight
from noisebatch.noise.rules.normalization import freeze_batch_statistics
from noisebatch.tensors.norms import squared_norm, widen
from noisebatch.tensors.partition import Partition
from noisebatch.tensors.sandbox import Losses, backward, sandbox


def replay(
    model: nn.Module,
    parameters: Sequence[Tensor],
    losses: Losses,
    batch: Any,
    layout: BatchLayout,
    micro_batches: Partition,
    given_weights: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Each parameter's Σ w_i ‖g_i − ḡ‖² and ‖ḡ‖², as `Reading` defines them.

    The mean is the replay's own, since dropout draws other masks on slices.
    """
    sums = [torch.zeros_like(widen(parameter)) for parameter in parameters]
    squares, total = sums[0].new_zeros(len(parameters)), sums[0].new_zeros(())
    counts = squares.new_tensor(micro_batches.sizes) if given_weights is None else given_weights
    with sandbox(model), uncompiled():
        for examples, count in zip(micro_batches, counts, strict=True):
            if examples.stop - examples.start == 1:  # it has no statistics; only such slices follow
                freeze_batch_statistics(model)
            found = _backpropagate(losses, layout.take(batch, examples), examples)
            weight = total.new_zeros(()) + (found if given_weights is None else count)
            total += weight
            for slot, parameter in enumerate(parameters):
                if parameter.grad is not None:  # a mean over nothing is NaN
                    share = torch.where(weight > 0, weight * widen(parameter.grad.to_dense()), 0)
                    sums[slot] += share
                    squares[slot] += torch.where(count > 0, squared_norm(share) / count, 0)
                    parameter.grad = None
    mean_squares = torch.stack([squared_norm(gradient_sum) for gradient_sum in sums]) / total**2
    return squares * counts.sum() / total**2 - mean_squares, mean_squares


def _backpropagate(losses: Losses, piece: Any, examples: slice) -> Tensor | float:
    """Returns the weight of the slice in the whole batch's loss."""
    weight = None
    try:
        with LossWeight() as seen:
            for loss in losses(piece):
                weight = seen.of(loss, examples.stop - examples.start) if weight is None else weight
                backward(loss)
    except (RuntimeError, ValueError, IndexError) as error:
        raise InputError(
            f"the loss failed on examples {examples.start} to {examples.stop - 1} of the batch "
            f"({error}). Some parameters can only be measured on slices, so the loss must accept "
            "any number of examples; or accumulate gradients, with micro_batch at least the "
            "loader's batch size"
        ) from error
    return 0.0 if weight is None else weight
