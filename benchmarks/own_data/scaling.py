"""Time and peak memory of loading and predicting, at the usual size and at ten times that.

    python benchmarks/own_data/scaling.py [FORMAT ...]

Commands are timed whole. Loading is a training run of one step, with its final evaluation. The data
is synthetic: a table of 16 numbers, 3 categories and an identifier, or 20 of 2,000 sparse features.
"""

import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.sparse import csr_matrix
from sklearn.datasets import dump_svmlight_file

SIZES = (100, 100_000, 1_000_000)  # the first shows the cost of starting


def table(rows):
    random = np.random.default_rng(0)
    frame = pd.DataFrame(random.normal(size=(rows, 16)).round(4)).add_prefix("x")
    frame.loc[::50, "x1"] = np.nan
    for count in (3, 30, 300):
        frame[f"c{count}"] = np.char.add("kind ", random.integers(count, size=rows).astype(str))
    return frame.assign(id=np.arange(rows), y=np.where(frame.x0 > 0, "yes", "no"))


def write_svmlight(rows, path):
    random = np.random.default_rng(0)
    indices = random.integers(100, size=(rows, 20), dtype=np.int32) + 100 * np.arange(
        20, dtype=np.int32
    )
    values = random.normal(size=indices.shape).round(4)
    matrix = csr_matrix((values.ravel(), indices.ravel(), 20 * np.arange(rows + 1)))
    dump_svmlight_file(matrix, values[:, 0] > 0, str(path), zero_based=False)


def write(rows, path):
    if path.suffix == ".svm":
        write_svmlight(rows, path)
    elif path.suffix == ".csv":
        table(rows).to_csv(path, index=False)
    else:
        table(rows).to_parquet(path)


def cost_of(work, command):
    start = time.perf_counter()
    words, quiet = [sys.executable, "-m", *command.split()], subprocess.DEVNULL
    process = subprocess.Popen(words, cwd=work, stdout=quiet, stderr=quiet)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, command
    return f"{time.perf_counter() - start:.1f} | {usage.ru_maxrss / 1e3:,.0f}"


def main(formats):
    print("| File | Rows | Size, MB | Load, s | Memory, MB | Predict, s | Memory, MB |")
    print("|---" * 7 + "|")
    for suffix in formats:
        for rows in SIZES:
            with tempfile.TemporaryDirectory() as work:
                with ProcessPoolExecutor(1) as pool:  # a child would inherit this one's peak memory
                    pool.submit(write, rows, path := Path(work, f"rows.{suffix}")).result()
                data = "data=svmlight" if suffix == "svm" else "data=table data.target=y"
                settings = f"{data} data.path={path.name} budget.steps=1 hydra.run.dir=run"
                settings += " default_lr=usual"
                load = cost_of(work, f"noisebatch.train {settings}")
                predict = cost_of(work, f"noisebatch.predict run {path.name} --out out.csv")
                size = path.stat().st_size / 1e6
                print(f"| {suffix} | {rows:,} | {size:.0f} | {load} | {predict} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:] or ["csv", "parquet", "svm"])
