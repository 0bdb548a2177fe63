"""The noise scale against the spread over independent batches, whatever the loss."""

import pytest
import torch
from harness.losses import JOBS, noise_scales

from noisebatch.noise.meter import NoiseMeter


@pytest.mark.parametrize("passes", [1, 2])
@pytest.mark.parametrize("name", JOBS)
def test_the_noise_scale_of_a_job_in_training(name, passes):
    job = JOBS[name]
    model = job.make()
    optimizer = torch.optim.SGD(model.parameters(), 0.03, 0.9)
    read, true = noise_scales(job, model, optimizer, passes, steps=300)
    limit = 2 if passes == 1 and name in ("in-batch negatives", "Mixup") else 1.25
    assert 1 / limit < read / true < limit


@pytest.mark.parametrize("rate", [0.0, 0.15, 0.45])
def test_moving_weights_and_repeated_batches_are_not_taken_for_coupling(rate):
    model, meter = torch.nn.Linear(8, 1), NoiseMeter()
    optimizer = torch.optim.SGD(model.parameters(), rate)
    for step in range(200):
        if step < 150:
            x, noise = torch.randn(64, 8), torch.randn(64, 1)
        optimizer.zero_grad()
        with meter.watch(model, x) as begin_backward:
            begin_backward(loss := (model(x) - x.sum(1, True) - noise).square().mean())
            loss.backward()
        meter.read()
        optimizer.step()
        assert not meter.calibration.found_coupled
