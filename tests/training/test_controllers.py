"""Coupling, `auto`, `curvature` and the recommendation, through the command line."""

import numpy as np
import pytest
import torch
from support.runs import PLANE, SMALL
from torch import nn

from noisebatch.data.batch import Batch
from noisebatch.reporting import write_report
from noisebatch.training.curvature_probe import probe_curvature
from noisebatch.training.objective import Objective


@pytest.mark.parametrize(("coupling", "power"), [("none", 0), ("sqrt", 0.5), ("linear", 1)])
def test_the_rate_follows_the_batch(train, coupling, power):
    run = train(f"{SMALL} controller.coupling={coupling} optimizer.lr=0.01 budget.steps=10")
    assert len(set(run.column("batch_size"))) > 3
    assert run.column("lr") == pytest.approx(
        [0.01 * (b / 64) ** power for b in run.column("batch_size")]
    )


def test_auto_repeats_exactly_from_its_stored_cost_and_resumes(train, monkeypatch):
    command = f"{PLANE} controller=auto loss._target_=own.SignallingLoss "
    command += "budget.steps=60 optimizer.lr=0.01"
    run = train(command)
    cost = run.summary["step_cost"]
    assert f"controller.step_cost={cost:g}" in run.stdout
    assert f"batch {run.summary['recommended_batch']} with lr" in run.stdout
    with monkeypatch.context() as patch:
        patch.setenv("SEND", "SIGTERM:40")
        stopped = train(f"{command} controller.step_cost={cost}", fails=True)
    train(f"resume={stopped.folder}", folder=stopped.folder).assert_same_run_as(run)


def test_the_probe_is_unbiased_for_the_exact_hessian():
    x = torch.randn(60, 3, dtype=torch.float64) * torch.tensor([3, 1, 0.3])
    y = x.sum(1, keepdim=True) + 3 * torch.randn(60, 1, dtype=torch.float64)
    model = nn.Linear(3, 1, bias=False).double()
    with torch.no_grad():
        gradients, hessian = 2 * (model(x) - y) * x, 2 * x.T @ x / 60
    mean, covariance = gradients.mean(0), gradients.T.cov()
    objective, probes = Objective(model, nn.MSELoss()), []
    for _ in range(600):
        ids = torch.randperm(60)[:30]
        probes.append(probe_curvature(objective, Batch(x[ids], y[ids], ids), 60))
    exact = [covariance.trace(), mean @ mean, (hessian @ covariance).trace(), mean @ hessian @ mean]
    errors = np.std(probes, axis=0) / len(probes) ** 0.5
    # The thirds of so small a set are not quite independent, which is worth a few per cent.
    assert (abs(np.mean(probes, axis=0) - exact) < 3 * errors + 0.06 * np.array(exact)).all()
    assert model.weight.grad is None


def test_probes_count_as_evaluations_and_leave_training_alone(train):
    command = f"{PLANE} +model.dropout=0.2 +model.batch_norm=true budget.steps=30 "
    command += "controller.min_batch=96 controller.max_batch=96"
    probed, plain = train(f"{command} controller=curvature"), train(command)
    torch.testing.assert_close(probed.weights, plain.weights, rtol=0, atol=0)
    assert probed.summary["grad_evals"] == plain.summary["grad_evals"] + 2 * 4 * 32


def test_the_report_recovers_a_known_critical_batch(train):
    sweep = train(f"-m {SMALL} controller=fixed controller.batch_size=16,64,256 budget.steps=12")
    for job, size in enumerate((16, 64, 256)):
        losses = {step: 2 - min(step / 50 / (1 + 80 / size), 1) for step in range(1, 400)}
        rows = [f"{s},{s * size},{s * size},1,{size},{f},{f},120" for s, f in losses.items()]
        header = "step,samples,grad_evals,seconds,batch_size,loss,val_loss,noise_scale"
        (sweep.folder / str(job) / "metrics.csv").write_text("\n".join([header, *rows, ""]))
    report = write_report([sweep.folder], sweep.folder / "report")
    assert report.critical_batch.batch == pytest.approx(80, rel=0.03)
    assert report.critical_batch.noise_scale == 120
    assert "What batch to use" in report.page.read_text()
    assert (report.table["recommended_high"] <= 4 * report.table["recommended_low"]).all()
    assert (sweep.folder / "report/critical_batch.png").exists()
