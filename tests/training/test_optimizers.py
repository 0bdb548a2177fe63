"""The optimizers and convex problems in the application."""

import bz2
import gzip

import numpy as np
import pytest
import torch
from scipy.sparse import csr_array
from sklearn.datasets import dump_svmlight_file
from support import plain_methods as plain
from support.plain_methods import Problem

import noisebatch
from noisebatch.data.order import Order
from noisebatch.errors import InputError
from noisebatch.formats.svmlight import read_svmlight

TINY = "model.widths=[4] model.hidden=16"
NAMES = ["sgd", "adamw", "sam", "svrg", "saga", "katyusha", "fista", "gd"]


@pytest.fixture
def save(tmp_path):
    def write(problem, spread=1, name="data.svm"):
        """`spread` puts empty columns between the features."""
        wide = np.zeros((problem.n, problem.A.shape[1] * spread))
        wide[:, spread - 1 :: spread] = problem.A
        dump_svmlight_file(wide, problem.y, str(tmp_path / name), zero_based=False)
        return (
            f"data=svmlight data.path={name} model.bias=false penalty.l2={problem.l2} "
            f"penalty.l1={problem.l1}"
        )

    return write


def coefficients(run, spread=1):
    return next(iter(run.weights.values())).flatten().numpy()[spread - 1 :: spread]


@pytest.mark.parametrize("spread", [1, 500], ids=["narrow", "wide"])
@pytest.mark.parametrize("logistic", [False, True])
@pytest.mark.parametrize("name", ["svrg", "saga", "katyusha", "gd"])
def test_the_optimum_is_reached_with_no_step_size(train, save, name, logistic, spread):
    problem = Problem.random(n=203, l2=0.05, l1=0.03, logistic=logistic)
    bound = "" if name == "gd" else "controller.max_batch=64"
    run = train(f"{save(problem, spread)} optimizer={name} {bound} budget.steps=200")
    best = problem.optimum()
    assert run.summary["train_objective"] == pytest.approx(problem.value(best), abs=1e-10)
    np.testing.assert_allclose(coefficients(run, spread), best, atol=1e-4)
    assert run.column("grad_norm")[-1] < 1e-4
    if name != "gd":
        assert run.column("grad_variance")[-1] < 1e-7 * max(run.column("grad_variance"))
        assert min(run.column("grad_variance")[:20]) > 0


def test_constant_steps_stall_and_the_proven_rules_do_not(train, save):
    problem = Problem.random(n=400, l2=0.2)
    command = f"{save(problem)} controller=fixed controller.batch_size=8 budget.steps=500"
    constant, convex, strong = (
        train(f"{command} schedule={name}") for name in ("constant", "convex", "strongly_convex")
    )
    least = problem.value(problem.optimum())
    stall = np.median(constant.column("train_objective")) - least
    assert stall > 1e-3
    assert strong.column("lr")[-1] == pytest.approx(2 / (0.2 * 500))
    assert strong.summary["train_objective"] - least < stall / 100
    assert convex.summary["train_objective"] - least < stall / 10
    assert convex.summary["train_objective"] == pytest.approx(problem.value(coefficients(convex)))


def test_svrg_follows_numpy_and_reads_the_corrected_gradient(train, save):
    problem, order = Problem.random(n=96, l2=0.1), Order(96, 0)
    run = train(
        f"{save(problem)} optimizer=svrg optimizer.lr=0.3 controller=fixed "
        "controller.batch_size=32 noise.micro_batch=8 budget.steps=6"
    )
    rounds = order.ids(0, 192).reshape(2, 3, 32)
    steps = list(plain.svrg(problem, np.zeros(5), rounds, 0.3))
    np.testing.assert_allclose(coefficients(run), steps[-1], atol=1e-12)
    assert run.column("grad_evals") == [160, 224, 288, 448, 512, 576]
    assert ["snr" in row for row in run.rows] == [False, True, True] * 2
    x, snapshot = steps[4], steps[2]
    parts = [
        problem.gradient(x, i) - problem.gradient(snapshot, i) for i in rounds[1, 2].reshape(4, 8)
    ]
    applied = np.mean(parts, 0) + problem.gradient(snapshot) + 0.1 * x
    assert run.rows[-1]["grad_variance"] == pytest.approx(np.var(parts, 0).sum())
    assert run.rows[-1]["grad_norm"] == pytest.approx(np.linalg.norm(applied))


