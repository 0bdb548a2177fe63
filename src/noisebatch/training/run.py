"""One run, from its settings to its closing summary."""

import math
import signal
from dataclasses import asdict, replace
from typing import Any

from lightning.pytorch import Callback, Trainer, seed_everything
from lightning.pytorch.plugins.environments import LightningEnvironment

from noisebatch.config.build import Settings
from noisebatch.data.module import ResizableData
from noisebatch.errors import Diverged, InputError, OutOfMemory, Stopped
from noisebatch.formats.files import write_json
from noisebatch.formats.migrations import FORMAT
from noisebatch.runs.folder import RunFolder
from noisebatch.tensors.ranks import ALONE, Ranks
from noisebatch.training.assembly import build_learner, model_to_train
from noisebatch.training.budget import default_limit
from noisebatch.training.callbacks.checkpoints import AtomicCheckpointIO, Checkpointer
from noisebatch.training.callbacks.progress_bar import ProgressBar
from noisebatch.training.callbacks.recorder import Recorder
from noisebatch.training.cluster.strategy import ManualReduceDDP
from noisebatch.training.host import accelerator, prepare_host
from noisebatch.training.model.head import HEAD_BATCH, HEAD_IMAGES, fit_head
from noisebatch.training.model.warm_start import EarlierRun
from noisebatch.training.model.weights import save_tensors
from noisebatch.training.rates.pilots import choose_rate
from noisebatch.training.rates.recipe import TRAINED_START, for_trained_weights
from noisebatch.training.reading import build_splits
from noisebatch.training.summary import closing_lines, opening_lines, summarize

RANK_STRIDE = 2654435761
_FULL_PRECISION_NAMES: dict[str, Any] = {"16": "16-mixed", "bf16": "bf16-mixed"}


def train(
    settings: Settings, folder: RunFolder, overrides: list[str] | None, ranks: Ranks = ALONE
) -> float:
    """Train to the end of the budget. Returns the validation loss or, failing it, the objective."""
    prepare_host(settings["device"])
    run = Run(settings, folder, overrides, ranks)
    try:
        run.fit()
        if ranks.leads:
            print("\n".join(closing_lines(run.recorder)), flush=True)
        figures = run.recorder.held_out
        return figures.get("val_loss", figures.get("train_objective", math.nan))
    finally:
        run.learner.optimizer.state.clear()  # a sweep's next job must not wait for the collector


