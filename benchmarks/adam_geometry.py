"""The noise scale in the plain geometry and in Adam's, along one of the benchmark's runs.

    python benchmarks/adam_geometry.py RUN_DIR ...

The run, which must have a fixed batch and AdamW, is repeated in a plain loop. With P Adam's
preconditioner 1 / (sqrt(v) + ε), the noise scale in its geometry is tr(PΣ) / GᵀPG.
"""

import sys
from pathlib import Path

import torch

from noisebatch.data.module import ResizableData
from noisebatch.data.preparation import prepare
from noisebatch.runs.folder import RunFolder
from noisebatch.training.model.building import build_model
from noisebatch.training.objective import Objective
from noisebatch.training.reading import build_splits
from noisebatch.training.task import build_task

PROBES, PROBE_BATCH, MICRO_BATCH = 40, 1024, 64


def flat(tensors):
    return torch.cat([tensor.flatten() for tensor in tensors])


def noise_scales(folder):
    settings = RunFolder(folder).read_config()
    splits, batch_size = build_splits(settings), settings["controller"]["batch_size"]
    data, fresh = ResizableData(splits, settings["seed"]), ResizableData(splits, 1)
    torch.manual_seed(0)
    model = build_model(settings, splits.spec)
    objective = Objective(model, build_task(settings, splits.spec).loss)
    weights, rate = objective.parameters, settings["optimizer"]["lr"]
    optimizer = torch.optim.AdamW(weights, rate)
    data.resize(batch_size)
    fresh.resize(MICRO_BATCH)
    steps, scales = settings["budget"]["samples"] // batch_size, []

    def gradient(source):
        objective.backward(prepare(source.draw().batch, splits.spec, weights[0]))
        return flat(weight.grad for weight in weights)

    for step in range(1, steps):
        progress = step / steps
        optimizer.param_groups[0]["lr"] = rate * min(progress / 0.05, (1 - progress) / 0.95)
        gradient(data)
        optimizer.step()
        if step % (steps // PROBES) == 0:
            gradients = torch.stack([gradient(fresh) for _ in range(PROBE_BATCH // MICRO_BATCH)])
            variance = MICRO_BATCH * gradients.var(0)
            signal = gradients.mean(0) ** 2 - variance / PROBE_BATCH
            adam = 1 / (flat(optimizer.state[w]["exp_avg_sq"] for w in weights).sqrt() + 1e-8)
            scales.append([signal @ p / (variance @ p) for p in (torch.ones_like(adam), adam)])
    return (1 / torch.tensor(scales).median(0).values).tolist()


if __name__ == "__main__":
    for path in map(Path, sys.argv[1:]):
        print(
            "{}: median noise scale {:.0f} plain, {:.0f} in Adam's geometry".format(
                path, *noise_scales(path)
            )
        )
