"""What a measured step costs, as a multiple of the fastest unmeasured one.

    python benchmarks/overhead.py [--no-peers] [MODEL ...]

A step is forward, backward and momentum SGD. The unmeasured step is the faster of one pass and
chunks of 128, and so is the measured one. The two take turns, so that both meet the same machine.
Memory is set against the unmeasured step with the same chunks.
"""

import contextlib
import copy
import itertools
import signal
import statistics
import sys
import time
import warnings
from functools import partial

import torch
from gns_pytorch import compute_gns
from harness import textbook
from opacus.grad_sample import GradSampleModuleFastGradientClipping
from torch import nn

from noisebatch import measure_noise
from noisebatch.data.batch import Batch
from noisebatch.data.spec import DataSpec
from noisebatch.models.cnn import CNN
from noisebatch.models.mlp import MLP
from noisebatch.models.resnet import ResNet
from noisebatch.models.transformer import Transformer
from noisebatch.noise.calibration import LONGEST_INTERVAL, SPACING
from noisebatch.noise.meter import NoiseMeter
from noisebatch.training.chunks import ChunkPlan
from noisebatch.training.host import keep_freed_memory
from noisebatch.training.objective import Objective, Watchers

IMAGES, TEXT = DataSpec("image", [3, 32, 32], 10), DataSpec("text", [64], 96)
MODELS = {
    "mlp": partial(MLP, IMAGES),
    "cnn": partial(CNN, IMAGES),
    "resnet": partial(ResNet, IMAGES),
    "transformer": partial(Transformer, TEXT),
}
CHUNK = 128
PEER_CAP = 6  # a peer's step is given up at this many times the unmeasured one


def loss_fn(outputs, targets, reduction="mean"):
    return nn.functional.cross_entropy(
        outputs.flatten(0, -2), targets.flatten(), reduction=reduction
    )


def examples(name, count):
    if name == "transformer":
        return torch.randint(96, (count, 64)), torch.randint(96, (count, 64))
    images = torch.randn(count, 3, 32, 32)
    layout = torch.contiguous_format if name == "mlp" else torch.channels_last
    return images.contiguous(memory_format=layout), torch.randint(10, (count,))


def plain(model, chunk):
    def backward(x, y):
        for inputs, targets in zip(x.split(chunk), y.split(chunk), strict=True):
            (loss_fn(model(inputs), targets) * (len(inputs) / len(x))).backward()

    return backward


def measured(model, chunk):
    if chunk > CHUNK:
        return partial(measure_noise, model, loss_fn)
    objective, meter = Objective(model, loss_fn, chunks=ChunkPlan(chunk)), NoiseMeter()
    return lambda x, y: (
        objective.backward(Batch(x, y, torch.arange(len(y))), watchers=Watchers(meter)),
        meter.read(),
    )


def textbook_loop(model):
    return partial(textbook.measured_backward, model, loss_fn)


def gns(model):
    """With its defaults, which look at a quarter of the examples and ten of the tensors."""

    def backward(x, y):
        losses = loss_fn(model(x), y, "none").view(len(x), -1).mean(1)
        compute_gns(losses, model)
        losses.mean().backward()

    return backward


def opacus(model):
    """Per-example norms in its fastest mode, ghost clipping, without the clipping pass."""
    for layer in model.modules():
        if isinstance(layer, nn.ReLU):
            layer.inplace = False  # its hooks forbid that
        if isinstance(layer, nn.Embedding):  # and cannot read expanded positions
            layer.register_forward_pre_hook(lambda _, ids: ids[0].contiguous())
    wrapped = GradSampleModuleFastGradientClipping(model, use_ghost_clipping=True)

    def backward(x, y):
        wrapped.zero_grad()
        loss_fn(wrapped(x), y).backward()
        wrapped.get_norm_sample().square().sum().item()

    return backward


