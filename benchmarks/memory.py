"""Memory of the application: over 3,000 steps, and against the number of micro-batches."""

import multiprocessing
import threading
import time
from concurrent.futures import ProcessPoolExecutor

import psutil
from harness.application import run


def resident_megabytes(*overrides):
    """Samples of the resident memory during a run, and its peak."""
    samples, process = [], psutil.Process()

    def watch():
        while True:
            samples.append(process.memory_info().rss / 1e6)
            time.sleep(0.05)

    run(*overrides, "budget.steps=1")  # so that the samples begin after the imports
    threading.Thread(target=watch, daemon=True).start()
    peak = run(*overrides)["peak_memory"] / 1e6
    return list(samples), peak


def in_new_process(*overrides):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(resident_megabytes, "device=cpu", *overrides).result()


def main():
    samples, _ = in_new_process("budget.steps=3000", "controller.C=1", "controller.max_batch=128")
    tenths = [f"{samples[len(samples) * tenth // 10 - 2]:.0f}" for tenth in range(1, 11)]
    print("cnn, resident MB after each tenth of 3,000 steps:", ", ".join(tenths))
    for model in ("cnn", "mlp"):
        for micro_batch in (256, 16, 1):
            settings = ["controller=fixed", "controller.batch_size=512", "budget.steps=5"]
            _, peak = in_new_process(
                f"model={model}", f"noise.micro_batch={micro_batch}", *settings
            )
            print(f"{model}, {512 // micro_batch} micro-batches: peak {peak:.0f} MB", flush=True)


if __name__ == "__main__":
    main()
