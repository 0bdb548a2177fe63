"""What a GPU would be asked to do, counted on any device."""

from collections import Counter
from contextlib import ExitStack
from unittest import mock

import torch
from torch import distributed
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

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
        self._made_in = WeakIdKeyDictionary()
        self._note(list(weights), -1)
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
        if self._steps in map(self._made_in.get, _storages(tensor)):
            self.waits.append(name)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name, result = func.overloadpacket.__name__, func(*args, **(kwargs or {}))
        if name in READS:
            self._read(name, args[0])
        if not (func.is_view or name == "_unsafe_view" or func.namespace == "profiler"):
            self.operations[name] += 1
            if any(each in self._made_in for each in _storages((args, kwargs))):
                self._note(result, self._steps)
        return result

    def _note(self, values, step):
        for storage in _storages(values):
            self._made_in[storage] = step


def _storages(values):
    tensors = filter(torch.is_tensor, tree_leaves(values))
    return [each.untyped_storage() for each in tensors if each.layout is torch.strided]
