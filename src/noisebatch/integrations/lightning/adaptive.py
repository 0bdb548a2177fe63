"""A noise-controlled batch for anyone's LightningModule."""

from functools import partial
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import WeightAveraging

from noisebatch.errors import InputError
from noisebatch.integrations.adapting.adapter import Adapter, Adapting
from noisebatch.integrations.lightning.internals import SteeredLoop, must_step
from noisebatch.integrations.lightning.monitor import NoiseMonitor
from noisebatch.integrations.loaders import batch_size_of


class AdaptiveBatch(Adapting, NoiseMonitor):
    """`NoiseMonitor`, and a batch that follows the noise scale. It also logs `batch_size`.

    The loader is left alone. To grow the batch k times, k of its batches are joined into one pass,
    or k − 1 optimizer steps are held back. Each still counts in `global_step` and for schedulers,
    so a schedule ends where it did.

    Args:
        C: the batch aims at C / micro_batch times the noise scale, whatever that saves or loses.
            Left out, it grows only as far as keeps the accuracy and saves time.
        coupling: how the learning rate follows the batch: `capped` (the default without a C),
            `noise` (the default with one), `linear`, `sqrt` or `none`. Schedulers never see the
            factor, which is logged as `lr_gain`.
        max_batch: by default, 16 times the starting batch. That is the loader's batch times
            accumulation and devices, and it is also the smallest.
        step_cost: that of an earlier run, to repeat it. Left out, it is measured.
        controller: one from `noisebatch.control`, or your own, in place of those four.
        join: whether batches may be joined into one pass. By default they are, unless the loader
            drops its last batch or the model is compiled.
        options: as for `NoiseMonitor`.
    """

    def __init__(self, C: float | None = None, **options: Any) -> None:
        self._watch_with(Adapter(C, **options))
        self._loop: SteeredLoop | None = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        if stage == "fit" and not pl_module.automatic_optimization:
            raise InputError("AdaptiveBatch needs automatic optimization; use NoiseMonitor")

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        if any(isinstance(each, WeightAveraging) for each in trainer.callbacks):  # type: ignore[attr-defined]
            self.watcher.joiner.hesitate("the weights are averaged after each batch")
        self._loop = SteeredLoop(trainer, self.watcher, partial(self._report, trainer))

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: Any, optimizer: Any) -> None:
        if self._is_in_window and self._scaler is not None:  # a None makes Lightning skip this step
            self.watcher.postpone()
        super().on_before_optimizer_step(trainer, pl_module, optimizer)

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *args: Any) -> None:
        self.watcher.put_aside()  # only now, so that `on_after_backward` sees gradients
        super().on_train_batch_end(trainer, pl_module, *args)

    def state_dict(self) -> dict[str, Any]:
        self.watcher.share_held()  # only the first rank's is saved
        return super().state_dict()

    def _serve(self, trainer: Trainer, pl_module: LightningModule) -> bool:
        if is_new := super()._serve(trainer, pl_module):
            self.watcher.joiner.attach(trainer.train_dataloader, pl_module.device)
        return is_new

    def _before_pass(self, trainer: Trainer, batch: Any, batch_idx: int) -> None:
        adapter, passes = self.watcher, trainer.accumulate_grad_batches
        setup = [size := batch_size_of(trainer.train_dataloader), passes * trainer.world_size]
        is_new_fit = trainer.fit_loop.total_batch_idx == 0
        if is_new_fit or setup != adapter.setup:
            counts = self.meter.planner.readings_of(batch, adapter.batch_axis)[1].values()
            examples = size if size and size in counts else next(iter(counts))
            start = passes * round(sum(adapter.ranks.gather(examples)[0]))
            adapter.set_up(setup, start, afresh=is_new_fit)
        if batch_idx % passes == 0:
            assert self._loop is not None
            adapter.begin_window(self._loop.joined, must_step(trainer))

    def _detach(self) -> None:
        if self._loop is not None:
            self._loop.close()
        self._loop = None
        super()._detach()
