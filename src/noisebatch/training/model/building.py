"""The network that a run's settings describe."""

import inspect
from collections.abc import Mapping
from typing import Any, cast

import torch
from torch import nn

from noisebatch.config.build import Settings, build, build_custom
from noisebatch.data.spec import DataSpec
from noisebatch.errors import InputError
from noisebatch.tensors.device import host_memory

COPIES_OF_THE_WEIGHTS = 3  # with their gradient and their momentum


def build_model(settings: Settings, spec: DataSpec, blank: bool = False) -> nn.Module:
    """With `blank`, the weights do not matter, so none are downloaded."""
    node = settings["model"]
    if node["name"] != "custom":
        more: Settings = {"pretrained": False} if blank and node["name"] == "timm" else {}
        return cast(nn.Module, build(settings, "model", spec, **more))
    model = build_custom(node, "model")
    if not isinstance(model, nn.Module):
        raise InputError(f"model._target_: {node['_target_']} is not a torch.nn.Module")
    if spec.by_keyword:
        model.register_forward_pre_hook(_as_keywords, with_kwargs=True, prepend=True)
    return model


def _as_keywords(model: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """Spread a dict of inputs over the arguments of `forward`, if it has those."""
    if len(args) != 1 or not isinstance(args[0], Mapping):
        return args, kwargs
    try:
        inspect.signature(model.forward).bind(**args[0])
    except TypeError:
        return args, kwargs
    return (), {**args[0], **kwargs}


def check_model_size(settings: Settings, spec: DataSpec) -> None:
    """Refuse a built-in model that cannot fit. Linux would grant the memory, then kill the run."""
    if settings["model"]["name"] in ("custom", "timm"):
        return
    with torch.device("meta"):
        weights = sum(parameter.numel() for parameter in build_model(settings, spec).parameters())
    needed = COPIES_OF_THE_WEIGHTS * weights * torch.float32.itemsize
    if needed > host_memory():
        raise InputError(
            f"model={settings['model']['name']}: training {weights:,} weights needs "
            f"{needed / 1e9:,.0f} GB, more than there is; make the model or its inputs smaller"
        )
