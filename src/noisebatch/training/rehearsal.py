"""A trial step before training: it finds what does not fit together, and plans the chunks."""

import math
import warnings
from typing import Any

import torch
from torch import Tensor, nn

from noisebatch.config.build import as_input_error
from noisebatch.data.batch import Batch
from noisebatch.data.preparation import first_examples
from noisebatch.errors import InputError
from noisebatch.noise.engines.one_pass import uncompiled
from noisebatch.tensors.device import free_memory
from noisebatch.tensors.graph import is_reentrant, nodes_behind
from noisebatch.tensors.nested import map_tensors
from noisebatch.tensors.sandbox import sandbox
from noisebatch.training.chunks import ChunkPlan
from noisebatch.training.objective import Objective, Watchers
from noisebatch.training.resizer import BatchResizer
from noisebatch.training.task import Task

TRIAL_EXAMPLES = 8
CPU_CHUNK_BYTES = 256 << 20  # of activations; a CPU gains nothing from larger chunks
MEMORY_FRACTION = 0.25  # the backward pass needs room of its own beside the activations


def rehearse(
    model: nn.Module, task: Task, resizer: BatchResizer, asked: int | None, saved: int | None
) -> ChunkPlan:
    """`asked` is the user's chunk size, and `saved` is what a resumed run had come down to."""
    data, meter, objective = resizer.data, resizer.meter, Objective(model, task.loss)
    weights, largest_batch = objective.parameters, resizer.decider.controller.bounds[1]
    with (
        as_input_error("the model, the loss and the metric do not fit the data"),
        warnings.catch_warnings(),
        uncompiled(),
        sandbox(nn.ModuleList([model, *task.modules])),
    ):
        warnings.filterwarnings("error", "Using a target size")
        batch = first_examples(data.splits, TRIAL_EXAMPLES, weights[0])
        example_bytes, nests_backward = _try_forward(model, task, batch)
        objective.backward(batch, watchers=Watchers(trial := meter.for_rehearsal()))
        trial.read()
        has_sparse = any(each.grad is not None and each.grad.is_sparse for each in weights)

    if min(largest_batch, data.population or math.inf) < data.smallest_batch:
        each = "two examples, for BatchNorm" if data.coupled else "an example"
        raise InputError(
            f"controller: this run needs a batch of at least {data.smallest_batch}, since each "
            f"device needs {each}"
        )
    summed = getattr(task.criterion, "reduction", None) == "sum"
    if summed and (asked is not None or data.ranks.count > 1):
        raise InputError("device.chunk_size and device=ddp need a loss that is a mean, not a sum")
    coupled = data.coupled or meter.planner.mixes_examples
    free = task.is_plain_mean and not coupled  # chunks would change nothing but rounding
    may_shrink = asked is not None or not (coupled or summed)
    size = min(filter(None, (asked, saved)), default=None)
    if not may_shrink:
        needed = example_bytes * largest_batch / data.ranks.count
        if needed > free_memory(weights[0].device):
            raise InputError(
                f"a batch of {largest_batch:,} needs {needed / 1e9:.0f} GB at once, more than "
                "is free. Lower it, or accept that chunks change this model, and set "
                "device.chunk_size"
            )
    elif size is None:
        size = _fitting_size(weights, example_bytes, meter.micro_batch, free)
    # Where chunks are free, a pass for each micro-batch beats both a replay and an estimate.
    apart = meter.engine == "loop" or bool(meter.unread)
    overlaps = not (has_sparse or nests_backward)  # DDP's buckets cannot follow either
    unit = meter.micro_batch
    return ChunkPlan(size, may_shrink, unit, free and apart, free and not apart, overlaps)


def _fitting_size(weights: list[Tensor], example_bytes: float, micro_batch: int, free: bool) -> int:
    fitting = MEMORY_FRACTION * free_memory(weights[0].device) / example_bytes
    if free and weights[0].is_cpu:
        # Every chunk reads the weights again, so it must be large enough to be worth that.
        enough = max(CPU_CHUNK_BYTES, 8 * sum(each.nbytes for each in weights)) / example_bytes
        fitting = min(fitting, max(enough, micro_batch))
    return int(fitting // micro_batch * micro_batch or max(fitting, 1))


def _try_forward(model: nn.Module, task: Task, batch: Batch) -> tuple[float, bool]:
    """Run the model, the loss and the metric.

    Returns the bytes that the backward pass keeps for an example, and whether it nests others.
    """
    storages: dict[int, int] = {}

    def count(tensor: Tensor) -> Tensor:
        if tensor.layout == torch.strided:
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    def unpack(tensor: Any) -> Any:
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(count, unpack):
        outputs = model(batch.inputs)
        loss = task.loss(outputs, batch.targets)
    if not isinstance(loss, Tensor) or loss.ndim:
        raise InputError("loss: it must return one number, the mean over the batch")
    task.observe(map_tensors(Tensor.detach, outputs), batch.targets)
    task.score.sums()
    for parameter in model.parameters():
        storages.pop(parameter.untyped_storage().data_ptr(), None)
    nodes = nodes_behind(loss.grad_fn) if loss.grad_fn else []
    return max(sum(storages.values()), 1) / batch.size, any(map(is_reentrant, nodes))
