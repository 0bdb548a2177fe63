"""How a batch is cut into chunks, each of which one pass takes."""

import logging
from dataclasses import dataclass, replace
from typing import Self

from noisebatch.errors import OutOfMemory

log = logging.getLogger("noisebatch")


@dataclass(frozen=True)
class ChunkPlan:
    """The default takes every batch whole.

    Attributes:
        size: the most examples that one pass takes; None for no limit.
        may_shrink: `size` may fall when memory runs out, to a multiple of `unit` while it can.
        by_micro_batch: measure by running each micro-batch as a chunk of its own.
        separable: the loss is known to be a mean over examples that do not affect each other, and
            every parameter has a rule.
        overlaps: ranks can add up their gradients while the last backward pass goes on.
    """

    size: int | None = None
    may_shrink: bool = False
    unit: int = 1
    by_micro_batch: bool = False
    separable: bool = False
    overlaps: bool = False

    def after_failing_on(self, examples: int, has_sent: bool = False) -> Self:
        """The plan with about half the size that ran out of memory.

        `has_sent`: other ranks may hold a part of the failed pass, so it cannot be tried again.
        """
        half = examples // 2
        if not half:
            raise OutOfMemory("out of memory on a single example")
        size = half // self.unit * self.unit or half
        if self.may_shrink and has_sent:
            raise OutOfMemory(
                f"out of memory on {examples} examples at once, while the ranks were adding their "
                f"gradients: resume with device.chunk_size={size}"
            )
        if not self.may_shrink:
            raise OutOfMemory(
                f"out of memory on {examples} examples at once. Chunks would change this model or "
                f"its loss, so they must be asked for: resume with device.chunk_size={size}"
            )
        log.warning("out of memory on %d examples; going on in chunks of %d", examples, size)
        return replace(self, size=size)
