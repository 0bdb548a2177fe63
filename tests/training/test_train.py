"""The application, through its command line."""

import math

import own
import pytest
import torch
from lightning import Trainer
from support import oracle
from support.lightning_job import fp16
from support.runs import BLOBS, PLANE, SMALL, Outcome
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams import metadata
from torch import nn

import noisebatch
from noisebatch.data.splits import Holdout
from noisebatch.reporting import write_report


def test_the_default_run_learns_digits(train):
    run = train("budget.steps=80")
    assert run.summary["status"] == "finished"
    assert run.summary["test_accuracy"] > 0.93
    assert run.column("step") == list(range(1, 81))
    assert sum(run.column("batch_size")) == run.summary["samples"] == run.summary["grad_evals"]
    assert len(run.column("val_accuracy")) == 10
    assert f"{run.summary['test_accuracy']:.2%}" in run.stdout
    assert str(run.folder) in run.stdout


@pytest.mark.parametrize("workers", [0, 2])
def test_each_reading_sets_the_very_next_batch(train, workers):
    rows = train(f"{PLANE} data.workers={workers} controller.C=32 budget.steps=40").rows
    size, variances, signals = 64, 0, 0
    for row in rows:
        assert abs(row["batch_size"] - size) <= 8
        batch = row["batch_size"]
        variance = batch * row["grad_variance"] / (max(batch / 16, 2) - 1)
        signal = row["grad_norm"] ** 2 - variance * (1 / batch - 1 / 320)
        variances, signals = 0.8 * variances + variance, 0.8 * signals + signal
        noise_scale = variances / signals if signals > 0 else math.inf
        assert row["noise_scale"] == pytest.approx(noise_scale, rel=1e-6)
        size = 0.8 * size + 0.2 * min(max(2 * noise_scale, 16), 320)
    assert len({row["batch_size"] for row in rows}) > 3


@pytest.mark.parametrize(
    ("settings", "make"),
    [
        ("optimizer.weight_decay=0.1", lambda p: torch.optim.SGD(p, 0.05, 0.9, weight_decay=0.1)),
        ("optimizer=adamw optimizer.lr=0.05", lambda p: torch.optim.AdamW(p, 0.05)),
    ],
)
@pytest.mark.parametrize("more", ["", "device.chunk_size=32", "noise.engine=loop", "noise.every=2"])
def test_training_equals_plain_full_batch_steps(train, settings, make, more):
    run = train(
        f"{BLOBS} {settings} {more} optimizer.clip=0.5 schedule=cosine schedule.warmup=0 "
        "budget.steps=5 controller=fixed controller.batch_size=999 device.precision=64"
    )
    torch.manual_seed(0)
    model = own.Net(3).double()
    optimizer = make(model.parameters())
    x, y = own.blobs()[Holdout().deal(torch.zeros(300).long().numpy(), False, False)[0]]
    for step, row in enumerate(run.rows):
        loss = nn.functional.cross_entropy(model(x.double()), y)
        assert row["loss"] == pytest.approx(loss.item(), rel=1e-9)
        assert row["accuracy"] == pytest.approx(
            (model(x.double()).argmax(1) == y).double().mean().item()
        )
        norm = oracle.flat_gradient(model, loss).norm().item()
        measured = more != "noise.every=2" or step % 2 == 0
        assert row.get("grad_norm") == (pytest.approx(norm, rel=1e-9) if measured else None)
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.param_groups[0]["lr"] = 0.025 * (1 + math.cos(math.pi * (step + 0.5) / 5))
        optimizer.step()
    torch.testing.assert_close(run.weights, model.state_dict(), rtol=1e-8, atol=1e-10)


def test_warm_up_and_decay_follow_the_budget(train):
    run = train(f"{SMALL} schedule=linear schedule.warmup=0.2 optimizer.lr=0.08 budget.steps=10")
    assert run.column("lr") == pytest.approx([0.02, 0.06, *[0.075 - 0.01 * i for i in range(8)]])


@pytest.mark.parametrize(
    ("budget", "key", "least", "most"),
    [
        ("epochs=2", "samples", 2516, 2516),
        ("samples=1000", "samples", 1000, 1000),
        ("grad_evals=1000", "grad_evals", 1000, 1512),
        ("seconds=0.2", "train_seconds", 0.2, math.inf),
        ("samples=8000 controller=fixed controller.batch_size=20", "steps", 400, 400),
    ],
)
def test_budgets(train, budget, key, least, most):
    assert least <= train(f"{SMALL} budget.{budget}").summary[key] <= most


