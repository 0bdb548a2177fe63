"""The four tasks on which controllers are compared, and their tuned fixed-batch baselines."""

import shutil
import statistics
import sysconfig
from dataclasses import dataclass
from pathlib import Path

from harness.application import cifar10_settings, run
from noisebatch.formats.files import read_json
from noisebatch.runs.folder import RunFolder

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
            shutil.rmtree(folder, ignore_errors=True)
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

    @property
    def examples(self):
        return int(next(each for each in self.settings if "budget" in each).partition("=")[2])

    def cell(self, out, batch, rate):
        folder = out / self.name / "grid" / f"{batch}_{rate:g}"
        return self.run(folder, *fixed(batch, rate), "evaluation.times=1")

    def best_rate(self, out, batch):
        centre = self.rate * 2 ** BATCHES.index(batch)
        return tuned_rate(centre, lambda rate: self.score(self.cell(out, batch, rate), "val"))


def tuned_rate(centre, score):
    """Among rates a factor of 2 apart, tried until the best is interior."""
    scores, pending = {}, [centre / 2, centre, centre * 2]
    for rate in pending:
        scores[rate] = score(rate)
        best = max(scores, key=scores.get)
        if rate == pending[-1]:
            pending += [near for near in (best / 2, best * 2) if near not in scores]
    return best


def mean_and_spread(summaries, key, factor=100):
    values = [factor * summary[key] for summary in summaries if summary]
    if len(values) < len(summaries):
        return f"{len(summaries) - len(values)} of {len(summaries)} diverged"
    return f"{statistics.mean(values):.1f} ± {statistics.stdev(values):.1f}"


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


def fashion_settings(path):
    return ["data=fashion_mnist", *[f"data.path='{path}'"] * bool(path)]


def tasks(out, cifar10_path, fashion_path):
    fashion, cifar10 = fashion_settings(fashion_path), cifar10_settings(cifar10_path)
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
