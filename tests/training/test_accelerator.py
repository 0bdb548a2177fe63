"""What matters on a GPU: waits, precision and exact resumes. A CPU takes the same branches."""

import warnings

import pytest
import torch
from harness.counting import Counts
from support.runs import BLOBS, PLANE

from noisebatch import load_model
from noisebatch.data.memory import MemorySplit
from noisebatch.tensors.device import without_tf32
from noisebatch.training.learner import Learner

AUGMENTED = "model.widths=[8,8] data.crop=1 data.flip=true"
JOBS = {
    "cnn": f"{AUGMENTED} optimizer.clip=1 penalty.l2=0.01",
    "resnet": f"model=resnet {AUGMENTED} optimizer=adamw device.precision=bf16-mixed",
    "chunks": f"{PLANE} device.chunk_size=24 data.scale_targets=true",
}


def waits_by_step(train, monkeypatch, settings):
    """From the start of one step to that of the next. CUDA also reports its own."""
    waits, step, counts = [], Learner.training_step, []

    def counted(learner, draw):
        if not counts:
            counts.append(Counts(learner.parameters()).__enter__())
            if learner.on_gpu:
                torch.cuda.set_sync_debug_mode("warn")
        blocking = [each for each in warned if "synchroniz" in str(each.message)]
        waits.append(len(blocking) + len(counts[0].waits))
        warned.clear()
        counts[0].next_step()
        return step(learner, draw)

    monkeypatch.setattr(Learner, "training_step", counted)
    monkeypatch.setattr(warnings, "warn", lambda *args, **_: None)
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        try:
            train(settings)
        finally:
            counts[0].__exit__(None, None, None)
            if torch.cuda.is_initialized():
                torch.cuda.set_sync_debug_mode("default")
    return waits[1:]


@pytest.mark.parametrize("job", JOBS)
def test_only_a_measured_step_waits_and_it_waits_once(job, accelerator, train, monkeypatch):
    settings = f"{JOBS[job]} noise.every=3 budget.steps=16 evaluation.times=1 controller=fixed"
    waits = waits_by_step(train, monkeypatch, f"device={accelerator} {settings}")
    assert waits[6:] == [1, 0, 0] * 3


@pytest.mark.parametrize(
    "optimizer", ["sgd", "adamw", "svrg", "saga", "sam", "katyusha optimizer.lr=0.01"]
)
def test_a_run_is_that_of_the_cpu(optimizer, accelerator, train, monkeypatch):
    settings = f"{AUGMENTED} optimizer={optimizer} device.precision=64 budget.steps=14 "
    settings += "controller.C=3 noise.every=3 checkpoint.every_steps=5 evaluation.times=3"
    run = train(f"device={accelerator} {settings}")
    monkeypatch.undo()
    expected = train(settings)
    for row, other in zip(run.rows, expected.rows, strict=True):
        assert row | {"seconds": 0} == pytest.approx(other | {"seconds": 0}, rel=1e-6)
    torch.testing.assert_close(run.weights, expected.weights)


@pytest.mark.parametrize("model", ["cnn", "resnet"])
@pytest.mark.parametrize("precision", ["32", "bf16-mixed", "16-mixed"])
def test_the_statistics_hold_in_reduced_precision(model, precision, accelerator, train, request):
    """32 bits are TF32 on a GPU, and 16 come with a loss scale."""
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    if accelerator == "cuda":
        torch.set_float32_matmul_precision("high")
        torch.backends.cudnn.allow_tf32 = True
    elif precision == "16-mixed":
        request.getfixturevalue("loss_scale_on_the_cpu")
    settings = f"model={model} budget.steps=8 controller=curvature optimizer.lr=1e-4 "
    settings += "controller.min_batch=64 controller.max_batch=64 optimizer.clip=0.1"
    run = train(f"{settings} device={accelerator} device.precision={precision}")
    exact = train(f"{settings} device.precision=64")
    for name in ("loss", "grad_norm", "grad_variance"):
        assert run.column(name) == pytest.approx(exact.column(name), rel=0.08), name


