"""AdaptiveBatch leaves a Lightning job's own habits as they were."""

import csv
import time
from datetime import timedelta
from functools import wraps
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint, StochasticWeightAveraging
from lightning.pytorch.loggers import CSVLogger
from support import oracle
from support.lightning_job import Classifier, X, Y, fit, fp16, loader
from torch import nn
from torch.nn.functional import cross_entropy

from noisebatch import AdaptiveBatch, NoiseMonitor
from noisebatch.control import FixedController


def pinned(size, coupling="none", **options):
    return AdaptiveBatch(controller=FixedController(batch_size=size, coupling=coupling), **options)


def assert_same(module, other, **tolerance):
    torch.testing.assert_close(module.net.state_dict(), other.net.state_dict(), **tolerance)


@pytest.mark.parametrize("hook", ["optimizer_step", "training_step", "on_before_optimizer_step"])
def test_a_warm_up_by_hand_gets_the_gain_in_each_group(hook):
    def warmed(rate):
        @wraps(getattr(Classifier, hook))
        def set_rates(self, *args):
            for share, group in enumerate(self.trainer.optimizers[0].param_groups, 1):
                group["lr"] = share * rate(self.global_step + 1)
            return getattr(Classifier, hook)(self, *args)

        def two_groups(parameters):
            first, *others = parameters
            return torch.optim.SGD([{"params": [first]}, {"params": others}], 1)

        return type("Warmed", (Classifier,), {hook: set_rates})(optimizer=two_groups)

    fit(held := warmed(lambda step: step / 1000), loader(8), pinned(32, "linear"))
    fit(large := warmed(lambda step: 16 * step / 1000), loader(32))
    assert_same(held, large)
    assert held.calls < 32, "most batches were joined"


def test_weight_averaging_refreshes_batch_norm_on_every_batch():
    module, averaging = (
        Classifier(nn.BatchNorm1d(8)),
        StochasticWeightAveraging(0.01, 2, device=None),
    )
    fit(module, loader(16), AdaptiveBatch(C=100, max_batch=128), averaging, max_epochs=3)
    assert module.net[2].num_batches_tracked == 32


def test_joined_batches_land_on_logs_checkpoints_and_validations(tmp_path):
    class Validations(Callback):
        def on_validation_end(self, trainer, _):
            steps.append(trainer.global_step)

    steps, saver = [], ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=25, save_top_k=-1)
    logger, module = CSVLogger(tmp_path), Classifier()
    options = {"val_check_interval": 30, "num_sanity_val_steps": 0, "log_every_n_steps": 20}
    callbacks = pinned(56), saver, Validations()
    fit(module, loader(8), *callbacks, val=loader(512), logger=logger, **options)
    assert steps == [30, 60]
    assert sorted(path.stem for path in tmp_path.glob("*.ckpt")) == ["step=25", "step=50"]
    with Path(logger.log_dir, "metrics.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["loss_step"]]
    assert [int(row["step"]) for row in rows] == [19, 39, 59]
    assert module.seen == list(range(512))
    assert module.calls < 32


def test_validation_by_time_sees_all_gradients_so_far():
    class Slow(Classifier):
        def on_train_batch_end(self, *_):
            time.sleep(0.01)

        def on_validation_start(self):
            assert not noise.watcher.has_held
            weights.append(float(self.net[0].weight.sum()))

    weights, noise = [], pinned(512, join=False)
    timed = {"val_check_interval": timedelta(seconds=0.05), "num_sanity_val_steps": 0}
    fit(Slow(), loader(16), noise, val=loader(512), **timed)
    assert len(set(weights)) == len(weights) > 1


def test_an_epoch_that_ends_early_loses_no_gradient():
    class Stopping(Classifier):
        def on_train_batch_start(self, batch, batch_idx):
            return -1 if batch_idx == 7 else None

    fit(stopped := Stopping(), loader(8), pinned(32), gradient_clip_val=0.1)
    fit(large := Classifier(), loader(32, 56), gradient_clip_val=0.1)
    assert_same(stopped, large)


@pytest.mark.filterwarnings("ignore:`training_step` returned `None`")
@pytest.mark.parametrize("is_scaled", [False, True])
def test_a_step_that_returns_none_loses_no_gradient(is_scaled):
    class Skipping(Classifier):
        def training_step(self, batch, batch_idx):
            return None if batch_idx == 3 else super().training_step(batch, batch_idx)

    def precision():
        return {"plugins": fp16(8.0)} if is_scaled else {}

    fit(held := Skipping(), loader(8, 32), pinned(32), **precision())
    fit(large := Classifier(), loader(24, 24), **precision())
    assert_same(held, large, atol=1e-4, rtol=0)


def test_a_fused_optimizer_is_held_under_a_loss_scale():
    def fused():
        return Classifier(optimizer=lambda parameters: torch.optim.SGD(parameters, 0.1, fused=True))

    fit(held := fused(), loader(8, 64), pinned(32), plugins=fp16(8.0))
    fit(large := fused(), loader(32, 64), plugins=fp16(8.0))
    assert_same(held, large, atol=1e-4, rtol=0)


def test_no_hook_is_overwritten_and_a_second_fit_is_like_the_first():
    class Witness(Callback):
        def on_after_backward(self, trainer, module):
            assert not {"on_before_optimizer_step", "configure_gradient_clipping"} & {*vars(module)}
            assert all(parameter.grad is not None for parameter in module.parameters())
            assert not vars(self).keys() & vars(Callback).keys()

    noise, modules = pinned(32, "linear", join=False), [Classifier(), Classifier()]
    for module in modules:
        trainer = fit(module, loader(8, 128), noise, Witness())
    assert_same(*modules)
    assert "advance" not in vars(trainer.fit_loop.epoch_loop)


def test_the_monitor_reads_manual_optimization():
    class Manual(Classifier):
        def training_step(self, batch):
            self.optimizers().zero_grad()
            for x, y in zip(batch[1].chunk(2), batch[2].chunk(2), strict=True):
                self.manual_backward(cross_entropy(self.net(x), y) / 2)
            self.clip_gradients(self.optimizers(), 1e-3)
            self.optimizers().step()

    module, monitor = Manual(), NoiseMonitor(8)
    module.automatic_optimization = False
    expected = oracle.loop(module.net, cross_entropy, X[:32], Y[:32], 8)
    expected.signal = expected.grad_norm**2
    trainer = fit(module, loader(32, 32), monitor)
    oracle.assert_matches(monitor.reading, expected)
    assert trainer.callback_metrics["snr"] == pytest.approx(expected.snr, rel=1e-4)
