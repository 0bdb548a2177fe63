"""Wall time through each interface, on a small input and on one ten times the usual size.

    python benchmarks/interfaces.py

Commands are timed whole, start-up included. The data is synthetic.
"""

import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from lightning import LightningModule, Trainer
from linear_models.scaling import synthetic
from PIL import Image
from sklearn.datasets import dump_svmlight_file
from torch import nn

import noisebatch

TRAIN = "noisebatch.train progress_bar=false"


def seconds_of(work, words):
    start = time.perf_counter()
    process = subprocess.run([sys.executable, "-m", *words.split()], cwd=work, capture_output=True)
    assert process.returncode == 2 * ("C=-1" in words), process.stderr.decode()
    return time.perf_counter() - start


def svmlight_file(path, examples):
    rows, labels = synthetic(examples, 2000, 20)
    dump_svmlight_file(rows, labels, str(path))
    return path.name


def text_file(path, megabytes):
    letters = np.random.default_rng(0).integers(32, 127, int(megabytes * 1e6), np.uint8)
    path.write_bytes(letters.tobytes())
    return path.name


def image_folder(root, count):
    """Links to a thousand different JPEG files, which saves disk space and no decoding."""
    pixels = np.random.default_rng(0).integers(256, size=(1000, 8, 8, 3), dtype=np.uint8)
    for index in range(count):
        path = root / str(index % 10) / f"{index}.jpg"
        if index < len(pixels):
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels[index]).resize((32, 32)).save(path)
        else:
            path.hardlink_to(path.with_stem(str(index % len(pixels))))
    return root.name


def copies(run, root, count, steps):
    """Runs of any length, made by repeating a real one's rows."""
    rows = pd.read_csv(run / "metrics.csv")
    rows = rows.iloc[np.arange(steps) % len(rows)].assign(step=np.arange(1, steps + 1))
    rows = rows.assign(
        samples=rows.batch_size.cumsum(),
        grad_evals=rows.batch_size.cumsum(),
        seconds=rows.step / 50,
    )
    for index in range(count):
        folder = shutil.copytree(
            run, root / str(index), ignore=shutil.ignore_patterns("*.pt", "*.ckpt")
        )
        config = folder / ".hydra/config.yaml"
        config.write_text(config.read_text().replace("C: 100.0", f"C: {index // 3 + 1}"))
        rows.to_csv(folder / "metrics.csv", index=False)
    return root.name


def commands(work):
    one_step, sweep = f"{TRAIN} budget.steps=1", f"{TRAIN} budget.steps=100 controller.C=16"
    opening = f"{one_step} default_lr=usual data.val_fraction=0.001 data.test_fraction=0"
    (work / "bare.py").write_text("import lightning")
    yield "`--help`", "noisebatch.train --help"
    yield "A config error", "noisebatch.train controller.C=-1"
    yield "`import lightning` alone, for comparison", "bare"
    yield "Start-up and one step", one_step
    yield "The same on two ranks", f"{one_step} device=ddp"
    for steps in (300, 3000):
        yield f"A run of {steps:,} steps", f"{TRAIN} budget.steps={steps} hydra.run.dir=run{steps}"
        yield "Resuming it, with no step left", f"noisebatch.train resume=run{steps}"
    for count in (3, 30):
        yield f"A sweep of {count} runs of 100 steps", f"{sweep} seed=range({count}) -m"
        yield "The same under joblib", f"{sweep} seed=range({count}) hydra/launcher=joblib -m"
    for count in (2_000, 500_000):
        folder = image_folder(work / f"images{count}", count)
        images = f"{opening} data=image_folder data.path={folder} data.cache=cache"
        yield f"Opening {count:,} images", images
    yield "The same again", images
    for megabytes in (0.1, 100):
        path = text_file(work / "text", megabytes)
        yield f"Opening {megabytes} MB of text", f"{opening} data=text data.path={path}"
    seconds_of(work, f"noisebatch.solve data.path={svmlight_file(work / 'rows', 3000)}")  # compiles
    for count in (3_000, 300_000):
        path = svmlight_file(work / "rows", count)
        yield f"`solve` on {count:,} sparse rows", f"noisebatch.solve data.path={path}"
    for count, steps in ((1, 300), (1, 100_000), (300, 300)):
        runs = copies(work / "run300", work / f"runs{count}_{steps}", count, steps)
        yield f"The report of {count} × {steps:,} steps", f"noisebatch.report {runs}"


class Module(LightningModule):
    def __init__(self, width):
        super().__init__()
        self.net = nn.Sequential(
            nn.Linear(200, width), nn.GELU(), nn.LayerNorm(width), nn.Linear(width, 20)
        )

    def training_step(self, batch):
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def step_milliseconds(width, batches, way):
    module = Module(width)
    quiet = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    start = time.perf_counter()
    if way in ("backward", "measure_noise"):
        optimizer = module.configure_optimizers()
        for batch in batches:
            optimizer.zero_grad()
            if way == "backward":
                module.training_step(batch).backward()
            else:
                noisebatch.measure_noise(module.net, nn.functional.cross_entropy, *batch)
            optimizer.step()
    else:
        callbacks = [] if way == "Trainer" else [getattr(noisebatch, way)()]
        trainer = Trainer(
            accelerator="cpu", max_epochs=1, callbacks=callbacks, **dict.fromkeys(quiet, False)
        )
        trainer.fit(module, torch.utils.data.DataLoader(batches, None))
    return 1e3 * (time.perf_counter() - start) / len(batches)


def main():
    print("| Command | Seconds |\n|---|---|")
    with tempfile.TemporaryDirectory() as work:
        for name, words in commands(Path(work)):
            print(f"| {name} | {seconds_of(Path(work), words):.1f} |", flush=True)
    python_interfaces()


def python_interfaces():
    ways = ("backward", "measure_noise", "Trainer", "NoiseMonitor", "AdaptiveBatch")
    print("\n| Width, batch | " + " | ".join(ways) + " |\n" + "|---" * 6 + "|")
    for width, size, count in ((100, 48, 400), (10_000, 480, 30)):
        batches = [(torch.randn(size, 200), torch.randint(20, (size,))) for _ in range(count)]
        rounds = [[step_milliseconds(width, batches, way) for way in ways] for _ in range(4)]
        cells = " | ".join(f"{ms:.1f}" for ms in np.min(rounds, axis=0))
        print(f"| {width:,}, {size} | {cells} |")


if __name__ == "__main__":
    main()
