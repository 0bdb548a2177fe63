"""Examples a second on two ranks: the application against plain Lightning DDP.

    python benchmarks/ranks.py [--device=cuda] [MODEL ...]

Both train the same model with momentum SGD on the same tensors, with one thread a rank. Plain
Lightning indexes whole batches, and logs nothing. Start-up and the first steps are left out.
"""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pandas as pd
import torch
from harness.options import options
from lightning.pytorch import LightningModule, Trainer
from PIL import Image
from torch.utils.data import DataLoader

from noisebatch.data.spec import DataSpec
from noisebatch.models.cnn import CNN
from noisebatch.models.mlp import MLP
from noisebatch.models.resnet import ResNet
from noisebatch.training.host import keep_freed_memory

MODELS = {"mlp": (MLP, 1000), "cnn": (CNN, 200), "resnet": (ResNet, 100)}  # and their steps
BATCH, IMAGES, WARM_UP, ROUNDS = 128, 2560, 20, 3
SIDES = {
    "Noise off": "noise.every=1000000",
    "Noise on": "noise.every=4",
    "Every step": "noise.every=1",
}


class Plain(LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model, self.starts = model, []

    def training_step(self, batch):
        self.starts.append(time.perf_counter())
        return torch.nn.functional.cross_entropy(self.model(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01, 0.9)


def be_plain(name, device):
    torch.set_num_threads(1)
    keep_freed_memory()
    kind, steps = MODELS[name]
    images, labels = torch.randn(IMAGES, 32, 32, 3).permute(0, 3, 1, 2), torch.arange(IMAGES) % 10
    rows = torch.randint(IMAGES, (steps + 1, BATCH // 2))
    loader = DataLoader(rows, None, collate_fn=lambda ids: (images[ids], labels[ids]))
    quiet = ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"]
    settings = dict.fromkeys([*quiet, "use_distributed_sampler"], False)
    trainer = Trainer(accelerator=device, devices=2, strategy="ddp", max_epochs=1, **settings)
    trainer.fit(module := Plain(kind(DataSpec("image", [3, 32, 32], 10))), loader)
    if trainer.is_global_zero:
        print((steps - WARM_UP) * BATCH / (module.starts[-1] - module.starts[WARM_UP]))


def plain_rate(name, device):
    command = [sys.executable, __file__, "--be-plain", f"--device={device}", name]
    return float(subprocess.run(command, capture_output=True, check=True).stdout)


def our_rate(name, device, images, setting):
    steps = MODELS[name][1]
    with tempfile.TemporaryDirectory() as folder:
        words = f"device=ddp device.accelerator={device} device.threads=1 model={name} {setting} "
        words += f"controller=fixed controller.batch_size={BATCH} budget.steps={steps} "
        words += f"data=image_folder data.path={images} optimizer.lr=0.01 hydra.run.dir={folder}"
        command = [sys.executable, "-m", "noisebatch.train", *words.split(), "evaluation.times=1"]
        subprocess.run(command, capture_output=True, check=True)
        seconds = pd.read_csv(Path(folder, "metrics.csv")).seconds
    return (steps - WARM_UP) * BATCH / (seconds.iloc[-1] - seconds.iloc[WARM_UP - 1])


def write_images(folder):
    for index, pixels in enumerate(torch.randint(256, (IMAGES, 32, 32, 3), dtype=torch.uint8)):
        Path(folder, str(index % 10)).mkdir(exist_ok=True)
        Image.fromarray(pixels.numpy()).save(Path(folder, str(index % 10), f"{index}.png"))


def main(asked):
    print(f"| Model | Plain Lightning | {' | '.join(SIDES)} |\n" + "|---" * 5 + "|")
    with tempfile.TemporaryDirectory() as images:
        write_images(images)
        for name in asked.names or MODELS:
            rounds = []
            for _ in range(asked.rounds):
                theirs = plain_rate(name, asked.device)
                ours = [our_rate(name, asked.device, images, each) for each in SIDES.values()]
                rounds.append([theirs, *(rate / theirs for rate in ours)])
            theirs, *ratios = map(statistics.median, zip(*rounds, strict=True))
            cells = [name, f"{theirs:,.0f}", *(f"{each:.2f}" for each in ratios)]
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    asked = options(__doc__, rounds=ROUNDS, be_plain=False)
    be_plain(*asked.names, asked.device) if asked.be_plain else main(asked)
