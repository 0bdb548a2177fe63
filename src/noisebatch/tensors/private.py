"""Every private name of torch that noisebatch uses, and a check that they still work."""

import sys
import types
from collections.abc import Callable
from functools import cache
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode

from noisebatch.errors import NoisebatchError

BatchNorm = nn.modules.batchnorm._BatchNorm
divide_each_, norm_of_each = torch._foreach_div_, torch._foreach_norm
multiply_each_, times_each = torch._foreach_mul_, torch._foreach_mul
copy_each_, subtract_each = torch._foreach_copy_, torch._foreach_sub
unintercepted = torch._C.DisableTorchFunction
# A module's own, as the live tables that its `forward` reads.
own_parameters, own_buffers = attrgetter("_parameters"), attrgetter("_buffers")
view_base = attrgetter("_base")
times_changed = attrgetter("_version")
# The shape, type and device of each gradient that a node of the graph takes.
gradient_forms = attrgetter("_input_metadata")
_BATCH_NORMS = ("NativeBatchNormBackward0", "CudnnBatchNormBackward0")
grouped_mm = getattr(torch, "_grouped_mm", None)


def replace_buffers(module: nn.Module, buffers: dict[str, Any]) -> None:
    vars(module)["_buffers"] = buffers


def compiler_is_loaded() -> bool:
    return "torch._dynamo" in sys.modules


def is_compiled(module: nn.Module) -> bool:
    """Whether `torch.compile` has wrapped the module or one of its methods."""
    wrapped = any(
        hasattr(value, "_torchdynamo_orig_callable")
        for value in (*vars(module).values(), vars(type(module)).get("forward"))
        if isinstance(value, types.FunctionType)
    )
    return wrapped or "_orig_mod" in module._modules


def is_within_compiled() -> bool:
    """Whether the caller is being compiled, or is called by code that is."""
    return torch.compiler.is_compiling() or bool(
        torch._C._dynamo.eval_frame.get_eval_frame_callback()
    )


class Mode(TorchFunctionMode):
    """It may be closed before modes that were opened after it."""

    def __exit__(self, *_: object) -> None:
        later = list(iter(torch._C._pop_torch_function_stack, self))
        for mode in reversed(later):
            torch._C._push_on_torch_function_stack(mode)


def steps_taken(scheduler: Any) -> int:
    """A chain of schedulers keeps no count of its own."""
    is_chain = isinstance(scheduler, torch.optim.lr_scheduler.ChainedScheduler)
    return steps_taken(scheduler._schedulers[0]) if is_chain else int(scheduler.last_epoch)


def is_transformed() -> bool:
    """Whether `torch.func` or forward-mode differentiation is at work."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


dispatch_depth = torch._C._len_torch_dispatch_stack


def selective_caches() -> list[dict[Any, Any]]:
    """What the selective checkpoints now at work have saved. A recomputation uses it up."""
    modes = map(torch._C._get_dispatch_stack_at, range(dispatch_depth()))
    return [mode.storage for mode in modes if type(mode).__name__ == "_CachingTorchDispatchMode"]


def active_ddp() -> nn.parallel.DistributedDataParallel | None:
    """The wrapper whose forward pass is under way."""
    return nn.parallel.DistributedDataParallel._get_active_ddp_module()  # type: ignore[no-any-return]


@cache
def body_of(function: Any) -> Callable[..., Any]:
    """One of torch's Python functions, without the handover to modes with which it begins."""
    names = [name for name in function.__globals__ if name.startswith("has_torch_function")]
    scope = function.__globals__ | dict.fromkeys(names, lambda *_: False)
    body = types.FunctionType(function.__code__, scope, None, function.__defaults__)
    body.__kwdefaults__ = function.__kwdefaults__
    return body


def kept_statistics(output: Tensor) -> list[Any] | None:
    """A norm's mean and inverse deviation, where autograd holds them as plain tensors."""
    node: Any = output.grad_fn
    name = node and node.name()
    is_batch_norm = name in _BATCH_NORMS and node._saved_training
    if not (is_batch_norm or name == "NativeLayerNormBackward0"):
        return None
    saved = (node._raw_saved_result1, node._raw_saved_result2)
    kept = [getattr(each, "data", None) for each in saved]
    # Saved-tensor hooks may have packed them into anything.
    plain = all(getattr(each, "unpack_hook", True) is None for each in saved)
    return kept if plain and all(isinstance(each, Tensor) for each in kept) else None


@cache
def check_private_names() -> None:
    """Raise unless this torch has them all. A renamed one could otherwise give wrong readings."""
    try:
        layer, marker = nn.Linear(1, 1, device="meta"), torch.empty(0)
        own_parameters(layer)["bias"] = marker
        replace_buffers(layer, own_buffers(layer) | {"extra": marker})
        with torch.inference_mode(False), torch.enable_grad():
            node: Any = torch.ones(3, requires_grad=True).neg().grad_fn
        sound = list(gradient_forms(node)[0].shape) == [3] and node(torch.ones(3)).sum() == -3
        if sound and layer.bias is layer.extra is marker:
            is_transformed()
            return
    except AttributeError, TypeError:
        pass
    raise NoisebatchError(
        f"noisebatch cannot measure with torch {torch.__version__}, whose internals have changed; "
        "upgrade noisebatch, or use an earlier torch"
    )
