"""What the one adaptive line does to ordinary jobs, beside a fixed batch four times as large.

    PYTHONPATH=benchmarks python -m adaptive.compare --cifar10=FOLDER --fashion=FOLDER OUT [JOB ...]

Each job's rate is tuned on validation data at its own batch. The three versions then take turns
over three seeds. Runs are kept in OUT, so a benchmark that was stopped goes on where it was.
"""

import json
import logging
import math
import statistics
import warnings
from pathlib import Path

import torch
import transformers
from harness.options import options
from harness.tasks import tuned_rate

from adaptive.jobs import JOBS, Result, Trial

SEEDS, LARGER = (1, 2, 3), 4


def row(name, out, asked):
    job, store = JOBS[name], out / f"{name}.json"
    kept = json.loads(store.read_text()) if store.exists() else {}

    def run(*settings):
        if (key := repr(settings)) not in kept:
            trial = Trial(*settings, asked.fashion, asked.cifar10)
            torch.manual_seed(trial.seed)
            kept[key] = job.train(trial)
            store.write_text(json.dumps(kept, indent=1))
        return Result(*kept[key])

    def score(rate):
        found = run(job.batch, rate, 0, False).validation
        return -math.inf if math.isnan(found) else -found if job.by_loss else found

    rate = tuned_rate(job.rate, score)
    larger = LARGER * job.batch, rate * LARGER**job.power
    versions = [(job.batch, rate, False), (job.batch, rate, True), (*larger, False)]
    runs = [[run(*sizes, seed, adaptive) for *sizes, adaptive in versions] for seed in SEEDS]
    own, adapted, fixed = zip(*runs, strict=True)

    def cells(results):
        mean = statistics.mean(each.test for each in results)
        speed = statistics.median(a.seconds / b.seconds for a, b in zip(own, results, strict=True))
        return f"{mean:.3f}" if job.by_loss else f"{mean:.2f}", f"{speed:.2f}"

    spread = f"{statistics.stdev(each.test for each in own):.1g}"
    sizes = job.batch, statistics.median(each.last_batch for each in adapted)
    seconds = f"{statistics.median(each.seconds for each in own):.0f}"
    return name, *sizes, seconds, cells(own)[0], spread, *cells(adapted), *cells(fixed)


def main(asked):
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    out, *names = asked.names
    (out := Path(out)).mkdir(parents=True, exist_ok=True)
    print("| Job | Batch | Grown to | Time | Score | Spread | Adaptive | Speed | 4× | Speed |")
    print("|---" * 10 + "|")
    for name in names or JOBS:
        print("| " + " | ".join(map(str, row(name, out, asked))) + " |", flush=True)


if __name__ == "__main__":
    main(options(__doc__, cifar10="", fashion="/usr/share/datasets/fashion-mnist"))
