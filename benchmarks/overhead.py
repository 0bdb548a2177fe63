"""What a measured step costs, as a multiple of a plain one, beside two other ways to measure.

    python benchmarks/overhead.py [--no-peers] [--batch=N] [MODEL ...]

A step is forward, backward and momentum SGD. All sides take turns, to meet the same machine,
and each figure is the median of its rounds. Memory is the peak of all tensors.
"""

import copy
import itertools
import statistics
import sys
import time
import warnings
from functools import partial

import timm
import torch
import transformers
from harness import zoo
from opacus.grad_sample import GradSampleModuleFastGradientClipping
from torch import nn

from noisebatch import measure_noise
from noisebatch.data.spec import DataSpec
from noisebatch.models.cnn import CNN
from noisebatch.models.mlp import MLP
from noisebatch.models.resnet import ResNet
from noisebatch.models.transformer import Transformer
from noisebatch.noise.calibration import FIRST_CHECKS
from noisebatch.training.host import keep_freed_memory

MICRO_BATCH, BATCHES, SECONDS = 16, (32, 128), 3
IMAGES, TEXT = DataSpec("image", [3, 32, 32], 10), DataSpec("text", [64], 96)


def built_in(kind):
    if kind is Transformer:
        draw = zoo.text(zoo.Size(0, 64, 96, 0), True, "inputs")
        return zoo.Job(zoo.Loss(kind(TEXT), nn.Module.__call__), draw)
    return zoo.Job(zoo.Loss(kind(IMAGES), nn.Module.__call__), zoo.signals(3, 32, 32))


def distilgpt2():
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    return zoo.Job(zoo.Loss(model), zoo.text(zoo.Size(0, 32, 50257, 0), True))


def resnet18():
    return zoo.image_model(timm.create_model("resnet18.a1_in1k", True), zoo.Size(0, 0, 0, 224))


STOCK = {name: partial(make, zoo.SMALL) for name, make in zoo.ZOO.items()}
OWN = {f"own_{k.__name__.lower()}": partial(built_in, k) for k in (MLP, CNN, ResNet, Transformer)}
PRETRAINED = {"distilgpt2": distilgpt2, "resnet18": resnet18}


def plain(model):
    return lambda batch: model(batch).backward()


def measured(model):
    return lambda batch: measure_noise(model, lambda loss, _: loss, batch, None, MICRO_BATCH)


def textbook(model):
    """A pass for each micro-batch, whose gradients are flattened and stacked."""
    parameters = [p for p in model.parameters() if p.requires_grad]

    def backward(batch):
        rows = []
        for piece in zip(*(tensor.split(MICRO_BATCH) for tensor in batch.values()), strict=True):
            loss = model(dict(zip(batch, piece, strict=True)))
            parts = torch.autograd.grad(loss, parameters, materialize_grads=True)
            rows.append(torch.cat([part.reshape(-1) for part in parts]))
        stacked = torch.stack(rows)
        mean = stacked.mean(0)
        (stacked - mean).square().sum(1).mean().item()
        for p, part in zip(parameters, mean.split([p.numel() for p in parameters]), strict=True):
            p.grad = part.view(p.shape)

    return backward


def opacus(model):
    """Per-example norms in its fastest mode, ghost clipping, without the clipping pass."""
    for layer in model.modules():
        if isinstance(layer, nn.ReLU):
            layer.inplace = False  # its hooks forbid that
        if isinstance(layer, nn.Embedding):  # and cannot read expanded positions
            layer.register_forward_pre_hook(lambda _, ids: (ids[0].contiguous(), *ids[1:]))
    wrapped = GradSampleModuleFastGradientClipping(model, use_ghost_clipping=True)

    def backward(batch):
        wrapped.zero_grad()
        wrapped(batch).backward()
        wrapped.get_norm_sample().square().sum().item()

    return backward


class Step:
    def __init__(self, model, make_backward):
        self.model = copy.deepcopy(model)
        self.backward = make_backward(self.model)
        self.trained = [p for p in self.model.parameters() if p.requires_grad]
        self.optimizer = torch.optim.SGD(self.trained, 1e-6, momentum=0.9)

    def __call__(self, batch):
        """Returns the seconds that it took."""
        start = time.perf_counter()
        self.backward(batch)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return time.perf_counter() - start

    def peak_bytes(self, batch):
        with torch.autograd.profiler.profile(profile_memory=True) as profile:
            self(batch)
        events = [e for e in profile.kineto_results.events() if e.name() == "[memory]"]
        changes = [event.nbytes() for event in sorted(events, key=lambda e: e.start_ns())]
        held = [*self.model.parameters(), *self.trained, *batch.values()]
        return sum(each.nbytes for each in held) + max(itertools.accumulate(changes))


def ratio(step, baseline, batches, seconds):
    """The median of the step over the baseline, and the baseline's seconds."""
    rounds, end = [], time.perf_counter() + seconds
    while len(rounds) < (5 if seconds else 2) or time.perf_counter() < end:
        batch = batches[len(rounds) % len(batches)]
        order = (baseline, step) if len(rounds) % 2 else (step, baseline)
        took = {each: each(batch) for each in order}
        rounds.append((took[step] / took[baseline], took[baseline]))
    return map(statistics.median, zip(*rounds, strict=True))


def peer_cell(model, make_backward, baseline, batches):
    try:
        step = Step(model, make_backward)
        step({key: tensor[:MICRO_BATCH] for key, tensor in batches[0].items()})
        return f"{next(ratio(step, baseline, batches, 0)):.2f}"
    except Exception as error:  # a peer may refuse a model, or fail on it, in any way
        print(f"{make_backward.__name__}: {error!r:.100}", file=sys.stderr)
        return "fails"


def row(name, make, size, peers):
    torch.manual_seed(0)
    model, draw = make()
    batches, baseline, ours = (
        [draw(size) for _ in range(3)],
        Step(model, plain),
        Step(model, measured),
    )
    for _ in range(FIRST_CHECKS * (name not in PRETRAINED)):  # to the steady rhythm of its checks
        ours(draw(2))
    for step in (baseline, ours):
        step(batches[0])
    memory = ours.peak_bytes(batches[1]) / baseline.peak_bytes(batches[1])
    cost, seconds = ratio(ours, baseline, batches, SECONDS)
    cells = [name, size, f"{1e3 * seconds:.0f}", f"{cost:.2f}", f"{memory:.2f}"]
    cells += [peer_cell(model, peer, baseline, batches) for peer in peers]
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)
    return cost


def main(*arguments):
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    keep_freed_memory()  # it speeds up every side
    peers = [] if "--no-peers" in arguments else [textbook, opacus]
    asked = [int(each.partition("=")[2]) for each in arguments if each.startswith("--batch=")]
    named = [each for each in arguments if not each.startswith("--")]
    print("| Model | Batch | Plain, ms | noisebatch | Memory | Textbook | Opacus |")
    print("|---" * 7 + "|")
    for models, sizes in ((STOCK, BATCHES), (PRETRAINED, (32,)), (OWN, (64, 512))):
        costs = [
            row(name, make, size, peers)
            for name, make in models.items()
            if name in named or not named
            for size in asked or sizes
        ]
        if costs:
            print(f"| Geometric mean | | | {statistics.geometric_mean(costs):.2f} | | | |")


if __name__ == "__main__":
    main(*sys.argv[1:])
