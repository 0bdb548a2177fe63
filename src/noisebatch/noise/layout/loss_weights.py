"""The weights inside a loss that skips padding or weights its classes.

Cross-entropy keeps its targets and class weights for the backward pass, so they can be read from
the loss's graph, wherever in the user's code the loss was computed.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from noisebatch.tensors.norms import widen
from noisebatch.tensors.private import CrossEntropyNode


@dataclass(frozen=True)
class WeightedMean:
    """The cross-entropy mean of a loss."""

    node: CrossEntropyNode

    @staticmethod
    def inside(loss: Tensor) -> "WeightedMean | None":
        """None unless the loss has exactly one."""
        found = CrossEntropyNode.all_in(loss)
        return WeightedMean(found[0]) if len(found) == 1 else None

    def is_plain(self) -> bool:
        """Whether all targets are known to count alike. A GPU is not asked, as that would wait."""
        total, targets, weights = map(self.node.saved, ("total_weight", "target", "weight"))
        return weights is None and total.is_cpu and total.item() == targets.numel()

    def total(self) -> Tensor:
        # The node's own total is rounded to the logits' type.
        return self.row_weights().sum()

    def row_weights(self) -> Tensor:
        """One weight for each target."""
        targets, class_weights = map(self.node.saved, ("target", "weight"))
        counted: Tensor = targets != self.node.ignored
        if class_weights is None:
            return counted.float()
        return widen(class_weights)[targets * counted] * counted

    def row_fingerprints(self) -> Tensor:
        """One number for each target, which changes when its example does."""
        targets: Tensor = self.node.saved("target")
        finite = torch.nan_to_num(widen(self.node.saved("self").detach()), neginf=0)
        return finite.mean(min(1, finite.ndim - 1)) + targets.clamp(min=-1)
