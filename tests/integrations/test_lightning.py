"""NoiseMonitor and AdaptiveBatch on modules that know nothing of them."""

import copy
import csv
import math
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import GradientAccumulationScheduler, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.strategies import DeepSpeedStrategy, FSDPStrategy
from support import oracle
from support.lightning_job import Classifier, Readings, X, Y, fit, fp16, loader
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader

from noisebatch import AdaptiveBatch, NoiseMonitor
from noisebatch.control import (
    AutoController,
    CurvatureController,
    FixedController,
    KalmanController,
    PIDController,
    RawController,
)
from noisebatch.errors import InputError


@pytest.mark.parametrize("options", [{}, {"engine": "loop"}, {"every": 3, "per_layer": True}])
@pytest.mark.parametrize("accumulation", [1, 3])
def test_a_monitor_changes_nothing(options, accumulation):
    def train(*callbacks):
        module = Classifier(nn.BatchNorm1d(8), nn.Dropout(), nn.PReLU())
        data = loader(16, 100, shuffle=True)
        trainer = fit(module, data, *callbacks, max_epochs=2, accumulate_grad_batches=accumulation)
        return module, trainer.callback_metrics, torch.get_rng_state()

    (plain, logged, stream), (watched, also_logged, same_stream) = (
        train(),
        train(NoiseMonitor(4, **options)),
    )
    torch.testing.assert_close(watched.state_dict(), plain.state_dict())
    assert torch.equal(stream, same_stream)
    assert (watched.seen, watched.calls) == (plain.seen, plain.calls)
    assert watched.accuracy.compute() == plain.accuracy.compute()
    assert also_logged["loss_epoch"].item() == pytest.approx(logged["loss_epoch"].item(), rel=1e-5)
    assert {"grad_norm", "grad_variance", "snr", "noise_scale"} <= set(also_logged)


@pytest.mark.parametrize("engine", ["auto", "loop"])
@pytest.mark.parametrize(
    ("batch_size", "accumulation", "micro_batch"),
    [(32, 1, 8), (16, 2, 8), (4, 8, 4), (1, 32, 1), (8, 6, 8)],
)
def test_a_reading_covers_the_whole_step(engine, batch_size, accumulation, micro_batch, device):
    module, monitor = Classifier(), NoiseMonitor(8, engine=engine)
    expected = oracle.loop(module.net, functional.cross_entropy, X[:32], Y[:32], micro_batch)
    expected.signal = expected.grad_norm**2  # the batch is the whole data set
    options = {"accumulate_grad_batches": accumulation, "gradient_clip_val": 1e-3}
    fit(module, loader(batch_size, 32), monitor, accelerator=device, devices=1, **options)
    oracle.assert_matches(monitor.reading, expected)


def test_parameters_outside_the_optimizer_do_not_count():
    module = Classifier(optimizer=lambda p: torch.optim.SGD(list(p)[2:], 0))
    head_only = copy.deepcopy(module.net)
    head_only[0].requires_grad_(False)
    fit(module, loader(32, 32), monitor := NoiseMonitor(8), max_epochs=2)
    expected = oracle.loop(head_only, functional.cross_entropy, X[:32], Y[:32], 8)
    assert monitor.reading.snr == pytest.approx(expected.snr, rel=1e-4)


def test_figures_reach_the_logger(tmp_path):
    monitor, logger = NoiseMonitor(every=2, per_layer=True), CSVLogger(tmp_path)
    fit(
        Classifier(),
        loader(64),
        monitor,
        readings := Readings(monitor),
        logger=logger,
        log_every_n_steps=1,
    )
    with Path(logger.log_dir, "metrics.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["snr"]]
    assert [int(row["step"]) for row in rows] == [0, 2, 4, 6]
    assert [float(row["snr"]) for row in rows] == pytest.approx([r.snr for r in readings.all])
    assert float(rows[0]["snr/net.0"]) == pytest.approx(readings.all[0].layers["net.0"].snr)


@pytest.mark.parametrize("kind", [NoiseMonitor, AdaptiveBatch])
def test_fp16_overflows_are_skipped_and_the_scale_is_removed(kind):
    module, noise = Classifier(), kind(micro_batch=8, every=1)
    expected = oracle.loop(module.net, functional.cross_entropy, X[:32], Y[:32], 8)
    fit(
        module,
        loader(32, 32),
        noise,
        readings := Readings(noise),
        plugins=fp16(2.0**24),
        max_epochs=12,
    )
    assert not readings.all[0].is_finite
    first = next(reading for reading in readings.all if reading.is_finite)
    assert first.grad_variance == pytest.approx(expected.grad_variance, rel=0.01)
    assert first.grad_norm == pytest.approx(expected.grad_norm, rel=0.01)
    assert noise.noise_scale > 0


@pytest.mark.parametrize("kind", [NoiseMonitor, AdaptiveBatch])
def test_skipped_batches_lazy_layers_and_compiled_modules(kind):
    class Skipping(Classifier):
        def training_step(self, batch):
            return (
                None if batch[0][0] % 64 else functional.cross_entropy(self.net(batch[1]), batch[2])
            )

    module, noise = Skipping(nn.LazyLinear(8)), kind()
    module.net = torch.compile(module.net, backend="eager")
    fit(module, loader(32), noise)
    assert noise.reading.is_finite


def pinned(size, **options):
    return AdaptiveBatch(controller=FixedController(batch_size=size, **options))


@pytest.mark.parametrize(("coupling", "gain"), [("linear", 4), ("sqrt", 2)])
def test_the_rate_gain_reaches_the_step_and_not_the_scheduler(coupling, gain):
    def decaying(rate, factor):
        def make(parameters):
            optimizer = torch.optim.SGD(parameters, rate)
            scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, factor)
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

        return Classifier(optimizer=make)

    held, large = decaying(0.1, 0.95), decaying(gain * 0.1 * 0.95**3, 0.95**4)
    trainer = fit(held, loader(16), pinned(64, coupling=coupling))
    fit(large, loader(64))
    torch.testing.assert_close(held.state_dict(), large.state_dict())
    assert trainer.optimizers[0].param_groups[0]["lr"] == pytest.approx(0.1 * 0.95**32)
    assert trainer.callback_metrics["lr_gain"] == gain


