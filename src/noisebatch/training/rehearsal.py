"""A trial step before training: it finds what does not fit together, and chooses the chunk size."""

import math
import warnings
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor

from noisebatch.batch import Batch
from noisebatch.config.build import blaming
from noisebatch.errors import InputError
from noisebatch.noise.meter import NoiseMeter
from noisebatch.noise.rules.normalization import uses_batch_statistics
from noisebatch.objective import Objective
from noisebatch.tensors.nested import map_tensors
from noisebatch.tensors.sandbox import sandbox
from noisebatch.training.host import total_memory
from noisebatch.training.learner import Learner

TRIAL_EXAMPLES = 8
CPU_CHUNK_BYTES = 256 << 20  # of activations; a CPU gains nothing from larger chunks
MEMORY_SHARE = 0.25  # the backward pass needs room of its own beside the activations


class Rehearsal(Callback):
    def __init__(self, meter: NoiseMeter, chunk_size: int | None, largest_batch: int) -> None:
        self.meter, self.chunk_size, self.largest_batch = meter, chunk_size, largest_batch

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        assert isinstance(pl_module, Learner)
        learner, data, objective = pl_module, pl_module.data, pl_module.objective
        trial = NoiseMeter(2, self.meter.engine)
        with (
            blaming("the model, the loss and the metric do not fit the data"),
            warnings.catch_warnings(),
            trainer.precision_plugin.forward_context(),
            sandbox(learner),
        ):
            warnings.filterwarnings("error", "Using a target size")
            batch = data.sample(TRIAL_EXAMPLES, objective.parameters[0])
            example_bytes = _activation_bytes(learner, batch) / batch.size
            probe = Objective(learner.model, learner.task.loss)
            probe.meter = trial
            probe.backward(batch)
        self.meter.replayed, self.meter.planner = trial.replayed, trial.planner

        data.coupled = any(map(uses_batch_statistics, learner.model.modules()))
        if min(self.largest_batch, data.population or math.inf) < data.smallest_batch:
            each = "two examples, for BatchNorm" if data.coupled else "an example"
            raise InputError(
                f"controller: this run needs a batch of at least {data.smallest_batch}, since each "
                f"device needs {each}"
            )
        plan = trial.planner.plan
        coupled = data.coupled or (plan is not None and plan.mixes_examples)
        summed = getattr(learner.task.criterion, "reduction", None) == "sum"
        if summed and (self.chunk_size is not None or data.ranks.count > 1):
            raise InputError(
                "device.chunk_size and device=ddp need a loss that is a mean, not a sum"
            )
        free_to_chunk = learner.task.is_plain_mean and not coupled
        objective.chunk_unit = self.meter.micro_batch
        objective.may_chunk = self.chunk_size is not None or not (coupled or summed)
        objective.chunk_size = self._chunk_size(learner, example_bytes, free_to_chunk)
        # Once a replay is needed, running the micro-batches once each beats running them twice.
        needs_loop = self.meter.engine == "loop" or (self.meter.engine == "auto" and trial.replayed)
        objective.chunk_by_micro_batch = bool(free_to_chunk and needs_loop)
        objective.separable = free_to_chunk and not trial.replayed and self.meter.engine != "loop"

    def _chunk_size(self, learner: Learner, example_bytes: float, free: bool) -> int | None:
        objective, micro_batch = learner.objective, self.meter.micro_batch
        restored = objective.chunk_size  # what a resumed run had come down to
        if self.chunk_size is not None:
            return min(self.chunk_size, restored or self.chunk_size)
        if not objective.may_chunk:
            needed = example_bytes * self.largest_batch / objective.ranks.count
            if needed > total_memory(learner.device):
                raise InputError(
                    f"a batch of {self.largest_batch:,} needs {needed / 1e9:.0f} GB at once, "
                    "more than there is. Lower it, or accept that chunks change this model, and "
                    "set device.chunk_size"
                )
        if restored is not None or not objective.may_chunk:
            return restored
        fitting = MEMORY_SHARE * total_memory(learner.device) / example_bytes
        if free and learner.device.type == "cpu":
            # Every chunk reads the weights again, so it must be large enough to be worth that.
            weight_bytes = sum(parameter.nbytes for parameter in objective.parameters)
            enough = max(CPU_CHUNK_BYTES, 8 * weight_bytes) / example_bytes
            fitting = min(fitting, max(enough, micro_batch))
        return int(fitting // micro_batch * micro_batch or max(fitting, 1))


def _activation_bytes(learner: Learner, batch: Batch) -> int:
    """Run the model, the loss and the metric, and count what the backward pass has to keep."""
    storages: dict[int, int] = {}

    def count(tensor: Tensor) -> Tensor:
        if tensor.layout == torch.strided:
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    def unpack(tensor: Any) -> Any:
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(count, unpack):
        outputs = learner.model(batch.inputs)
        loss = learner.task.loss(outputs, batch.targets)
    if not isinstance(loss, Tensor) or loss.ndim:
        raise InputError("loss: it must return one number, the mean over the batch")
    learner.task.observe(map_tensors(Tensor.detach, outputs), batch.targets)
    if learner.task.score.compute().numel() != 1:
        raise InputError("metric: it must give one number")
    for parameter in learner.parameters():
        storages.pop(parameter.untyped_storage().data_ptr(), None)
    return max(sum(storages.values()), 1)
