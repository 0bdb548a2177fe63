"""The four tasks on which controllers are compared, and their tuned fixed-batch baselines."""

import sysconfig
from dataclasses import dataclass
from pathlib import Path

from application import cifar10_settings, run

from noisebatch.run_folder import RunFolder, read_json

BATCHES = (16, 64, 256, 1024)
UNMEASURED = "noise.every=1000000000"  # a baseline must not pay for readings that it does not use


@dataclass(frozen=True)
class Task:
    """`rate` is where the search for the smallest batch's rate starts."""

    name: str
    settings: tuple[str, ...]
    rate: float
    by_loss: bool = False

    def run(self, folder, *overrides):
        """The run's summary, or None if it diverged. A run that is already there is kept."""
        summary = RunFolder(folder).summary
        if not summary.exists() or read_json(summary)["status"] == "interrupted":
            try:
                shared = ("schedule=linear", "device=cpu", "device.threads=1")
                run(*self.settings, *shared, *overrides, folder=folder)
            except SystemExit as stop:
                if stop.code != 1:
                    raise
        found = read_json(summary)
        return found if found["status"] == "finished" else None

    def score(self, summary, split):
        """Higher is better."""
        if summary is None:
            return -float("inf")
        return -summary[f"{split}_loss"] if self.by_loss else summary[f"{split}_accuracy"]

    def best_rate(self, out, batch):
        """On validation data, among rates a factor of 2 apart, until the best is interior."""
        centre = self.rate * 2 ** BATCHES.index(batch)
        scores, pending = {}, [centre / 2, centre, centre * 2]
        for rate in pending:
            folder = out / self.name / "grid" / f"{batch}_{rate:g}"
            summary = self.run(folder, *fixed(batch, rate), "evaluation.times=1")
            scores[rate] = self.score(summary, "val")
            best = max(scores, key=scores.get)
            if rate == pending[-1]:
                pending += [near for near in (best / 2, best * 2) if near not in scores]
        return best


def fixed(batch, rate):
    return "controller=fixed", f"controller.batch_size={batch}", f"optimizer.lr={rate}", UNMEASURED


def standard_library_text(out):
    """The top-level modules of Python's standard library: text that every machine has."""
    path = out / "standard_library.txt"
    if not path.exists():
        sources = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
        text = "".join(source.read_text("utf-8") for source in sources)
        out.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text.encode("ascii", "ignore"))
    return path


def tasks(out, cifar10_path, fashion_path):
    fashion = ["data=fashion_mnist", *[f"data.path='{fashion_path}'"] * bool(fashion_path)]
    cifar10 = cifar10_settings(cifar10_path)
    text = ["data=text", f"data.path='{standard_library_text(out)}'", "data.context=16"]
    mlp = "model=mlp model.widths=[256,256] optimizer=adamw budget.samples=324000"
    cnn = "model=cnn model.widths=[16,32,64] model.hidden=128 budget.samples=135000"
    resnet = "model=resnet model.widths=[8,16,32] budget.samples=90000"
    transformer = "model.width=48 optimizer=adamw budget.samples=130000"
    return [
        Task("mlp", (*fashion, *mlp.split()), 0.001),
        Task("cnn", (*cifar10, *cnn.split()), 0.01),
        Task("resnet", (*cifar10, *resnet.split()), 0.04),
        Task("transformer", (*text, *transformer.split()), 0.004, by_loss=True),
    ]
