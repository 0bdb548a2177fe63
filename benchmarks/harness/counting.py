"""What a GPU would be asked to do, counted on any device."""

from collections import Counter
from contextlib import ExitStack
from unittest import mock

import torch
from torch import distributed
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from noisebatch.tensors import device

READS = {"_local_scalar_dense", "nonzero", "_unique2", "masked_select", "equal"}


def as_on_a_gpu():
    """Take the branches that are meant for an accelerator."""
    return mock.patch.object(device, "HOSTS", set())


class Counts(TorchDispatchMode):
    """Call `next_step` between steps.

    Attributes:
        operations: those that are no views, by name.
        waits: reads of a number that was computed from the `weights` in the current step.
        collectives: those called from Python, and so not DDP's buckets.
    """

    def __init__(self, weights=()):
        super().__init__()
        self._steps, self._undo = 0, ExitStack()
        self._made_in = {_address(each): -1 for each in weights}
        self.operations, self.waits, self.collectives = Counter(), [], []

    def next_step(self):
        self._steps += 1
        self.operations, self.waits, self.collectives = Counter(), [], []

    def __enter__(self):
        for name in ("tolist", "cpu", "numpy"):  # a CPU tensor dispatches nothing for these
            self._spy(torch.Tensor, name, self._read)
        for name in ("all_reduce", "broadcast", "all_gather", "all_gather_object", "barrier"):
            self._spy(distributed, name, lambda name, *_: self.collectives.append(name))
        return super().__enter__()

    def __exit__(self, *error):
        self._undo.close()
        return super().__exit__(*error)

    def _spy(self, owner, name, note):
        original = getattr(owner, name)

        def call(*args, **kwargs):
            note(name, *args[:1])
            return original(*args, **kwargs)

        self._undo.enter_context(mock.patch.object(owner, name, call))

    def _read(self, name, tensor):
        if self._made_in.get(_address(tensor)) == self._steps:
            self.waits.append(name)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name, result = func.overloadpacket.__name__, func(*args, **(kwargs or {}))
        if name in READS:
            self._read(name, args[0])
        if not (func.is_view or name == "_unsafe_view" or func.namespace == "profiler"):
            self.operations[name] += 1
            on_device = any(address in self._made_in for address in _addresses((args, kwargs)))
            for address in _addresses(result):
                if on_device:
                    self._made_in[address] = self._steps
                elif not func._schema.is_mutable:  # the memory has a new owner
                    self._made_in.pop(address, None)
        return result


def _address(tensor):
    return tensor.untyped_storage().data_ptr() if tensor.layout is torch.strided else None


def _addresses(values):
    return filter(None, (_address(each) for each in tree_leaves(values) if torch.is_tensor(each)))
