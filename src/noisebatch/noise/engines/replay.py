"""The loop engine: the loss is run again on each micro-batch. It handles any model."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from noisebatch.errors import InputError
from noisebatch.noise.engines.taps import uncompiled
from noisebatch.noise.layout.axes import BatchLayout
from noisebatch.noise.layout.loss_weights import WeightedMean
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
    """Each parameter's Σ f_i ‖g_i − ḡ‖² and ‖ḡ‖², with f_i micro-batch i's fraction of the loss.

    The mean is the replay's own, since dropout draws other masks on slices.
    """
    sums = [torch.zeros_like(widen(parameter)) for parameter in parameters]
    squares, total = sums[0].new_zeros(len(parameters)), sums[0].new_zeros(())
    with sandbox(model), uncompiled():
        for index, examples in enumerate(micro_batches):
            if examples.stop - examples.start == 1:  # it has no statistics; only such slices follow
                freeze_batch_statistics(model)
            weight = _backpropagate(losses, layout.take(batch, examples), examples)
            if given_weights is not None:
                weight = given_weights[index]
            total += weight
            for slot, parameter in enumerate(parameters):
                if parameter.grad is not None:
                    gradient = widen(parameter.grad.to_dense())
                    if isinstance(weight, Tensor):  # a mean over nothing is NaN
                        gradient = torch.where(weight > 0, gradient, 0)
                    sums[slot] += weight * gradient
                    squares[slot] += weight * squared_norm(gradient)
                    parameter.grad = None
    mean_squares = torch.stack([squared_norm(gradient_sum) for gradient_sum in sums]) / total**2
    return squares / total - mean_squares, mean_squares


def _backpropagate(losses: Losses, piece: Any, examples: slice) -> Tensor | int:
    """Returns the weight of the slice in the whole batch's loss."""
    weight: Tensor | int = examples.stop - examples.start
    try:
        for loss in losses(piece):
            if mean := WeightedMean.inside(loss):
                weight = mean.total()
            backward(loss)
    except (RuntimeError, ValueError, IndexError) as error:
        raise InputError(
            f"the loss failed on examples {examples.start} to {examples.stop - 1} of the batch "
            f"({error}). Some parameters can only be measured on slices, so the loss must accept "
            "any number of examples; or accumulate gradients, with micro_batch at least the "
            "loader's batch size"
        ) from error
    return weight
