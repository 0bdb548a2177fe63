"""The learner that a run's settings describe."""

import re
from dataclasses import replace
from typing import Any, cast

from torch import nn

from noisebatch.config.build import Settings, as_input_error, build, factory
from noisebatch.control import BoundedController, Controller, CostController, Decider, Job
from noisebatch.control.auto import FEWEST_STEPS
from noisebatch.control.coupling import takes_normalized_steps
from noisebatch.data.images.pixels import Augmentation
from noisebatch.data.module import ResizableData
from noisebatch.data.preparation import first_examples
from noisebatch.data.splits import Splits
from noisebatch.errors import InputError
from noisebatch.models.linear import Linear
from noisebatch.noise.inventory import couples_examples
from noisebatch.noise.meter import NoiseMeter
from noisebatch.optim.base import Batches, GradientOptimizer
from noisebatch.tensors.ranks import ALONE, Ranks
from noisebatch.training.budget import Budget, Spent
from noisebatch.training.learner import Learner
from noisebatch.training.model.building import build_model, check_model_size
from noisebatch.training.model.modes import set_modes
from noisebatch.training.model.warm_start import EarlierRun
from noisebatch.training.rates.convex import convex_problem
from noisebatch.training.rates.rate import Rate
from noisebatch.training.reading import fields_in
from noisebatch.training.resizer import BatchResizer
from noisebatch.training.task import build_task

COMPILED_EVERY = 16  # a measured step runs uncompiled


def build_controller(settings: Settings, population: int | None) -> Controller:
    """The controller, with no size above the data's, or with all of it for whole-batch steps."""
    micro_batch = settings["noise"]["micro_batch"]
    controller: Controller = build(settings, "controller", micro_batch=micro_batch)
    kind, name = factory(settings["optimizer"], "optimizer").func, settings["optimizer"]["name"]
    if not (isinstance(kind, type) and issubclass(kind, GradientOptimizer)):
        raise InputError("optimizer._target_ must be a noisebatch.optim.base.GradientOptimizer")
    samples = Budget.of(settings["budget"], population).samples
    if isinstance(controller, CostController) and samples:
        controller = controller.up_to(max(samples // FEWEST_STEPS, controller.min_batch))
    if population is None:
        if kind.finite_sum:
            raise InputError(
                f"optimizer={name} goes over all examples, and a stream has no end; use "
                "optimizer=sgd, or a Dataset with a length"
            )
        return controller
    if kind.whole_batch:
        if isinstance(controller, BoundedController):
            raise InputError(
                f"optimizer={name} takes all examples at every step, which leaves nothing for "
                f"controller={settings['controller']['name']} to choose; use controller=fixed"
            )
        controller = replace(controller, batch_size=population)
    return controller.up_to(population)


def build_optimizer(settings: Settings, model: nn.Module, batches: Batches) -> GradientOptimizer:
    node = settings["optimizer"]
    make = factory(node, "optimizer", skip=["clip", "average", "usual_lr"])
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
    options = make.keywords | {"lr": 0.0}  # every step sets it
    options |= {"weight_decay": 0.0} if node.get("weight_decay") == "budget" else {}
    options |= {"model": model} if make.func.takes_model else {}
    return cast(GradientOptimizer, make.func.for_run(list(groups.values()), batches, **options))


def model_to_train(settings: Settings, splits: Splits, earlier: EarlierRun | None) -> nn.Module:
    check_model_size(settings, splits.spec)
    model = build_model(settings, splits.spec, blank=earlier is not None)
    if any(map(nn.parameter.is_lazy, model.parameters())):
        with as_input_error("the model does not fit the data"):
            model(first_examples(splits, 2, next(model.parameters())).inputs)
    set_modes(model, settings["freeze"], settings["keep_modes"])
    if settings["device"]["precision"] in ("64", "64-true"):
        model.double()  # before Lightning does, so that the optimizer knows the weights' size
    if earlier is not None:
        earlier.load_into(model, splits.spec)
    return model


def _rate(settings: Settings, model: nn.Module, splits: Splits, optimizer: Any, least: int) -> Rate:
    node, problem = settings["optimizer"], None
    lr = node["usual_lr"] if node["lr"] == "auto" else node["lr"]  # until the pilots have run
    if isinstance(model, Linear) and settings["loss"]["_target_"] is None:
        problem = convex_problem(model, splits, **settings["penalty"])
    if lr is None and problem is None:
        raise InputError(
            "optimizer.lr must be set: it follows from the data only for model=linear with its "
            "usual loss"
        )
    budget = Budget.of(settings["budget"], splits.train.size)
    schedule, decays = build(settings, "schedule"), node.get("weight_decay") == "budget"
    rate = Rate(lr, schedule, budget, optimizer, problem, least, splits.train.size, decays)
    rate.apply(Spent(), least)  # a schedule that lacks a constant says so now
    return rate


def build_learner(
    settings: Settings, splits: Splits, model: nn.Module, ranks: Ranks = ALONE
) -> Learner:
    population, noise, node = splits.train.size, settings["noise"], settings["optimizer"]
    controller = build_controller(settings, population)
    batches = Batches(population, *controller.bounds, controller.micro_batch, ranks.count)
    optimizer = build_optimizer(settings, model, batches)
    if optimizer.block_size > 1 and isinstance(controller, BoundedController):
        two_blocks = min(2 * optimizer.block_size, controller.max_batch)
        controller = replace(controller, min_batch=max(controller.min_batch, two_blocks))
    rate = _rate(settings, model, splits, optimizer, controller.bounds[0])
    images = splits.spec.kind == "image"
    data = ResizableData(
        splits,
        settings["seed"],
        Augmentation(**fields_in(settings["data"], Augmentation)) if images else None,
        ranks,
        micro_batch=controller.micro_batch,
        block=optimizer.block_size,
        limit=rate.budget.samples,
        coupled=couples_examples(model),
    )
    is_compiled = settings["device"]["compile"]
    if is_compiled:
        model.compile()
    decider = Decider(controller, noise["every"] or (COMPILED_EVERY if is_compiled else None))
    decider.serve(Job(None, None, population, takes_normalized_steps(optimizer.defaults)))
    halve = controller.halves_small_batches
    meter = NoiseMeter(
        noise["micro_batch"], noise["engine"], noise["per_layer"], halve, suspicious=False
    )
    return Learner(
        model,
        build_task(settings, splits.spec, model.loss if isinstance(model, Linear) else None),
        BatchResizer(meter, decider, data),
        optimizer,
        rate,
        clip=node["clip"],
        average=node.get("average", False),
        chunk_size=settings["device"]["chunk_size"],
    )
