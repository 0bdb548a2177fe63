"""A progress bar over the budget. Lightning's counts batches, and the run is one endless epoch."""

import sys
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from tqdm import tqdm

from noisebatch.training.callbacks.recorder import Recorder

SHOWN = {"loss": "loss {:.3g}", "batch_size": "batch {}", "snr": "SNR {:.3g}"}
LOG_FILE_INTERVAL = 10  # seconds between updates when the output is not a terminal


class ProgressBar(Callback):
    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self._bar: tqdm[Any] | None = None
        self._shown: dict[str, float] = {}

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        learner = self.recorder.learner
        self._bar = tqdm(
            total=1.0,
            initial=learner.budget.progress(learner.spent),
            bar_format="{percentage:3.0f}% |{bar}| {desc}, {remaining} left{postfix}",
            desc=learner.budget.describe(learner.spent),
            mininterval=0.1 if sys.stderr.isatty() else LOG_FILE_INTERVAL,
            miniters=0,
            smoothing=0.05,
            dynamic_ncols=True,
        )

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        assert self._bar is not None
        learner, bar = self.recorder.learner, self._bar
        self._shown |= self.recorder.row
        parts = [form.format(self._shown[key]) for key, form in SHOWN.items() if key in self._shown]
        bar.set_description_str(learner.budget.describe(learner.spent), refresh=False)
        bar.set_postfix_str(", ".join(parts), refresh=False)
        bar.update(learner.budget.progress(learner.spent) - bar.n)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._close()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        self._close()

    def _close(self) -> None:
        if self._bar is not None:
            self._bar.close()
