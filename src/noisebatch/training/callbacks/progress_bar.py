"""A progress bar over the budget. Lightning's counts batches, and the run is one endless epoch."""

from typing import Any

from lightning.pytorch import Callback

from noisebatch.runs.progress import progress_bar
from noisebatch.training.callbacks.recorder import Recorder

SHOWN = {"loss": "loss {:.3g}", "batch_size": "batch {}", "snr": "SNR {:.3g}"}


class ProgressBar(Callback):
    def __init__(self, recorder: Recorder) -> None:
        self.recorder, self.learner = recorder, recorder.learner
        self._bar: Any = None
        self._shown: dict[str, float] = {}

    def on_train_start(self, *_: Any) -> None:
        spent, form = self.learner.spent, "{desc}, {remaining} left{postfix}"
        start = {
            "initial": self.learner.budget.progress(spent),
            "desc": self.learner.budget.describe(spent),
        }
        self._bar = progress_bar(form, smoothing=0.05, dynamic_ncols=True, **start)

    def on_train_batch_end(self, *_: Any) -> None:
        self._shown |= self.recorder.row
        parts = [form.format(self._shown[key]) for key, form in SHOWN.items() if key in self._shown]
        self._bar.set_description_str(
            self.learner.budget.describe(self.learner.spent), refresh=False
        )
        self._bar.set_postfix_str(", ".join(parts), refresh=False)
        self._bar.update(self.learner.budget.progress(self.learner.spent) - self._bar.n)

    def on_train_end(self, *_: Any) -> None:
        if self._bar is not None:
            self._bar.close()

    def on_exception(self, *_: Any) -> None:
        self.on_train_end()
