"""The operations that measuring adds, with an accelerator's branches taken on any device.

    python benchmarks/launches.py [--device=cuda] [MODEL ...]

A pass is forward and backward, on 64 examples. A job is 300 steps of Lightning with
`NoiseMonitor()`, whose pace follows the clock, so it is timed first and counted at that pace.
"""

import itertools
import logging
import warnings
from unittest import mock

from harness.counting import Counts, as_on_a_gpu
from harness.options import options
from monitored_jobs import fit
from overhead import OWN, STOCK, Step, measured, on, plain

from noisebatch import NoiseMonitor
from noisebatch.integrations.pace import Pace
from noisebatch.noise.calibration import FIRST_CHECKS

MODELS = {
    n: (OWN | STOCK)[n] for n in ("own_cnn", "own_resnet", "own_transformer", "gpt2", "llama")
}
BATCH, STEPS = 64, 300


def pass_counts(model, draw, device):
    """Of a plain pass and of a measured one, once its first checks are over."""
    counts = []
    for make_backward in (plain, measured):
        step = Step(model, make_backward, device)
        for size in [2] * (FIRST_CHECKS + 1) + [BATCH] * 2:
            step(on(device, draw(size)))
        batch = on(device, draw(BATCH))
        with Counts() as seen:
            step.backward(batch)
        counts.append(seen.operations.total())
    return counts


def job_ratio(model, draw, device):
    batches, gaps = [draw(BATCH) for _ in range(4)] * (STEPS // 4), []
    choose = Pace._affordable_gap

    def noted(pace):
        gaps.append(choose(pace))
        return gaps[-1]

    with mock.patch.object(Pace, "_affordable_gap", noted):
        fit(model, batches, 1, [NoiseMonitor()], device)
    again, totals = itertools.chain(gaps, itertools.repeat(gaps[-1])), []
    for callbacks in ([], [NoiseMonitor()]):
        with mock.patch.object(Pace, "_affordable_gap", lambda _: next(again)), Counts() as seen:
            fit(model, batches, 1, callbacks, device)
        totals.append(seen.operations.total())
    return totals[1] / totals[0]


def main(asked):
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    print("| Model | Plain pass | Measured pass | Ratio | Whole job |\n" + "|---" * 5 + "|")
    for name in asked.names or MODELS:
        with as_on_a_gpu():
            theirs, ours = pass_counts(*MODELS[name](), asked.device)
            job = job_ratio(*MODELS[name](), asked.device)
        print(f"| {name} | {theirs} | {ours} | {ours / theirs:.2f} | {job:.2f} |", flush=True)


if __name__ == "__main__":
    main(options(__doc__))
