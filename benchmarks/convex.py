"""The application on a9a (l2 = 1e-3, no bias), with no step size given.

python benchmarks/convex.py A9A_FILE
"""

import sys
from pathlib import Path

import numpy as np
from harness.application import run
from sklearn.linear_model import LogisticRegression

from noisebatch.formats.svmlight import read_svmlight

L2 = 1e-3


def optimum(path):
    data = read_svmlight([path])
    rows, labels = data.rows[0], data.targets[0]
    model = LogisticRegression(
        alpha=L2 * len(labels), fit_intercept=False, solver="newton-cholesky", tol=1e-12
    )
    weights = model.fit(rows, labels).coef_[0]
    return np.logaddexp(0, (1 - 2 * labels) * (rows @ weights)).mean() + L2 / 2 * weights @ weights


def main(path):
    best = optimum(path)
    problem = f"penalty.l2={L2} model.bias=false device=cpu"
    print("| Optimizer | Steps | Gap | Gradient evaluations | Seconds |\n|---|---|---|---|---|")
    for name, steps in {"svrg": 10_000, "saga": 10_000, "katyusha": 5_000, "sgd": 10_000}.items():
        summary = run(
            "data=svmlight",
            f"data.path='{Path(path)}'",
            f"optimizer={name}",
            f"budget.steps={steps}",
            *problem.split(),
        )
        gap, seconds = summary["train_objective"] - best, summary["train_seconds"]
        print(
            f"| `{name}` | {steps:,} | {gap:.0e} | {summary['grad_evals']:,} | {seconds:.0f} |",
            flush=True,
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
