"""Which ranks share the gradient of someone's model."""

from collections.abc import Sequence

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from noisebatch.errors import InputError
from noisebatch.tensors.private import active_ddp
from noisebatch.tensors.ranks import ALONE, Ranks, is_sharded


def ddp_wrappers(model: nn.Module) -> list[DistributedDataParallel]:
    """Those at any depth or else, during a forward pass, the one around the model."""
    if not _is_distributed():
        return []
    inside = [each for each in model.modules() if isinstance(each, DistributedDataParallel)]
    return inside or ([around] if (around := active_ddp()) is not None else [])


def ranks_of(model: nn.Module, wrappers: Sequence[DistributedDataParallel]) -> Ranks:
    """The ranks whose mean the gradient will be, if these wrappers reduce it."""
    if _is_distributed() and any(map(is_sharded, model.parameters())):
        return Ranks.of(None)
    if not wrappers:
        return ALONE
    synced = {parameter for wrapper in wrappers for parameter in wrapper.parameters()}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and parameter not in synced:
            raise InputError(f"{name} is outside DistributedDataParallel; wrap the whole model")
    return Ranks.of(wrappers[0].process_group)


def is_first_process() -> bool:
    return not _is_distributed() or torch.distributed.get_rank() == 0


def _is_distributed() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()
