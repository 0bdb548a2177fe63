"""The data, the model and the learner that a run's settings describe."""

from dataclasses import fields
from typing import Any

from torch import nn

from noisebatch.config import schema
from noisebatch.config.build import Settings, blaming, build, build_own, factory
from noisebatch.data import custom
from noisebatch.data.images import Augmentation
from noisebatch.data.module import ResizableData
from noisebatch.data.splits import Holdout, Splits
from noisebatch.errors import InputError
from noisebatch.spec import DataSpec
from noisebatch.training.budget import Budget
from noisebatch.training.learner import Learner
from noisebatch.training.task import build_task


def _pick(node: Settings, kind: Any) -> Settings:
    return {field.name: node[field.name] for field in fields(kind) if field.name in node}


def build_data(settings: Settings) -> ResizableData:
    node = settings["data"]
    holdout = _pick(node, Holdout)
    if node["name"] == "custom":
        return ResizableData(_own_splits(node, Holdout(**holdout)), settings["seed"])
    augmentation = _pick(node, Augmentation)
    splits = build(settings, "data", Holdout(**holdout), skip=holdout | augmentation)
    return ResizableData(splits, settings["seed"], Augmentation(**augmentation))


def _own_splits(node: Settings, holdout: Holdout) -> Splits:
    ours = _pick(node, schema.OwnData).keys() - {"_target_"}
    train = build_own(node, "data", skip=ours if node["path"] is None else ours - {"path"})
    val, test = (node[key] and build_own(node[key], f"data.{key}") for key in ("val", "test"))
    options = {key: node[key] for key in ("task", "num_classes", "stream_holdout", "workers")}
    with blaming(f"data._target_={node['_target_']}"):
        return custom.load(holdout, train, val, test, **options)


def build_model(settings: Settings, spec: DataSpec) -> nn.Module:
    node = settings["model"]
    model = build_own(node, "model") if node["name"] == "custom" else build(settings, "model", spec)
    if not isinstance(model, nn.Module):
        raise InputError(f"model._target_: {node['_target_']} is not a torch.nn.Module")
    return model


def build_learner(settings: Settings, data: ResizableData) -> Learner:
    spec = data.splits.spec
    model = build_model(settings, spec)
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise InputError("model._target_: the model has no parameter to train")
    if any(map(nn.parameter.is_lazy, model.parameters())):
        with blaming("the model does not fit the data"):
            model(next(data.whole(data.splits.train, 2, next(model.parameters()))).inputs)
    budget = Budget.of(settings["budget"], data.population)
    data.limit = budget.samples
    schedule, optimizer = build(settings, "schedule"), settings["optimizer"]
    return Learner(
        model,
        build_task(settings, spec),
        data,
        budget,
        make_optimizer=factory(optimizer, "optimizer", skip=["clip"]),
        rate_at=lambda share: optimizer["lr"] * schedule(share),
        clip=optimizer["clip"],
    )
