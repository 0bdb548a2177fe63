"""Examples a second on the reference CNN: noisebatch against the textbook version.

    python benchmarks/throughput.py [--device=cuda] [IMAGE_FOLDER]

Without a folder, CIFAR-10 is downloaded. Each side has a process of its own, and they take turns,
so that both meet the same machine. The textbook is timed with 0 and with 2 loader workers, and
keeps the better median. noisebatch is timed as an application: with loading, logging and saving.
"""

import multiprocessing
import statistics
from concurrent.futures import ProcessPoolExecutor
from functools import cache

from harness import textbook
from harness.application import cifar10, cifar10_settings, run
from harness.options import options

ROUNDS = 5
STEPS = {"cpu": {64: 50, 448: 10}, "cuda": {64: 400, 448: 60}}


@cache
def textbook_data(path):
    multiprocessing.set_start_method("fork", force=True)  # the fastest way to start its workers
    splits = cifar10(path)
    train, spec = splits.train, splits.spec
    return textbook.Images(train.inputs.numpy(), train.targets.tolist(), spec.mean, spec.std)


def textbook_rate(path, device, size, workers):
    steps = STEPS[device][size]
    return textbook.examples_per_second(textbook_data(path), size, steps, workers, device)


def noisebatch_rate(path, device, size):
    summary = run(
        *cifar10_settings(path),
        f"device={device}",
        "controller=fixed",
        "default_lr=usual",
        f"controller.batch_size={size}",
        f"budget.steps={STEPS[device][size]}",
        "data.val_fraction=0",
    )
    return summary["samples"] / summary["train_seconds"]


def main(device, path=None):
    context = multiprocessing.get_context("spawn")
    print("| Batch | Textbook | noisebatch | Ratio |\n|---|---|---|---|")
    with ProcessPoolExecutor(1, context) as theirs, ProcessPoolExecutor(1, context) as ours:
        for size in STEPS[device]:
            rounds = [
                (
                    theirs.submit(textbook_rate, path, device, size, 0).result(),
                    ours.submit(noisebatch_rate, path, device, size).result(),
                    theirs.submit(textbook_rate, path, device, size, 2).result(),
                )
                for _ in range(ROUNDS)
            ]
            alone, rate, with_workers = map(statistics.median, zip(*rounds, strict=True))
            best = max(alone, with_workers)
            print(f"| {size} | {best:,.0f} | {rate:,.0f} | {rate / best:.2f} |", flush=True)


if __name__ == "__main__":
    asked = options(__doc__, "folder")
    main(asked.device, *asked.folder)
