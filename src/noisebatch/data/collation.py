"""From a list of a user's examples to a batch."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.utils.data import default_collate

from noisebatch.data.batch import Batch
from noisebatch.data.spec import IGNORED
from noisebatch.errors import InputError, some_of
from noisebatch.tensors.nested import tensors_in

TARGET_KEYS = ("label", "labels", "target", "targets", "y")


@dataclass(frozen=True)
class Collator:
    """Stacks examples, which are pairs (input, target) or dicts.

    Attributes:
        function: the user's `collate_fn`, if any.
        target_key, ignore_keys: in a dict, every other entry is an input.
    """

    function: Callable[[list[Any]], Any] | None = None
    target_key: str | None = None
    ignore_keys: tuple[str, ...] = ()

    def __call__(self, examples: list[Any], ids: Tensor) -> Batch:
        stacked = self.stack(examples)
        if isinstance(stacked, Mapping):
            stacked = self._inputs_and_targets(stacked)
        if not isinstance(stacked, tuple | list) or len(stacked) != 2:
            raise InputError("data: each example must be a pair (input, target), or a dict")
        if any(tensor.shape[:1] != ids.shape for tensor in tensors_in(stacked)):
            raise InputError("data.collate_fn: each tensor's first axis must be the examples")
        return Batch(stacked[0], stacked[1], ids)

    def stack(self, examples: list[Any]) -> Any:
        if isinstance(examples[0], Mapping) and self.function is None:
            examples = list(map(self._kept, examples))
        try:
            return (self.function or default_collate)(examples)
        except (TypeError, RuntimeError) as error:
            advice = "" if self.function else "; give a data.collate_fn that pads them"
            raise InputError(
                f"data: examples cannot be stacked in a batch: {error}{advice}"
            ) from error

    def _kept(self, entries: Mapping[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in entries.items() if key not in self.ignore_keys}

    def _inputs_and_targets(self, batch: Mapping[str, Any]) -> tuple[Any, Any]:
        inputs = self._kept(batch)
        keys = [
            key for key in ([self.target_key] if self.target_key else TARGET_KEYS) if key in inputs
        ]
        if len(keys) != 1 or len(inputs) < 2:
            raise InputError(
                f"data.target_key must name the target beside the inputs; the examples have "
                f"{some_of(list(map(str, inputs)), 20)}"
            )
        for key, value in inputs.items():
            if not isinstance(value, Tensor):
                raise InputError(
                    f"data: {key} is not a number or a tensor; make it one, or set "
                    f"data.ignore_keys=[{key}]"
                )
        targets = inputs.pop(keys[0])
        return inputs if len(inputs) > 1 else next(iter(inputs.values())), targets


STACK = Collator()


def refuse_copied_labels(batch: Batch) -> None:
    """Transformers' language models shift such labels themselves, and our loss does not."""
    labels = batch.targets
    for tensor in tensors_in(batch.inputs):
        tokens = (
            labels.ndim == 2 and tensor.shape == labels.shape and not tensor.is_floating_point()
        )
        if tokens and labels.max() > 1 and ((tensor == labels) | (labels == IGNORED)).all():
            raise InputError(
                "data: the labels are a copy of the input tokens, so the model would learn to "
                "copy; shift them, so that each is the next token"
            )
