"""What the linear solvers cost to start, and how their cost grows with the rows."""

import json
import os
import subprocess
import sys
import tempfile
import time
import tracemalloc
import warnings
from pathlib import Path

import numpy as np
from scipy import sparse
from sklearn.datasets import dump_svmlight_file

from noisebatch.linear import LogisticRegression

FIRST_FIT = """
import time
import numpy as np
from scipy import sparse
from noisebatch.linear import LogisticRegression
rows = np.random.default_rng(0).normal(size=(2000, 300)).clip(1) - 1
labels = rows[:, :{classes}].argmax(axis=1)
model = LogisticRegression(solver="{solver}", l1_ratio={l1_ratio})
model.fit({layout}(rows), labels, callback=lambda record: print(time.time()))
"""
# A child's peak memory starts at its parent's, so a small parent stands in between.
SOLVE = """
import resource, subprocess, sys
subprocess.run([sys.executable, "-m", "noisebatch.solve", *sys.argv[1:]], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""
STARTS = [("auto", 0, 2), ("auto", 0, 10), ("auto", 1, 10), ("saga", 0, 10)]
PASSES = 5


def start_up():
    print("| Solver | l1_ratio | Classes | Rows | First fit ends, s | Later: iteration 1 ends, s |")
    print("|---|--:|--:|---|--:|--:|")
    for solver, l1_ratio, classes in STARTS:
        for name, layout in [("dense", "np.array"), ("sparse", "sparse.csr_array")]:
            script = FIRST_FIT.format(
                solver=solver, l1_ratio=l1_ratio, classes=classes, layout=layout
            )
            with tempfile.TemporaryDirectory() as cache:
                first, later = (_iteration_ends(script, cache) for _ in range(2))
            print(
                f"| {solver} | {l1_ratio} | {classes} | {name} | {first[-1]:.1f} | {later[1]:.1f} |"
            )


def _iteration_ends(script, cache):
    """In seconds from the launch of a new interpreter. The first is the starting point's."""
    began, settings = time.time(), os.environ | {"NUMBA_CACHE_DIR": cache}
    printed = subprocess.check_output([sys.executable, "-c", script], env=settings)
    return [float(line) - began for line in printed.split()]


def synthetic(examples, features, entries):
    """Sparse rows have `entries` non-zeros each. None makes them dense."""
    random = np.random.default_rng(0)
    rows = values = random.normal(size=(examples, entries or features))
    if entries:
        stride = features // entries
        columns = random.integers(stride, size=values.shape) + stride * np.arange(entries)
        parts = (
            values.ravel(),
            columns.ravel().astype(np.int32),
            np.arange(0, values.size + 1, entries, np.int32),
        )
        rows = sparse.csr_array(parts, (examples, features))
    margins = rows @ random.normal(size=features) / np.sqrt(values.shape[1])
    return rows, (margins > random.logistic(size=examples)).astype(int)


def cost(solver, rows, labels):
    """Seconds for each pass over the data, and the bytes that a fit allocates at its peak."""
    model = LogisticRegression(solver=solver, max_iter=PASSES, tol=1e-12, random_state=0)
    ends = [model.fit(rows, labels).history_[-1] for _ in range(3)]
    tracemalloc.start()
    model.fit(rows, labels)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return min(end.seconds / end.grad_evals for end in ends) * len(labels), peak


def growth():
    print(
        "\n| Rows | Solver | ms per pass, 100,000 rows | 1,000,000 rows | Ratio | MB | MB | Ratio |"
    )
    print("|---|---|" + "--:|" * 6)
    for name, shape in [("50 dense", (50, None)), ("20 of 10,000", (10_000, 20))]:
        small, large = (synthetic(examples, *shape) for examples in (100_000, 1_000_000))
        for solver in ("auto", "saga"):
            (quick, light), (slow, heavy) = cost(solver, *small), cost(solver, *large)
            times = f"{quick * 1e3:.1f} | {slow * 1e3:.0f} | {slow / quick:.1f}"
            sizes = f"{light / 1e6:.0f} | {heavy / 1e6:.0f} | {heavy / light:.1f}"
            print(f"| {name} | {solver} | {times} | {sizes} |", flush=True)


def wide_file():
    print("\n| Rows | `solve`, s | Of which the fit, s | Peak memory, MB |\n|--:|--:|--:|--:|")
    for examples in (3000, 30_000, 300_000):
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "rows.svm")
            dump_svmlight_file(*synthetic(examples, 10_000, 20), str(path))
            with path.open("a") as file:
                file.write("1 16000000:1\n")
            command = [
                sys.executable,
                "-c",
                SOLVE,
                f"data.path={path}",
                f"hydra.run.dir={folder}/run",
            ]
            began = time.perf_counter()
            peak = int(subprocess.check_output([*command, "progress_bar=false"]).split()[-1])
            seconds = time.perf_counter() - began
            fit = json.loads(Path(folder, "run/summary.json").read_text())["train_seconds"]
        print(f"| {examples:,} | {seconds:.1f} | {fit:.3f} | {peak / 1024:.0f} |", flush=True)


if __name__ == "__main__":
    warnings.simplefilter("ignore")  # the fits are cut short on purpose
    start_up()
    growth()
    wide_file()