@pytest.mark.parametrize(
    "settings",
    ["+model.batch_norm=true", "loss._target_=own.root_mean_square", "model._target_=own.Opaque"],
)
def test_automatic_chunks_never_change_the_update(train, monkeypatch, settings):
    whole = train(f"{PLANE} {settings} budget.steps=3 controller=fixed")
    monkeypatch.setattr("noisebatch.training.rehearsal.CPU_CHUNK_BYTES", 1)
    chunked = train(f"{PLANE} {settings} budget.steps=3 controller=fixed")
    torch.testing.assert_close(chunked.weights, whole.weights)
    assert chunked.column("grad_variance") == pytest.approx(whole.column("grad_variance"), rel=1e-4)


def test_a_batch_too_large_for_memory_is_computed_in_chunks(train, monkeypatch):
    sizes, forward = [], own.Net.forward
    whole = train(f"{PLANE} budget.steps=3 controller=fixed controller.batch_size=300")
    monkeypatch.setattr("noisebatch.training.rehearsal.free_memory", lambda device: 20_000)
    monkeypatch.setattr(own.Net, "forward", lambda net, x: sizes.append(len(x)) or forward(net, x))
    chunked = train(f"{PLANE} budget.steps=3 controller=fixed controller.batch_size=300")
    assert max(sizes) <= 64
    torch.testing.assert_close(chunked.weights, whole.weights)


def test_own_loss_and_metric(train):
    run = train(
        f"{PLANE} loss._target_=torch.nn.HuberLoss +loss.delta=0.1 optimizer.lr=0.3 "
        "metric._target_=torchmetrics.MeanAbsoluteError budget.steps=100"
    )
    data = own.Plane()
    test = Holdout().deal(torch.zeros(400).long().numpy(), False, False)[2]
    errors = noisebatch.load_model(run.folder).predict(data.x[test])[:, 0] - torch.tensor(
        data.y[test]
    )
    assert run.summary["test_mean_absolute_error"] == pytest.approx(
        errors.abs().mean().item(), rel=1e-5
    )
    huber = nn.functional.huber_loss(errors, torch.zeros(40).double(), delta=0.1).item()
    assert run.summary["test_loss"] == pytest.approx(huber, rel=1e-5)
    assert errors.abs().mean() < 0.3
    assert "accuracy" not in run.rows[0]


SIGNS = "data=custom data._target_=own.signs model=custom model._target_=own.Net budget.steps=40"
SOFT = "+data.form=soft data.task=classification +model.outputs=2"


@pytest.mark.parametrize(
    "settings",
    [
        "",
        "model._target_=own.Probability loss._target_=torch.nn.BCELoss",
        f"{SOFT} loss._target_=torch.nn.CrossEntropyLoss",
    ],
    ids=["one logit", "probability", "soft targets"],
)
def test_every_form_of_two_classes_is_scored_alike(train, settings):
    run = train(f"{SIGNS} {settings}")
    x, labels = own.signs()[Holdout().deal(torch.zeros(400).long().numpy(), False, False)[2]]
    predicted = torch.tensor([int(name) for name in noisebatch.load_model(run.folder).predict(x)])
    assert run.summary["test_accuracy"] == (predicted == labels).double().mean().item() > 0.9
    assert run.summary["test_loss"] < 0.5, "guessing gives 0.69"


def test_an_endless_stream_trains(train):
    run = train(f"{SMALL} data=custom data._target_=own.Endless budget.steps=40 controller.C=16")
    assert run.summary["test_accuracy"] > 0.9


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true", "64-true"])
def test_precisions_agree(train, precision):
    full, other = (train(f"budget.steps=2 device.precision={p}") for p in ("32", precision))
    for name in ("loss", "grad_variance", "grad_norm"):
        assert other.rows[0][name] == pytest.approx(full.rows[0][name], rel=0.05)


@pytest.mark.parametrize("more", ["", "optimizer=adamw penalty.l2=0.1", "device.chunk_size=32"])
def test_a_loss_scale_changes_only_the_rounding(train, monkeypatch, more):
    command = f"{PLANE} {more} optimizer.clip=0.5 controller=fixed budget.steps=4"
    full = train(command)

    def with_a_scaler(*, plugins, precision, **options):  # Lightning would use bf16 on a CPU
        return Trainer(plugins=[*plugins, fp16(256.0)], **options)

    monkeypatch.setattr("noisebatch.training.run.Trainer", with_a_scaler)
    half = train(command)
    assert half.column("loss") != full.column("loss")
    for name in ("loss", "grad_norm", "grad_variance"):
        assert half.column(name) == pytest.approx(full.column(name), rel=0.01)


