"""What a measured step costs, as a multiple of a plain one, beside two other ways to measure.

    python benchmarks/overhead.py [--device=cuda] [--no-peers] [--batch=N] [MODEL ...]

A step is forward, backward and momentum SGD. All sides take turns, to meet the same machine,
and each figure is the median of its rounds. Memory is the peak of all tensors. A GPU runs
under bf16 autocast, and takes models of full size, with random weights, at batches that fill it.
"""

import copy
import itertools
import statistics
import sys
import time
import warnings
from contextlib import nullcontext
from functools import partial

import timm
import torch
import torchvision
import transformers
from harness import zoo
from harness.options import options
from torch import nn

from noisebatch import measure_noise
from noisebatch.data.spec import DataSpec
from noisebatch.models.cnn import CNN
from noisebatch.models.mlp import MLP
from noisebatch.models.resnet import ResNet
from noisebatch.models.transformer import Transformer
from noisebatch.noise.calibration import FIRST_CHECKS
from noisebatch.tensors.device import synchronize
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


def full_gpt2():
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(use_cache=False))
    return zoo.Job(zoo.Loss(model), zoo.text(zoo.Size(0, 512, 50257, 0), True))


def resnet50():
    model = torchvision.models.resnet50().to(memory_format=torch.channels_last)
    return zoo.image_model(model, zoo.Size(0, 0, 0, 224))


STOCK = {name: partial(make, zoo.SMALL) for name, make in zoo.ZOO.items()}
OWN = {f"own_{k.__name__.lower()}": partial(built_in, k) for k in (MLP, CNN, ResNet, Transformer)}
PRETRAINED = {"distilgpt2": distilgpt2, "resnet18": resnet18}
GROUPS = {  # each with its batches
    "cpu": [(STOCK, BATCHES), (PRETRAINED, (32,)), (OWN, (64, 512))],
    "cuda": [({"full_gpt2": full_gpt2}, (64, 128)), ({"resnet50": resnet50}, (256, 512))],
}
GROUPS["cuda"].append((OWN, (64, 4096)))


def on(device, batch):
    """A GPU takes images with their channels last."""
    layouts = {4: torch.channels_last} if device == "cuda" else {}
    return {
        key: each.to(device, memory_format=layouts.get(each.ndim, torch.preserve_format))
        for key, each in batch.items()
    }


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
    from opacus.grad_sample import GradSampleModuleFastGradientClipping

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
    def __init__(self, model, make_backward, device):
        self.model, self.device = copy.deepcopy(model).to(device), device
        self.backward = make_backward(self.model)
        self.trained = [p for p in self.model.parameters() if p.requires_grad]
        self.optimizer = torch.optim.SGD(self.trained, 1e-6, momentum=0.9)

    def __call__(self, batch):
        """Returns the seconds that it took."""
        synchronize(torch.device(self.device))
        start = time.perf_counter()
        with torch.autocast("cuda", torch.bfloat16) if self.device == "cuda" else nullcontext():
            self.backward(batch)
        self.optimizer.step()
        self.optimizer.zero_grad()
        synchronize(torch.device(self.device))
        return time.perf_counter() - start

    def peak_bytes(self, batch):
        held = sum(
            each.nbytes for each in (*self.model.parameters(), *self.trained, *batch.values())
        )
        if self.device == "cuda":
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            self(batch)
            return held + torch.cuda.max_memory_allocated() - before
        with torch.autograd.profiler.profile(profile_memory=True) as profile:
            self(batch)
        events = [e for e in profile.kineto_results.events() if e.name() == "[memory]"]
        changes = [event.nbytes() for event in sorted(events, key=lambda e: e.start_ns())]
        return held + max(itertools.accumulate(changes))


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
        step = Step(model, make_backward, baseline.device)
        step({key: tensor[:MICRO_BATCH] for key, tensor in batches[0].items()})
        return f"{next(ratio(step, baseline, batches, 0)):.2f}"
    except Exception as error:  # a peer may refuse a model, or fail on it, in any way
        print(f"{make_backward.__name__}: {error!r:.100}", file=sys.stderr)
        return "fails"


def row(name, make, size, peers, device):
    torch.manual_seed(0)
    model, draw = make()
    batches = [on(device, draw(size)) for _ in range(3)]
    baseline, ours = Step(model, plain, device), Step(model, measured, device)
    for _ in range(FIRST_CHECKS * (name not in PRETRAINED)):  # to the steady rhythm of its checks
        ours(on(device, draw(2)))
    for step in (baseline, ours):
        step(batches[0])
    memory = ours.peak_bytes(batches[1]) / baseline.peak_bytes(batches[1])
    cost, seconds = ratio(ours, baseline, batches, SECONDS)
    cells = [name, size, f"{1e3 * seconds:.{int(seconds < 0.01)}f}", f"{cost:.2f}", f"{memory:.2f}"]
    cells += [peer_cell(model, peer, baseline, batches) for peer in peers]
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)
    return cost


def main(asked):
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    keep_freed_memory()  # it speeds up every side
    peers = [] if asked.no_peers else [textbook, opacus]
    print("| Model | Batch | Plain, ms | noisebatch | Memory | Textbook | Opacus |")
    print("|---" * 7 + "|")
    for models, sizes in GROUPS[asked.device]:
        costs = [
            row(name, make, size, peers, asked.device)
            for name, make in models.items()
            if name in asked.names or not asked.names
            for size in ([asked.batch] if asked.batch else sizes)
        ]
        if costs:
            print(f"| Geometric mean | | | {statistics.geometric_mean(costs):.2f} | | | |")


if __name__ == "__main__":
    main(options(__doc__, no_peers=False, batch=0))