@pytest.mark.parametrize("kind", [NoiseMonitor, AdaptiveBatch])
def test_both_callbacks_recommend_a_batch(kind):
    noise = kind(every=1)
    assert noise.recommendation is None
    fit(Classifier(), loader(32), noise, max_epochs=4)
    batch, low, high, rate = noise.recommendation
    assert 32 < batch <= high <= min(4 * low, 512), "random labels are nearly all noise"
    assert 0.1 < rate < 0.1 * batch / 32


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        (lambda: {}, 1e-5),
        (lambda: {"gradient_clip_val": 0.05}, 1e-5),
        (lambda: {"gradient_clip_val": 0.01, "gradient_clip_algorithm": "value"}, 1e-5),
        (lambda: {"plugins": fp16(1024.0)}, 3e-3),
    ],
)
def test_held_steps_equal_true_large_batches(options, tolerance):
    class Inspecting(Classifier):
        def on_before_optimizer_step(self, optimizer):
            assert all(parameter.grad is not None for parameter in self.parameters())

    def adamw(parameters):
        return torch.optim.AdamW(parameters, 0.01, eps=1e-3, weight_decay=0.1)

    large, held = Inspecting(optimizer=adamw), Inspecting(optimizer=adamw)
    fit(large, loader(64, 216), monitor := NoiseMonitor(8), max_epochs=2, **options())
    fit(
        held,
        loader(8, 216),
        noise := pinned(64),
        max_epochs=2,
        accumulate_grad_batches=2,
        **options(),
    )
    torch.testing.assert_close(held.state_dict(), large.state_dict(), atol=tolerance, rtol=0)
    oracle.assert_matches(noise.reading, monitor.reading, 10 * tolerance)


def test_an_overflow_in_a_held_window_skips_the_step():
    module = Classifier()
    before = copy.deepcopy(module.state_dict())
    module.net[0].register_forward_hook(
        lambda _, x, out: out * (torch.inf if x[0][0, 0] == X[8, 0] else 1)
    )
    fit(module, loader(8, 32), pinned(32), plugins=fp16(1024.0))
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)


def test_the_start_follows_the_loader_and_the_accumulation():
    class Inspector(Callback):
        def on_before_optimizer_step(self, trainer, module, optimizer):
            assert all(parameter.grad is not None for parameter in module.parameters())

    noise = AdaptiveBatch(C=1e6, smoothing=0, max_batch=128)
    assert noise.batch_size is None
    for size, more, start in (
        (8, [], 8),
        (32, [], 32),
        (4, [GradientAccumulationScheduler({0: 4})], 16),
    ):
        fit(Classifier(), loader(size), noise, seen := Readings(noise), Inspector(), *more)
        assert max(seen.sizes) == 128
        assert start in seen.sizes[:2]


@pytest.mark.parametrize("kind", [KalmanController, PIDController, RawController, AutoController])
def test_any_controller_sets_the_batch(kind):
    noise = AdaptiveBatch(controller=kind(max_batch=100, micro_batch=4), every=1)
    trainer = fit(Classifier(), loader(16), noise, seen := Readings(noise), max_epochs=3)
    assert seen.sizes[0] == 16
    assert 16 < max(seen.sizes) <= 96
    assert trainer.callback_metrics["noise_scale"] == pytest.approx(noise.noise_scale)


def test_options_that_a_controller_would_ignore_are_refused():
    with pytest.raises(InputError, match="to the controller itself"):
        AdaptiveBatch(C=4, controller=KalmanController())
    with pytest.raises(InputError, match="curvature"):
        AdaptiveBatch(controller=CurvatureController())


