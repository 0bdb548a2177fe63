"""Examples a second on the reference CNN: noisebatch against the textbook version.

    python benchmarks/throughput.py [IMAGE_FOLDER]

Without a folder, CIFAR-10 is downloaded. Each side runs in a process of its own, in turns. The
textbook gets the better of 0 and 2 loader workers; noisebatch is timed through its command line,
with loading, logging and checkpoints included.
"""

import json
import multiprocessing
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import textbook

from noisebatch.data import downloads, image_folder
from noisebatch.data.splits import Holdout

ROUNDS = 3
STEPS = {64: 100, 448: 20}


def textbook_rate(dataset, batch_size):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(best_textbook_rate, dataset, batch_size).result()


def best_textbook_rate(dataset, batch_size):
    multiprocessing.set_start_method(None, force=True)  # workers start as they would in a script
    textbook.examples_per_second(dataset, batch_size, 2, workers=0)
    return max(
        textbook.examples_per_second(dataset, batch_size, STEPS[batch_size], w) for w in (0, 2)
    )


def noisebatch_rate(data, batch_size):
    with tempfile.TemporaryDirectory() as folder:
        settings = [
            *data,
            "device=cpu",
            "controller=fixed",
            f"controller.batch_size={batch_size}",
            f"budget.steps={STEPS[batch_size]}",
            "evaluation.times=1",
            f"hydra.run.dir={folder}",
        ]
        command = [sys.executable, "-m", "noisebatch.train", *settings]
        subprocess.run(command, check=True, capture_output=True)
        summary = json.loads((Path(folder) / "summary.json").read_text())
    return summary["samples"] / summary["train_seconds"]


def main(path=None):
    if path:
        data = ["data=image_folder", f"data.path='{path}'"]
        splits = image_folder.load(Holdout(), path, image_size=32, memory_gb=4, workers=2)
    else:
        data, splits = ["data=cifar10"], downloads.cifar10(Holdout(), None, "~/.cache/noisebatch")
    train, spec = splits.train, splits.spec
    dataset = textbook.Images(train.inputs.numpy(), train.targets.tolist(), spec.mean, spec.std)
    print("| Batch | Textbook | noisebatch | Ratio | Ratio in each round |\n|---|---|---|---|---|")
    for size in STEPS:
        rounds = [
            (textbook_rate(dataset, size), noisebatch_rate(data, size)) for _ in range(ROUNDS)
        ]
        theirs, ours = map(statistics.median, zip(*rounds, strict=True))
        each = ", ".join(f"{b / a:.2f}" for a, b in rounds)
        print(
            f"| {size} | {theirs:,.0f} | {ours:,.0f} | {ours / theirs:.2f} | {each} |", flush=True
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
