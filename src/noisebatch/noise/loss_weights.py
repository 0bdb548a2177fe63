"""The weights inside a loss that skips padding or weights its classes.

Cross-entropy keeps its targets and class weights for the backward pass, so they can be read from
the loss's graph, wherever in the user's code the loss was computed.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from noisebatch.tensors.norms import widen

_MEAN_REDUCTION = 1


@dataclass(frozen=True)
class WeightedMean:
    """The cross-entropy node of a loss."""

    node: Any

    @staticmethod
    def inside(loss: Tensor) -> "WeightedMean | None":
        """The loss's one cross-entropy mean, looking through arithmetic on scalars."""
        found, seen, pending = [], set(), [loss.grad_fn]
        while pending:
            node: Any = pending.pop()
            if node is None or node in seen or any(m.shape for m in node._input_metadata):
                continue
            seen.add(node)
            if node.name().startswith("NllLoss") and node._saved_reduction == _MEAN_REDUCTION:
                found.append(node)
            else:
                pending.extend(child for child, _ in node.next_functions)
        return WeightedMean(found[0]) if len(found) == 1 else None

    def is_plain(self) -> bool:
        """Whether all targets are known to count alike. A GPU is not asked, as that would wait."""
        node = self.node
        total = node._saved_total_weight
        return (
            node._saved_weight is None
            and total.is_cpu
            and total.item() == node._saved_target.numel()
        )

    def total(self) -> Tensor:
        # The node's own total is rounded to the logits' type.
        return self.row_weights().sum()

    def row_weights(self) -> Tensor:
        """One weight for each target."""
        targets: Tensor = self.node._saved_target
        class_weights = self.node._saved_weight
        ignored = (self.node._saved_ignore_index + 2**63) % 2**64 - 2**63  # stored unsigned
        counted: Tensor = targets != ignored
        if class_weights is None:
            return counted.float()
        return widen(class_weights)[targets * counted] * counted

    def row_fingerprints(self) -> Tensor:
        """One number for each target, which changes when its example does."""
        scores = self.node._saved_self.detach()
        targets: Tensor = self.node._saved_target
        finite = torch.nan_to_num(widen(scores), neginf=0)
        return finite.mean(min(1, finite.ndim - 1)) + targets.clamp(min=-1)