class Run(Callback):
    """Wires the parts together. `overrides` is None for a run that is being resumed."""

    def __init__(
        self, settings: Settings, folder: RunFolder, overrides: list[str] | None, ranks: Ranks
    ) -> None:
        self.settings, self.folder, self.overrides, self.ranks = settings, folder, overrides, ranks
        seed_everything(settings["data"]["split_seed"], verbose=False)
        self.resuming = overrides is None and folder.checkpoint.exists()
        earlier = EarlierRun.of(settings, folder if self.resuming else None)
        splits = build_splits(settings, earlier.spec if earlier else None)
        if not any(settings["budget"].values()):
            settings["budget"] |= default_limit(settings, splits.train.size)
        seed_everything(settings["seed"], verbose=False)
        model = model_to_train(settings, splits, earlier)
        if not self.resuming and (changes := for_trained_weights(settings, model)):
            settings |= changes
            splits = replace(splits, notes=(*splits.notes, TRAINED_START))
        self.learner = build_learner(settings, splits, model, ranks)
        if not ranks.leads:  # dropout masks must differ
            seed_everything((settings["seed"] + RANK_STRIDE * ranks.index) % 2**32, verbose=False)
        self.recorder = Recorder(self.learner, folder, settings)
        self.checkpointer = Checkpointer(
            self.recorder,
            settings["checkpoint"]["every_steps"],
            # This is what stands after a `kill -9`.
            on_save=lambda: self._write_summary("interrupted", "the run has not finished"),
        )

    def _trainer(self) -> Trainer:
        device = self.settings["device"]
        # In this order: the folder is made before it is written to, and a checkpoint comes after
        # its step's row.
        callbacks = [self, self.learner.resizer, self.recorder, self.checkpointer]
        if self.settings["progress_bar"] and self.ranks.leads:
            callbacks.insert(-1, ProgressBar(self.recorder))
        return Trainer(
            accelerator=accelerator(device),
            strategy=ManualReduceDDP() if self.ranks.count > 1 else "auto",
            devices=device.get("devices", 1),
            num_nodes=device.get("num_nodes", 1),
            precision=_FULL_PRECISION_NAMES.get(device["precision"], device["precision"]),
            deterministic=device["deterministic"],
            callbacks=callbacks,
            plugins=[AtomicCheckpointIO(), LightningEnvironment()],
            max_epochs=-1,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )

    def on_train_start(self, *_: object) -> None:
        """Make the folder a run, now that the rehearsal has passed."""
        self.checkpointer.listen()
        if self.ranks.leads:
            print("\n".join(opening_lines(self.learner.data.splits)), flush=True)
            if self.resuming:
                print(f"Resuming after step {self.learner.spent.steps:,}.", flush=True)
        if self.settings["model"]["name"] == "timm" and not self.resuming:
            self._fit_new_head()
        if self.overrides is not None and self.ranks.leads:
            data = self.learner.data
            spec = asdict(data.splits.spec) | {"fingerprints": data.fingerprints}
            write_json(self.folder.data_spec, {"format": FORMAT, **spec})
            self.folder.write_config(self.settings, self.overrides)
        if self.settings["optimizer"]["lr"] == "auto" and not self.resuming:
            self._choose_rate()

    def _choose_rate(self) -> None:
        try:
            choose_rate(self.learner, self.settings["optimizer"]["usual_lr"])
        except Stopped as stop:
            reason = f"stopped by {signal.Signals(stop.signal).name} {stop.message}"
            self._write_summary("interrupted", reason)
            message = f"{reason}; continue with {self.folder.resume_command}"
            raise Stopped(message, stop.signal) from None

    def _fit_new_head(self) -> None:
        if not self.settings["model"]["pretrained"] or self.settings["init_from"] is not None:
            return
        weights = list(self.learner.model.parameters())
        unsharded = ResizableData(self.learner.data.splits, self.settings["seed"])
        images = unsharded.in_order("train", HEAD_BATCH, weights[0], HEAD_IMAGES)
        fit_head(self.learner.model, images)
        if self.ranks.count > 1:
            self.ranks.follow_leader(weights)

    def fit(self) -> None:
        folder, trainer, resuming = self.folder, self._trainer(), self.resuming
        if self.overrides is None and not resuming and _has_rows(folder):
            raise InputError(f"{folder.checkpoint} is missing, so the run cannot continue")
        try:
            checkpoint = folder.checkpoint if resuming else None
            trainer.fit(self.learner, datamodule=self.learner.data, ckpt_path=checkpoint)
        except Diverged as error:
            self._write_summary("diverged", str(error))
            raise Diverged(
                f"the run diverged: {error}. Lower optimizer.lr or set optimizer.clip. The "
                f"checkpoint of step {self.checkpointer.saved_step} is kept in {folder.path}"
                if self.checkpointer.saved_step is not None
                else f"the run diverged: {error}. Check the data and the loss"
            ) from None
        except OutOfMemory as error:
            self._write_summary("interrupted", str(error))
            raise OutOfMemory(f"{error}. The run is kept in {folder.path}") from None
        except SystemExit as stop:
            if isinstance(stop, Stopped) or not trainer.interrupted:
                raise
            self.checkpointer.request_stop(signal.SIGINT)  # Lightning turns Ctrl-C into an exit
        finally:
            self.recorder.close()
            self.learner.data.close()
        finished = self.recorder.finished and not trainer.interrupted
        if finished and self.ranks.leads:
            for name, weights in self.recorder.evaluator.weights_by_file().items():
                save_tensors(weights, folder.weights.with_stem(name))
            gave_up = self.recorder.evaluator.gave_up
            self._write_summary("finished", "its patience ran out" if gave_up else None)
        if (received := self.checkpointer.signal) is not None:
            if not finished and self.checkpointer.saved_step is not None:
                self._write_summary("interrupted", f"stopped by {received.name}")
            raise Stopped(
                f"stopped by {received.name} after step {self.learner.spent.steps}; continue with "
                f"{folder.resume_command}",
                received,
            )

    def _write_summary(self, status: str, reason: str | None = None) -> None:
        if self.ranks.leads:
            write_json(self.folder.summary, summarize(self.recorder, status, reason))


def _has_rows(folder: RunFolder) -> bool:
    return folder.metrics.exists() and folder.metrics.read_bytes().count(b"\n") > 1