class Step:
    def __init__(self, model, make_backward, *arguments):
        self.model, self.arguments = copy.deepcopy(model), arguments
        self.backward = make_backward(self.model, *arguments)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=1e-3, momentum=0.9)

    def __call__(self, batch):
        """Returns the seconds that it took."""
        start = time.perf_counter()
        self.backward(*batch)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return time.perf_counter() - start

    def peak_bytes(self, batch):
        """Of all tensors: weights, momentum, the batch, and whatever the step allocates."""
        with torch.autograd.profiler.profile(profile_memory=True) as profile:
            self(batch)
        events = [e for e in profile.kineto_results.events() if e.name() == "[memory]"]
        changes = [event.nbytes() for event in sorted(events, key=lambda e: e.start_ns())]
        held = 2 * sum(p.nbytes for p in self.model.parameters()) + batch[0].nbytes
        return held + max(itertools.accumulate(changes))


def fastest(steps, batch):
    for step in steps:
        step(batch)
    rounds = [[step(batch) for step in steps] for _ in range(2 if len(steps) > 1 else 1)]
    return min(
        zip(map(min, zip(*rounds, strict=True)), steps, strict=True), key=lambda pair: pair[0]
    )


@contextlib.contextmanager
def time_limit(seconds):
    def expire(*_):
        raise TimeoutError

    signal.signal(signal.SIGALRM, expire)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


def peer_ratio(model, make_backward, baseline, batch, small_batch, seconds):
    try:
        step = Step(model, make_backward)
    except NotImplementedError:
        return "refuses BatchNorm"
    step(small_batch)
    ratios = []
    for _ in range(3 if seconds > 0.2 else 9):
        unmeasured = baseline(batch)
        try:
            with time_limit(PEER_CAP * unmeasured if make_backward is gns else 0):
                ratios.append(step(batch) / unmeasured)
        except TimeoutError:
            return f"over {PEER_CAP}"
    return f"{statistics.median(ratios):.2f}"


def row(name, size, peers):
    model, batches = MODELS[name](), [examples(name, size) for _ in range(2)]
    coupled = name == "resnet"  # chunks would change a BatchNorm model
    chunks = [512] if coupled or size <= CHUNK else [512, CHUNK]
    seconds, baseline = fastest([Step(model, plain, chunk) for chunk in chunks], batches[0])
    _, ours = fastest([Step(model, measured, chunk) for chunk in chunks], batches[0])
    same_chunks = Step(model, plain, *ours.arguments)
    same_chunks(batches[0])
    for _ in range((SPACING + 1) * LONGEST_INTERVAL * coupled):  # to calibration's steady rhythm
        ours(examples(name, 4))
    rounds = (
        LONGEST_INTERVAL * max(1, round(0.25 / seconds)) if coupled else max(10, round(4 / seconds))
    )
    times = [(baseline(batches[i % 2]), ours(batches[i % 2])) for i in range(rounds)]
    unmeasured, with_noise = map(sum, zip(*times, strict=True))  # sums include calibration
    memory = ours.peak_bytes(batches[0]) / same_chunks.peak_bytes(batches[0])
    cells = [
        name,
        size,
        f"{1e3 * unmeasured / rounds:.0f}",
        f"{with_noise / unmeasured:.2f}",
        f"{memory:.2f}",
    ]
    cells += [
        peer_ratio(model, peer, baseline, batches[0], examples(name, 16), seconds) for peer in peers
    ]
    return "| " + " | ".join(map(str, cells)) + " |"


def main(*arguments):
    warnings.simplefilter("ignore")
    keep_freed_memory()  # it speeds up every side
    peers = [] if "--no-peers" in arguments else [textbook_loop, gns, opacus]
    print("| Model | Batch | Plain, ms | noisebatch | Memory | Textbook | gns-pytorch | Opacus |")
    print("|---" * 8 + "|")
    for name in [name for name in MODELS if name in arguments] or MODELS:
        for size in (64, 512):
            print(row(name, size, peers), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
