"""What a network's outputs mean."""

from collections.abc import Mapping
from typing import Any

from noisebatch.config.build import Settings


def logits_of(outputs: Any) -> Any:
    """Transformers' models give them in a dict."""
    return outputs["logits"] if isinstance(outputs, Mapping) and "logits" in outputs else outputs


def gives_probabilities(settings: Settings) -> bool:
    """Outputs are logits, unless the loss says not."""
    return str(settings["loss"]["_target_"]).endswith((".BCELoss", ".binary_cross_entropy"))


def has_separate_labels(settings: Settings) -> bool:
    """Whether each output is a yes or a no of its own."""
    loss = str(settings["loss"]["_target_"])
    return any(name in loss for name in (".BCE", ".binary_cross_entropy", ".MultiLabel"))