def test_a_failed_step_leaves_the_module_as_it_was():
    module = Classifier()
    module.net[0].weight.register_hook(lambda _: 1 / (module.trainer.global_step - 2) and None)
    with pytest.raises(ZeroDivisionError):
        fit(module, loader(32), NoiseMonitor())
    assert not torch.overrides.has_torch_function([X]), "nothing is intercepted any more"


@pytest.mark.parametrize("kind", [FSDPStrategy, DeepSpeedStrategy])
def test_sharded_strategies_are_refused(kind):
    trainer = SimpleNamespace(strategy=object.__new__(kind), precision_plugin=None)
    with pytest.raises(InputError, match="needs one device"):
        NoiseMonitor().setup(trainer, Classifier(), "fit")


def test_a_list_of_examples_is_named():
    with pytest.raises(InputError, match="list of examples"):
        fit(
            Classifier(),
            loader(16, collate_fn=lambda rows: tuple(zip(*rows, strict=True))),
            NoiseMonitor(),
        )


def test_a_lone_example_can_be_replayed_under_batch_norm():
    fit(Classifier(nn.BatchNorm1d(8)), loader(49, 98), noise := NoiseMonitor(engine="loop"))
    assert noise.reading.is_finite


class FineTuner(Classifier):
    def __init__(self):
        super().__init__()
        self.net[0].requires_grad_(False)
        for parameter in self.net[-1].parameters():
            nn.init.zeros_(parameter)  # the labels are random, so the gradient is then all noise

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.net[-1].parameters())
        steps = self.trainer.estimated_stepping_batches
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=steps)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


@pytest.mark.filterwarnings("ignore:Checkpoint directory")
def test_an_unmodified_fine_tuning_module(tmp_path):
    def train(ckpt_path=None):
        module, noise = FineTuner(), AdaptiveBatch(C=16)
        saver = ModelCheckpoint(tmp_path, save_top_k=-1)
        data = loader(4, 500, num_workers=2, sampler=torch.randperm(500).tolist())
        options = {"val": loader(100), "max_epochs": 3, "accumulate_grad_batches": 8}
        trainer = fit(
            module, data, noise, sizes := Readings(noise), saver, ckpt_path=ckpt_path, **options
        )
        return module, trainer, sizes.sizes

    module, trainer, sizes = train()
    assert sizes[0] == 32
    assert max(sizes) > 64
    assert sum(sizes) == 1500
    for epoch in range(3):
        assert sorted(module.seen[500 * epoch : 500 * (epoch + 1)]) == list(range(500))
    schedule = trainer.lr_scheduler_configs[0].scheduler
    assert schedule.last_epoch == schedule.total_steps == 48
    assert "val_loss" in trainer.callback_metrics

    resumed, _, later_sizes = train(tmp_path / "epoch=0-step=16.ckpt")
    assert later_sizes == sizes[-len(later_sizes) :]
    torch.testing.assert_close(resumed.state_dict(), module.state_dict(), rtol=0, atol=0)


def test_a_checkpoint_taken_while_steps_are_held_loses_no_gradient(tmp_path):
    saver = ModelCheckpoint(tmp_path, every_n_train_steps=2, save_top_k=-1, filename="{step}")
    batches = list(loader(8, 32))
    fit(whole := Classifier(), DataLoader(batches, None), first := pinned(32), saver)
    fit(
        resumed := Classifier(),
        DataLoader(batches[2:] * 2, None),
        second := pinned(32),
        ckpt_path=tmp_path / "step=2.ckpt",
    )
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict())
    assert second.reading.grad_variance == pytest.approx(first.reading.grad_variance)


def test_set_ups_that_cannot_be_made_right_are_refused():
    manual = Classifier()
    manual.automatic_optimization = False
    for module, callbacks, options, advice in [
        (manual, [AdaptiveBatch()], {}, "use NoiseMonitor"),
        (Classifier(optimizer=torch.optim.LBFGS), [AdaptiveBatch()], {}, "another optimizer"),
        (Classifier(), [AdaptiveBatch(max_batch=4)], {}, "max_batch"),
        (Classifier(), [AdaptiveBatch(), NoiseMonitor()], {}, "one of"),
    ]:
        with pytest.raises(InputError, match=advice):
            fit(module, loader(8), *callbacks, **options)
        assert module.calls == 0


@pytest.mark.parametrize("accumulated", [1, 2])
def test_adaptive_batch_never_validates_the_same_weights_twice(accumulated):
    class Validations(Callback):
        def on_validation_end(self, trainer, _):
            losses.append(trainer.callback_metrics["val_loss"].item())

    losses, adaptive = [], AdaptiveBatch(C=1000)
    readings = Readings(adaptive)
    options = {"val_check_interval": 5, "accumulate_grad_batches": accumulated}
    callbacks = (adaptive, readings, Validations())
    fit(Classifier(), loader(8), *callbacks, val=loader(64), num_sanity_val_steps=0, **options)
    assert len(set(losses)) == len(losses) == 12
    assert max(readings.sizes) == 8 * math.ceil(5 / accumulated) * accumulated
