"""What the meter needs to know of a model, gathered once."""

from collections.abc import Collection, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from noisebatch.errors import InputError
from noisebatch.noise.engines.origins import Form, Origin
from noisebatch.tensors.private import BatchNorm, is_compiled, own_buffers, own_parameters
from noisebatch.tensors.ranks import is_sharded


def uses_batch_statistics(layer: nn.Module) -> bool:
    return isinstance(layer, BatchNorm) and (layer.training or layer.running_mean is None)


def couples_examples(model: nn.Module) -> bool:
    """Whether the model normalises over its batch."""
    return any(map(uses_batch_statistics, model.modules()))


def trained_parameters(model: nn.Module, among: Collection[Tensor] | None) -> list[Tensor]:
    return [p for p in (model.parameters() if among is None else among) if p.requires_grad]


class Inventory:
    """A model's trained parameters, and what else bears on how it can be measured.

    Attributes:
        names: of the trained parameters, in the model's order.
        origins: those parameters and the model's constants, by `id`.
        gathered: for FSDP's sharded parameters, the whole ones that get each rank's own gradient.
    """

    def __init__(self, model: nn.Module, trained: Sequence[Tensor]) -> None:
        self._trained, wanted, modules = list(trained), set(trained), list(model.modules())
        self.names: dict[Tensor, str] = {p: n for n, p in model.named_parameters() if p in wanted}
        if not self.names:
            raise InputError("the model has no parameter that requires a gradient")
        self.parameters = list(self.names)
        self.is_compiled = any(map(is_compiled, modules))
        self.is_sharded = any(map(is_sharded, self.parameters))
        self.gathered: dict[Tensor, Tensor] = {}
        self._norms = [each for each in modules if isinstance(each, BatchNorm)]
        values = (
            value
            for module in modules
            for table in (own_parameters(module), own_buffers(module), vars(module))
            for held in table.values()
            for value in (held.values() if type(held) is dict else [held])
        )
        self._constants = [t for t in values if isinstance(t, Tensor) and not t.requires_grad]
        self.origins: dict[int, Origin | None] = dict.fromkeys(map(id, self._constants))
        self.origins |= {id(p): Origin(p, Form.WHOLE) for p in self.parameters}

    def __getstate__(self) -> dict[str, Any]:
        """A copy serves no model, since an `id` means nothing elsewhere."""
        return {"_trained": [], "names": {}, "parameters": []}

    def serves(self, trained: Sequence[Tensor]) -> bool:
        return list(map(id, trained)) == list(map(id, self._trained)) and bool(trained)

    @property
    def has_batch_statistics(self) -> bool:
        return any(map(uses_batch_statistics, self._norms))

    @property
    def is_gathered(self) -> bool:
        return all(p in self.gathered for p in self.parameters if is_sharded(p))

    def await_gathering(self, model: nn.Module, undo: ExitStack) -> None:
        """Until `undo` closes, fill `gathered` as FSDP gathers each parameter."""
        for unit in (each for each in model.modules() if hasattr(each, "unshard")):
            places = [
                (own_parameters(module), name, parameter)
                for module in unit.modules()
                for name, parameter in own_parameters(module).items()
                if parameter in self.names and parameter not in self.gathered
            ]
            look = torch.compiler.disable(partial(self._look, places))
            undo.enter_context(unit.register_forward_pre_hook(look))

    def _look(self, places: list[Any], *_: Any) -> None:
        for table, name, sharded in places:
            if sharded not in self.gathered and (whole := table[name]) is not sharded:
                self.gathered[sharded] = whole
