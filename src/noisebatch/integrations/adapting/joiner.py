"""Several of a loader's batches as one, where that is known to be safe."""

import math
import statistics
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import default_collate

from noisebatch.integrations.loaders import batch_size_of, drops_last
from noisebatch.tensors.device import Scale, free_memory, memory_in_use, peak_memory, unscaled
from noisebatch.tensors.nested import map_tensors, tensors_in
from noisebatch.tensors.ranks import Ranks

# The first joined passes have their loss held against that of the latest single batches.
CHECKS, FEWEST_CHECKED, LOSSES_KEPT = 3, 3, 8
MEMORY_SHARE = 0.5  # of what is free


class Joiner:
    """Joins batches along their first axis, until something speaks against it.

    Args:
        is_wanted: None to join unless the job seems to need batches of one size.

    Attributes:
        obstacle: why batches are no longer joined.
    """

    def __init__(self, is_wanted: bool | None) -> None:
        self._is_wanted, self.obstacle = is_wanted, ""
        self._limit = self._memory_before = 0
        self._losses = deque[Tensor](maxlen=LOSSES_KEPT)  # of single batches
        self._checks_left, self._have_all_stopped = CHECKS, False

    def attach(self, loader: Any, device: torch.device) -> None:
        """Call before the first pass, whose memory is judged from here, and for each new loader."""
        self._size, self._device, self._limit = batch_size_of(loader), device, 0
        self._stacks_examples = getattr(loader, "collate_fn", None) is default_collate
        self._memory_before = self._memory_before or memory_in_use(device)
        if drops_last(loader):
            self.hesitate("the loader drops its last batch, so the code may count on one size")

    def decline(self) -> None:
        self._is_wanted, self.obstacle = False, ""

    def stop(self, obstacle: str) -> None:
        self.obstacle = obstacle if self.may_join else self.obstacle

    def hesitate(self, obstacle: str) -> None:
        """Stop, unless the user has asked for joining."""
        if self._is_wanted is None:
            self.stop(obstacle)

    @property
    def is_checking(self) -> bool:
        """Whether it has yet to see that the loss is a mean."""
        return self._checks_left > 0 and self.may_join

    def take(
        self, pending: deque[Any], more: Iterator[Any], wanted: int, ranks: Ranks
    ) -> tuple[Any, int]:
        """A batch, and how many it was made of. Those that do not fit stay `pending`."""
        count = self._most(wanted, ranks.count if self._device.type == "cpu" else 1)
        with suppress(StopIteration):
            while len(pending) < count:
                pending.append(next(more))
        if not pending:
            raise StopIteration
        if (count := min(count, len(pending))) > 1 and not self._are_alike(list(pending)[:count]):
            count = 1
        if wanted > 1 and not self._have_all_stopped:  # ranks must take the same passes
            counts, willing = ranks.gather(count, self.may_join)
            count, self._have_all_stopped = int(min(counts)), not all(willing)
            if self._have_all_stopped:
                self.stop("another rank cannot")
        batches = [pending.popleft() for _ in range(count)]
        if count == 1:
            return batches[0], 1
        columns = zip(*map(tensors_in, batches), strict=True)
        return map_tensors(lambda _: torch.cat(next(columns)), batches[0]), count

    def _most(self, wanted: int, sharers: int) -> int:
        if wanted == 1 or not self.may_join:
            return 1
        if self.is_checking and (wanted < FEWEST_CHECKED or len(self._losses) < LOSSES_KEPT):
            return 1  # a sum would not stand out
        if not self._limit:
            # The peak so far is an upper bound on what one batch needs.
            one = max(peak_memory(self._device) - self._memory_before, 1)
            self._limit = 1 + int(MEMORY_SHARE * free_memory(self._device) / one / sharers)
        return min(wanted, self._limit)

    def is_sum(self, loss: Tensor, scale: Scale, batches: int, ranks: Ranks) -> bool:
        """Whether this pass's loss is the sum of its batches' losses, and not their mean."""
        size = unscaled(loss.detach().abs().reshape(()), scale)
        if batches == 1:
            self._losses.append(size)
            return False
        singles = [each for each in map(float, self._losses) if math.isfinite(each)]
        ratio = size.item() / (statistics.fmean(singles or [math.nan]) or math.nan)
        if not math.isfinite(ratio := statistics.fmean(ranks.gather(ratio)[0])):
            return False
        if ratio <= math.sqrt(batches):
            self._checks_left -= 1
            return False
        self.stop("the loss grows with the batch, as a sum does")
        return True

    @property
    def may_join(self) -> bool:
        return self._is_wanted is not False and not self.obstacle

    def _are_alike(self, batches: list[Any]) -> bool:
        size = self._size or min((len(t) for t in tensors_in(batches[0]) if t.ndim), default=0)
        for batch in batches:
            shapes = [tensor.shape for tensor in tensors_in(batch)]
            lengths = {shape[0] if shape else 0 for shape in shapes}
            is_short_or_whole = len(lengths) == 1 and 0 < min(lengths) <= size
            if not is_short_or_whole or (batch is batches[0] and lengths != {size}):
                self.stop("the examples do not lie along the first axis of each tensor")
            elif not self._stacks_examples and any(shape[1:2] == (size,) for shape in shapes):
                self.stop("the examples may lie along the second axis")
        with suppress(ValueError):  # arrays do not compare
            first, *others = (map_tensors(_kind, batch) for batch in batches)
            if all(first == other for other in others):
                return not self.obstacle
        self.stop("batches differ in shape, or hold more than tensors")
        return False

    def state_dict(self) -> dict[str, Any]:
        return {"losses": list(self._losses), "checks_left": self._checks_left}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._losses.extend(state.get("losses", ()))
        self._checks_left = state.get("checks_left", CHECKS)


def _kind(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape[1:], tensor.dtype, tensor.layout