@pytest.mark.parametrize("engine", ["auto", "loop"])
def test_saga_follows_numpy_across_passes(train, save, engine):
    problem, order = Problem.random(n=37, l1=0.01), Order(37, 0, block=4)
    run = train(
        f"{save(problem)} optimizer=saga optimizer.lr=0.3 optimizer.block_size=4 controller=fixed "
        f"controller.batch_size=28 budget.steps=12 noise.engine={engine}"
    )
    assert set(run.column("batch_size")) == {25, 28}
    x, blocks = np.zeros(5), np.split(order.dealt, range(4, 37, 4))
    drawn = order.block_of[order.ids(0, int(run.summary["samples"]))]
    steps = [number for at, number in enumerate(drawn) if not at or number != drawn[at - 1]]
    *_, x = plain.saga(problem, x, blocks, np.reshape(steps, (12, 7)), 0.3)
    np.testing.assert_allclose(coefficients(run), x, atol=1e-12)


@pytest.mark.parametrize("name", NAMES)
def test_defaults_train_the_default_data(train, name):
    run = train(f"optimizer={name} model=mlp model.widths=[32] budget.steps=100")
    assert run.summary["val_accuracy"] > 0.75


@pytest.mark.parametrize("name", ["sam", "svrg", "saga", "katyusha", "fista", "sgd"])
def test_resume_is_exact_with_batch_norm_and_augmentation(train, monkeypatch, name):
    command = (
        f"optimizer={name} model=resnet model.widths=[2] data.crop=1 penalty.l1=1e-4 "
        "data.test_fraction=0.8 budget.steps=14 controller.max_batch=64 "
        "loss._target_=own.SignallingLoss +loss.classify=true"
    )
    command += " optimizer.average=true" * (name == "sgd")
    with monkeypatch.context() as patch:
        patch.setenv("SEND", "SIGTERM:16")
        stopped = train(command, fails=True)
    assert 0 < len(stopped.rows) < 14
    whole = train(command)
    train(f"resume={stopped.folder}", folder=stopped.folder).assert_same_run_as(whole)
    if name not in ("saga", "sgd"):
        assert whole.weights["0.1.num_batches_tracked"] == 14


@pytest.mark.parametrize("name", ["svrg", "saga", "sam"])
def test_bf16(train, name):
    run = train(f"optimizer={name} {TINY} device.precision=bf16-mixed budget.steps=30")
    assert run.column("loss")[-1] < run.column("loss")[0]


def test_alpha_falls_to_plain_sgd(train):
    command = f"optimizer=svrg {TINY} budget.steps=6 controller=fixed"
    plain_sgd = train(f"optimizer.lr=0.02 {TINY} budget.steps=6 controller=fixed")
    torch.testing.assert_close(train(f"{command} optimizer.alpha=0").weights, plain_sgd.weights)
    falling, level = train(f"{command} optimizer.final_alpha=0"), train(command)
    assert falling.column("grad_variance")[-1] > 2 * level.column("grad_variance")[-1]


def test_the_penalty_spares_biases(train, save):
    problem = Problem.random(n=100, l2=1e6)
    problem.y += 7
    run = train(f"{save(problem)} model.bias=true optimizer=gd optimizer.lr=0.5 budget.steps=50")
    assert run.weights["1.bias"].item() == pytest.approx(problem.y.mean(), rel=1e-4)
    assert run.weights["1.weight"].abs().max() < 1e-5