@pytest.mark.parametrize("way", ["by backend", "for all"])
def test_tf32_is_turned_off_and_on_again_whichever_way_it_was_allowed(way, request):
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    products = torch.backends.cuda.matmul
    if way == "for all":
        torch.set_float32_matmul_precision("high")
    else:
        products.fp32_precision = "tf32"
    with without_tf32():
        assert products.fp32_precision == "ieee"
    assert products.fp32_precision == "tf32"
    assert way == "by backend" or torch.get_float32_matmul_precision() == "high"


@pytest.fixture
def loss_scale_on_the_cpu(monkeypatch):
    """Lightning would put bf16 in its place."""
    from lightning.pytorch.plugins import MixedPrecision

    from noisebatch.training import run

    def trainer(*, precision, plugins, **options):
        if precision != "16-mixed":
            return make(precision=precision, plugins=plugins, **options)
        scaled = MixedPrecision(precision, "cpu", torch.amp.GradScaler("cpu", 1024.0))
        return make(plugins=[*plugins, scaled], **options)

    make = run.Trainer
    monkeypatch.setattr(run, "Trainer", trainer)


def test_a_resume_is_exact_though_figures_arrive_late(accelerator, train, monkeypatch, request):
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    settings = f"device={accelerator} model=resnet {AUGMENTED} budget.steps=30 noise.every=4 "
    settings += "device.deterministic=true loss._target_=own.SignallingLoss +loss.classify=true"
    whole = train(settings)
    assert torch.are_deterministic_algorithms_enabled()
    monkeypatch.setenv("SEND", "SIGTERM:20")
    stopped = train(settings, fails=True)
    assert 0 < len(stopped.rows) == stopped.summary["steps"] < 30
    monkeypatch.delenv("SEND")
    train(f"resume={stopped.folder}", folder=stopped.folder).assert_same_run_as(whole)


def test_a_diverged_run_keeps_a_good_checkpoint(accelerator, train):
    settings = f"{PLANE} optimizer.lr=50 noise.every=1000 checkpoint.every_steps=2"
    run = train(f"device={accelerator} {settings} evaluation.times=1", fails=True)
    assert run.summary["status"] == "diverged"
    assert run.summary["reason"].endswith(f"at step {len(run.rows) + 1}")
    saved = torch.load(run.folder / "checkpoints/last.ckpt", weights_only=True)
    assert all(each.isfinite().all() for each in saved["state_dict"].values())


def test_a_compiled_run_is_the_eager_one(accelerator, train, monkeypatch):
    graphs, compile_ = [], torch.compile

    def backend(graph, _):
        graphs.append(graph)
        return graph.forward

    if accelerator == "cpu":  # there may be no C++ compiler
        monkeypatch.setattr(torch, "compile", lambda *a, **k: compile_(*a, backend=backend, **k))
    settings = f"device={accelerator} {BLOBS} budget.steps=50 controller.C=200"
    run, eager = train(f"{settings} device.compile=true"), train(f"{settings} noise.every=16")
    assert len(run.column("grad_norm")) == 4 and len(set(run.column("batch_size"))) > 2
    assert accelerator == "cuda" or 0 < len(graphs) <= 2
    torch.testing.assert_close(run.weights, eager.weights, rtol=1e-3, atol=1e-4)
    assert len(load_model(run.folder).predict(torch.zeros(2, 4))) == 2


@pytest.mark.cuda
def test_data_goes_to_the_gpu_only_if_it_leaves_room(monkeypatch):
    split, gpu = MemorySplit(torch.zeros(10, 100), torch.zeros(10)), torch.device("cuda")
    assert split.on(gpu).inputs.is_cuda
    monkeypatch.setattr("noisebatch.data.memory.free_memory", lambda _: 10_000)
    assert split.on(gpu) is split
