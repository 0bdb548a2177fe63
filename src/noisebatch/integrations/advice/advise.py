"""One call that gives a batch and a rate together."""

import math
import time
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from noisebatch.control.auto import FEWEST_STEPS, best_batch, step_costs
from noisebatch.control.coupling import rate_gain, takes_normalized_steps
from noisebatch.control.rate_search import LEAST_STEPS, MOST_STEPS, PILOT_SHARE, search_rate
from noisebatch.control.recommendation import round_batch
from noisebatch.errors import POSITIVE, InputError, whole_from
from noisebatch.formats.files import transient_bar
from noisebatch.integrations.advice.evidence import Advice
from noisebatch.integrations.advice.stand_in import StandIn
from noisebatch.tensors.random_streams import random_streams_restored

SMALLEST, TIMED = 16, 64
LIKELY_NOISE_SCALE = 500  # until a pilot has measured it
GROWTH = 4  # a run's noise scale over a pilot's, which sees only its start
SGD_START = 0.03  # torch's own default is far too low to start from


def advise(
    model: nn.Module,
    loss_fn: Callable[[Any, Any], Tensor] | None = None,
    dataset: Any = None,
    optimizer: Callable[..., Optimizer] | None = None,
    *,
    epochs: float | None = None,
    steps: int | None = None,
    seconds: float | None = None,
    max_batch: int = 1024,
) -> Advice:
    """Find a batch and a learning rate for this model, optimizer and budget.

    Pilots train a copy, so the model and the random streams are left as they were.

    >>> import torch
    >>> x = torch.randn(2000, 4)
    >>> pairs = torch.utils.data.TensorDataset(x, x.sum(1, keepdim=True))
    >>> advice = advise(nn.Linear(4, 1), nn.MSELoss(), pairs, torch.optim.AdamW, epochs=3)
    >>> advice.batch >= 16 and advice.lr > 0.01
    True

    Args:
        loss_fn: gives the mean loss of `model(inputs)` and the targets. Without one, the model's
            `training_step` is called, or a dict of examples is passed to it for its `loss`.
        dataset: or a DataLoader, whose `collate_fn` is used; by default, the module's own.
        optimizer: makes one from parameters; by default `configure_optimizers`, or else AdamW.
        epochs, steps, seconds: the budget of the run. Give one.
        max_batch: no larger batch is tried or advised. Lower it if memory is short.
    """
    began, budget = time.perf_counter(), {"epochs": epochs, "steps": steps, "seconds": seconds}
    if len(given := {unit: size for unit, size in budget.items() if size is not None}) != 1:
        raise InputError("advise needs the run's budget: give one of epochs, steps and seconds")
    POSITIVE.check(**given)
    whole_from(2).check(max_batch=max_batch)
    with random_streams_restored(), transient_bar("Trying rates", unit=" pilots") as bar:
        job = StandIn(model, loss_fn, dataset, optimizer)
        own = job.new_optimizer()
        normalized = takes_normalized_steps(own.defaults)
        largest = min(max_batch, job.examples // 2)
        small, large = min(SMALLEST, largest // 2), min(TIMED, largest)
        costs = step_costs(small, job.seconds_for(small), large, job.seconds_for(large))
        cost = costs["step_cost"]

        def seconds_of(batch: float) -> float:
            return costs["seconds_per_step"] + costs["seconds_per_example"] * batch

        def steps_at(batch: int) -> float:
            if epochs:
                return epochs * job.examples / batch
            return steps or (seconds or 0) / seconds_of(batch)

        def batch_for(noise_scale: float) -> int:
            batch = min(
                max(round_batch(best_batch(noise_scale, cost, normalized)), SMALLEST), largest
            )
            while batch > SMALLEST and not steps and steps_at(batch) < FEWEST_STEPS:
                batch = max(round_batch(0.7 * batch), SMALLEST)
            return batch

        tried, scales = batch_for(LIKELY_NOISE_SCALE), {}
        length = min(max(round(PILOT_SHARE * steps_at(tried)), LEAST_STEPS), MOST_STEPS)

        def loss_at(rate: float) -> float:
            loss, scales[rate] = job.pilot(tried, rate, length)
            return loss

        start = max(float(group["lr"]) for group in own.param_groups)
        start = (start or 1e-3) if normalized else max(start, SGD_START)
        found = search_rate(loss_at, start, bar.update)
    measured = scales[min(found.losses, key=found.losses.__getitem__)]
    # Where noise drowns the signal, all that is known is that the scale is above the pilot's reach.
    scale = LIKELY_NOISE_SCALE if math.isnan(measured) else GROWTH * min(measured, tried * length)
    batch = batch_for(scale)
    gain = rate_gain("noise", tried, batch, scale, normalized)
    lr = float(f"{gain * found.for_whole_run(length, normalized):.2g}")
    took = time.perf_counter() - began
    share = took / (steps_at(batch) * seconds_of(batch))
    return Advice(batch, lr, scale, cost, tried, found.losses, took, share)