@pytest.mark.parametrize("spread", [1, 500], ids=["narrow", "wide"])
def test_a_test_file_and_load_model(train, save, spread):
    problem = Problem.random(n=90, l2=0.01)
    problem.y = np.digitize(problem.y, [-0.4, 0.4]) * 5.0 - 3
    save(Problem(problem.A[:30, :4], problem.y[:30]), spread, "test.svm")
    run = train(f"{save(problem, spread)} model.bias=true data.test_path=test.svm budget.steps=30")
    model, rows = noisebatch.load_model(run.folder), np.zeros((30, 5 * spread))
    rows[:, spread - 1 : 4 * spread : spread] = problem.A[:30, :4]
    assert model.classes == ["-3", "2", "7"]
    right = np.array(model.predict(csr_array(rows)), float) == problem.y[:30]
    assert right.mean() == pytest.approx(run.summary["test_accuracy"])


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("optimizer=svrg data=custom data._target_=own.Endless model=mlp", "a stream has no end"),
        ("optimizer=gd controller=variance", "use controller=fixed"),
        ("optimizer=saga optimizer.table_gb=0.001", "SAGA's table needs"),
        ("optimizer=svrg device.precision=16-mixed", "bf16-mixed"),
        ("optimizer.lr=null", "optimizer.lr must be set"),
        ("schedule=convex", "schedule.radius must be set"),
        ("schedule=strongly_convex model=linear", "schedule.convexity must be set"),
        ("schedule=convex optimizer=svrg", "a rule for optimizer=sgd"),
    ],
)
def test_what_cannot_work_is_refused(train, command, message):
    run = train(command, fails=True)
    assert (run.status, run.stderr.count("\n")) == (2, 1)
    assert message in run.stderr


CLEAN = "+1 1:0.5 3:2\n-1\n1.0 2:-1e-1\n"


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a", CLEAN.encode()),
        ("a.gz", gzip.compress(CLEAN.encode(), mtime=0)),
        ("a.BZ2", bz2.compress(CLEAN.encode())),
        ("windows", CLEAN.replace("\n", "\r\n").encode("utf-8-sig")),
        ("untidy", b"# notes\n\n +1\tqid:4 1:.5  3:2 # first\n-1 \n\n1 2:-0.1"),
        ("from_zero", b"1 0:0.5 2:2\n-1\n1 1:-0.1\n"),
    ],
)
def test_files_as_they_are_saved(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    data = read_svmlight([tmp_path / name])
    assert data.rows[0].toarray().tolist() == [[0.5, 0, 2], [0, 0, 0], [0, -0.1, 0]]
    assert (data.classes, data.targets[0].tolist()) == (["-1", "1"], [1, 0, 1])


@pytest.mark.parametrize(
    ("labels", "classes"),
    [
        ("spam ham spam", ["ham", "spam"]),
        ("0.5 2.5 0.5", ["0.5", "2.5"]),
        ("10 2 33", ["2", "10", "33"]),
        ("1 2 3.5", None),
        (" ".join(map(str, range(30))), None),
    ],
)
def test_labels(tmp_path, labels, classes):
    (tmp_path / "a").write_text("".join(f"{label} 1:1\n" for label in labels.split()))
    assert read_svmlight([tmp_path / "a"]).classes == classes


@pytest.mark.parametrize(
    "line",
    [
        *("1 2:nan", "1 2:inf", "nan 1:1", "1 2:x", "1 2", "2:1 3:1", "1 -2:1", "1 2:1 2:1"),
        *("1 2000000000:1", f"1 {10**30}:1", "1,2 1:1", "label 1:1"),
    ],
)
def test_a_bad_line_is_named(tmp_path, line):
    (tmp_path / "a").write_text(f"# heading\n1 1:1\n-1 2:1\n{line}\n1 1:2\n")
    with pytest.raises(InputError, match="a, line 4: "):
        read_svmlight([tmp_path / "a"])
