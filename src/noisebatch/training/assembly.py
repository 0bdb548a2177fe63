"""The data, the model and the learner that a run's settings describe."""

import re
from dataclasses import fields, replace
from typing import Any

import torch
from torch import nn

from noisebatch.config import schema
from noisebatch.config.build import Settings, blaming, build, build_own, factory
from noisebatch.control.base import Controller
from noisebatch.data import custom
from noisebatch.data.images import Augmentation
from noisebatch.data.module import ResizableData
from noisebatch.data.splits import Holdout, Splits
from noisebatch.errors import InputError
from noisebatch.models.linear import Linear
from noisebatch.optim.base import Batches, FirstHalf
from noisebatch.order import Order
from noisebatch.ranks import ALONE, Ranks
from noisebatch.spec import DataSpec
from noisebatch.training.budget import Budget, Spent
from noisebatch.training.convex import convex_problem
from noisebatch.training.host import total_memory
from noisebatch.training.learner import Learner
from noisebatch.training.rate import Rate
from noisebatch.training.task import build_task

COPIES_OF_THE_WEIGHTS = 3  # with their gradient and their momentum


def _pick(node: Settings, kind: Any) -> Settings:
    return {field.name: node[field.name] for field in fields(kind) if field.name in node}


def build_data(settings: Settings, ranks: Ranks = ALONE) -> ResizableData:
    node = settings["data"]
    holdout = _pick(node, Holdout)
    if node["name"] == "custom":
        return ResizableData(_own_splits(node, Holdout(**holdout)), settings["seed"], ranks=ranks)
    augmentation = _pick(node, Augmentation)
    splits = build(settings, "data", Holdout(**holdout), skip=holdout | augmentation)
    return ResizableData(splits, settings["seed"], Augmentation(**augmentation), ranks)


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


def _check_model_size(settings: Settings, spec: DataSpec) -> None:
    """Linux grants more memory than it has, and would kill the run with no message."""
    with torch.device("meta"):
        weights = sum(parameter.numel() for parameter in build_model(settings, spec).parameters())
    needed = COPIES_OF_THE_WEIGHTS * weights * torch.float32.itemsize
    if needed > total_memory(torch.device("cpu")):
        raise InputError(
            f"model={settings['model']['name']}: training {weights:,} weights needs "
            f"{needed / 1e9:,.0f} GB, more than there is; make the model or its inputs smaller"
        )


def build_controller(settings: Settings, population: int | None) -> Controller:
    """Its sizes are cut to the data's. An optimizer that takes whole batches gets all of it."""
    micro_batch = settings["noise"]["micro_batch"]
    controller: Controller = build(settings, "controller", micro_batch=micro_batch)
    kind, name = factory(settings["optimizer"], "optimizer").func, settings["optimizer"]["name"]
    if population is None:
        if kind.finite_sum:
            raise InputError(
                f"optimizer={name} goes over all examples, and a stream has no end; use "
                "optimizer=sgd, or a Dataset with a length"
            )
        return controller
    if kind.whole_batch:
        if controller.adapts:
            raise InputError(
                f"optimizer={name} takes all examples at every step, which leaves nothing for "
                f"controller={settings['controller']['name']} to choose; use controller=fixed"
            )
        controller = replace(controller, batch_size=population)
    sizes: Settings = {key: min(getattr(controller, key), population) for key in controller.SIZES}
    return replace(controller, **sizes)


def build_optimizer(settings: Settings, model: nn.Module, batches: Batches) -> FirstHalf:
    node = settings["optimizer"]
    make = factory(node, "optimizer", skip=["clip", "average"])
    if make.func.needs_closure and settings["device"]["precision"] in ("16", "16-mixed"):
        raise InputError(
            f"optimizer={node['name']} cannot work under a loss scale; use "
            "device.precision=bf16-mixed"
        )
    groups: dict[bool, Settings] = {}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            is_bias = "bias" in re.split(r"[._]", name)
            penalty = {key: 0.0 if is_bias else size for key, size in settings["penalty"].items()}
            groups.setdefault(is_bias, {"params": [], **penalty})["params"].append(parameter)
    if not groups:
        raise InputError("model._target_: the model has no parameter to train")
    options = make.keywords | {"lr": node["lr"] or 0.0}  # every step sets it
    optimizer: FirstHalf = make.func.for_run(list(groups.values()), batches, **options)
    return optimizer


def build_learner(
    settings: Settings, data: ResizableData, controller: Controller
) -> tuple[Learner, Controller]:
    """Also returns the controller, within the bounds that the optimizer needs."""
    spec, node = data.splits.spec, settings["optimizer"]
    if settings["model"]["name"] != "custom":
        _check_model_size(settings, spec)
    model = build_model(settings, spec)
    if any(map(nn.parameter.is_lazy, model.parameters())):
        with blaming("the model does not fit the data"):
            model(data.sample(2, next(model.parameters())).inputs)
    if settings["device"]["precision"] in ("64", "64-true"):
        model.double()  # before Lightning does, so that the optimizer knows the weights' size
    batches = Batches(data.population, *controller.bounds, controller.micro_batch, data.ranks.count)
    optimizer = build_optimizer(settings, model, batches)
    if (block := optimizer.block_size) > 1:
        data.order = Order(data.order.size, data.seed, block)
        two_blocks = min(2 * block, controller.max_batch)
        controller = replace(controller, min_batch=max(controller.min_batch, two_blocks))

    problem = None
    if isinstance(model, Linear) and settings["loss"]["_target_"] is None:
        problem = convex_problem(model, data, **settings["penalty"])
    if node["lr"] is None and problem is None:
        raise InputError(
            "optimizer.lr must be set: it follows from the data only for model=linear with its "
            "usual loss"
        )
    budget = Budget.of(settings["budget"], data.population)
    data.limit, data.micro_batch = budget.samples, controller.micro_batch
    smallest = controller.bounds[0]
    rate = Rate(node["lr"], build(settings, "schedule"), budget, optimizer, problem, smallest)
    rate(Spent(), smallest)  # a schedule that lacks a constant says so now
    task = build_task(settings, spec, model.loss if isinstance(model, Linear) else None, data.ranks)
    average = node.get("average", False)
    return Learner(model, task, data, optimizer, rate, node["clip"], average), controller