def test_a_sweep_fills_tensorboard_and_the_report(train):
    sweep = train(f"-m {SMALL} controller.C=4,100 budget.steps=12")
    for job, C in enumerate((4, 100)):
        run = Outcome(sweep.folder / str(job))
        events = EventAccumulator(str(run.folder)).Reload()
        for tag, axis in (("snr", "step"), ("by_examples/snr", "samples")):
            assert [event.step for event in events.Scalars(tag)] == run.column(axis)
            assert [event.value for event in events.Scalars(tag)] == pytest.approx(
                run.column("snr")
            )
        content = events.PluginTagToContent("hparams")
        start = metadata.parse_session_start_info_plugin_data(
            content[metadata.SESSION_START_INFO_TAG]
        )
        assert start.hparams["controller.C"].number_value == C
        experiment = metadata.parse_experiment_plugin_data(content[metadata.EXPERIMENT_TAG])
        assert [info.name.tag for info in experiment.metric_infos] == ["val_loss", "val_accuracy"]
    report = write_report([sweep.folder], sweep.folder / "report")
    assert "C=4" in report.page.read_text()


def test_main_returns_the_validation_loss(tmp_path):
    from hydra import compose, initialize_config_dir
    from hydra.core.hydra_config import HydraConfig

    from noisebatch.config.build import CONF
    from noisebatch.train import main

    overrides = [*SMALL.split(), "budget.steps=2", f"hydra.runtime.output_dir={tmp_path}"]
    with initialize_config_dir(str(CONF)):
        HydraConfig.instance().set_config(compose("config", overrides, return_hydra_config=True))
        assert main(compose("config", overrides[:-1])) == Outcome(tmp_path).summary["val_loss"]


@pytest.mark.parametrize(
    ("settings", "advice"),
    [
        ("controller.C=1e6", "upper bound (512)"),
        ("controller.C=0.01", "lower bound (16)"),
        ("controller=raw controller.C=1e6", "upper bound (448)"),
        ("controller=raw controller.C=0.01", "use controller=variance"),
        ("controller=fixed controller.batch_size=512", None),
    ],
)
def test_advice_when_the_batch_sits_at_a_bound(train, settings, advice):
    stdout = train(f"{SMALL} {settings} budget.steps=50 optimizer.lr=0.005").stdout
    assert advice in stdout if advice else "Advice" not in stdout


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ("controller.C=0", "controller.C"),
        ("controller.C=nan", "controller.C"),
        ("controller.C=abc", "controller.C"),
        ("controller.min_batch=600", "controller.max_batch"),
        ("controller=fixed controller.C=3", "controller.C is not a setting of controller=fixed"),
        ("controller=pid controller.ki=0", "controller.ki"),
        ("optimizer._target_=torch.optim.Adam", "optimizer._target_"),
        (f"{PLANE} model._target_=own.Opaque noise.engine=one_pass", "cannot measure scale"),
        ("controller.c=1", "did you mean controller.C?"),
        ("+controller.c=1", "did you mean controller.C?"),
        ("+sed=1", "sed"),
        ("+loss.delta=1", "loss.delta"),
        ("controller=varience", "variance"),
        ("optimizer.lr=-1", "optimizer.lr"),
        ("model.widths=[0]", "model.widths"),
        ("model.hidden=100000000000000000000", "model.hidden"),
        ("model=resnet model.blocks=1000000", "model.blocks"),
        ("model=mlp model.widths=[1000000,1000000,1000000]", "weights needs"),
        ("device.threads=100000", "device.threads"),
        ("budget.steps=0", "budget.steps"),
        ("data=image_folder", "data.path"),
        ("data=image_folder data.path=nowhere", "nowhere"),
        ("data=image_folder data.path=.", "data.path"),
        ("data=custom", "data._target_"),
        ("data=custom data._target_=own.Nothing", "own.Nothing"),
        (f"{PLANE} +model.depth=3", "depth"),
        (f"{PLANE} model.outputs=3", "+model.outputs"),
        (f"{PLANE} +model.outputs=3", "target size"),
        ("data=custom data._target_=own.Plane", "model=cnn"),
        (f"{SMALL} data=custom data._target_=own.Endless budget.epochs=1", "budget.epochs"),
        (f"{SIGNS} loss._target_=torch.nn.CrossEntropyLoss", "BCEWithLogitsLoss"),
        (f"{SIGNS} {SOFT}", "loss._target_ must be set"),
        (f"{BLOBS} ++model.outputs=1", "3 classes"),
        ("resume=nowhere", "nowhere"),
        pytest.param(
            "device=cuda",
            "device=cuda",
            marks=pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU"),
        ),
    ],
)
def test_bad_input_is_one_line_and_leaves_nothing(train, tmp_path, settings, named):
    run = train(settings, fails=True)
    assert run.status == 2
    assert named in run.stderr
    assert len([line for line in run.stderr.splitlines() if not line.startswith("warning: ")]) == 1
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]
