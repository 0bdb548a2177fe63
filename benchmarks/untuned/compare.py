"""`experiment=auto` and `advise` against tuned grids, at equal seconds.

    PYTHONPATH=benchmarks python -m untuned.compare OUT --cifar10=FOLDER --fashion=FOLDER [TASK ...]

Cells are chosen on validation data with seed 0. Figures are test scores over three seeds. Runs
that are already in OUT are kept, so empty it when the machine or the code changes.
"""

import math
import statistics
from functools import partial
from pathlib import Path

from harness.options import options
from harness.tasks import UNMEASURED

from untuned.finders import advised, found_by_lightning
from untuned.grid import best_cell
from untuned.jobs import jobs

AUTO = "experiment=auto"
SHARES = (1, 0.7, 0.5, 0.35, 0.25)


def baseline(job):
    """The better of AdamW's and SGD's best cells, and the number of cells that were tried."""
    cells, counts = zip(*(best_cell(job, name) for name in ("adamw", "sgd")), strict=True)
    return max(cells, key=lambda cell: job.score(job.run(str(cell)), "val")), sum(counts)


def share_to_match(job, target):
    """Of the seconds, between whole runs with shorter budgets. The last share is a bound."""
    above = None
    for share in SHARES:
        if (score := statistics.mean(job.test_scores(AUTO, share))) < target:
            if above is None:
                return math.inf
            return share * (above[0] / share) ** ((target - score) / (above[1] - score))
        above = share, score
    return SHARES[-1]


def untuned_row(job):
    cell, count = baseline(job)
    theirs = job.test_scores(str(cell))
    share = share_to_match(job, statistics.mean(theirs))
    words = f"{cell.optimizer}, batch {cell.batch}, rate {cell.rate:.2g}, decay {cell.decay:g}"
    return [count, words, job.shown(theirs), job.shown(job.test_scores(AUTO)), f"{share:.2f}"]


def ablation_row(job):
    cell, muon = baseline(job)[0], best_cell(job, "muon")[0]
    prodigy = f"{cell._replace(optimizer='adamw', rate=1, decay=best_cell(job, 'adamw')[0].decay)} "
    prodigy += "optimizer._target_=untuned.finders.Prodigy"
    by_rule = "optimizer=muon optimizer.lr=budget optimizer.weight_decay=budget schedule=linear "
    by_rule += f"controller=fixed controller.batch_size={muon.batch} {UNMEASURED}"
    return [job.shown(job.test_scores(str(each))) for each in (cell, prodigy, muon, by_rule, AUTO)]


def advice_row(job):
    cell = baseline(job)[0]
    row = [job.shown(job.test_scores(str(cell)))]
    for finder in (advised, found_by_lightning):
        batch, rate, seconds = job.remembered(finder.__name__, partial(finder, job, cell))
        scores = job.test_scores(str(cell._replace(batch=batch, rate=rate)))
        row += [job.shown(scores), f"{seconds / job.seconds:.2f}"]
    return row


TABLES = {
    "untuned": (untuned_row, "Cells|Best cell|Its score|Untuned|Share of the time to match it"),
    "advice": (advice_row, "Best cell|advise|Its cost|lr_find|Its cost"),
    "ablation": (
        ablation_row,
        "Best cell|Prodigy|Muon, tuned|Muon by the rule|And the batch adapts",
    ),
}


def main(asked):
    out, *names = asked.names
    chosen = jobs(Path(out).absolute(), asked.cifar10, asked.fashion)
    for make_row, titles in map(TABLES.__getitem__, asked.tables.split(",")):
        print(f"\n| Task | {titles.replace('|', ' | ')} |\n" + "|---" * 6 + "|")
        for job in (job for job in chosen if job.name in names or not names):
            name = job.name + " (tuned on)" * job.is_tuned_on
            print(f"| {' | '.join(map(str, [name, *make_row(job)]))} |", flush=True)


if __name__ == "__main__":
    main(options(__doc__, cifar10="", fashion="", tables=",".join(TABLES)))
