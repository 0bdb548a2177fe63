"""What a model must know about its data."""

import math
from dataclasses import dataclass
from typing import Any, Literal

from noisebatch.errors import InputError

IGNORED = -100  # torch's default `ignore_index`: a target that is no class


@dataclass(frozen=True)
class DataSpec:
    """The form of one example.

    Attributes:
        kind: `image` inputs are uint8 (channels, height, width), and are normalised with `mean`
            and `std`, which are on a scale of 0 to 1. `text` inputs are indices into
            `classes`, the alphabet. `sparse` inputs are a pair (indices, values), padded with zero
            values. `table` inputs are encoded rows. `tensor` inputs reach the model as they are.
        input_shape: None if an input is not a single tensor.
        classes: their names, or None for regression.
        fit, levels: how an image file becomes pixels; see `Decoder`.
        signed: the two classes' targets are −1 and +1, and not indices.
        first_index: the index, in an svmlight file, of the first feature.
        by_keyword: the examples are dicts, whose inputs go to the arguments of those names.
        target_scale: the mean and the standard deviation of each real target, if the network's
            outputs are in standard deviations.
        target, columns: a table's target, and how each other column becomes numbers; see `Column`.
    """

    kind: Literal["image", "text", "sparse", "table", "tensor"]
    input_shape: list[int] | None
    outputs: int
    classes: list[str] | None = None
    mean: list[float] | None = None
    std: list[float] | None = None
    fit: str = "squash"
    levels: list[float] | str | None = None
    signed: bool = False
    first_index: int | None = None
    by_keyword: bool = False
    target_scale: list[list[float]] | None = None
    target: str | None = None
    columns: list[dict[str, Any]] | None = None

    def image_shape(self, model: str) -> tuple[int, int, int]:
        if self.input_shape is None or len(self.input_shape) != 3:
            instead = {"text": "transformer", "sparse": "linear"}.get(self.kind, "mlp")
            raise InputError(
                f"model={model} needs images shaped (channels, height, width), but the data's "
                f"inputs have shape {self.input_shape}; try model={instead} or model=custom"
            )
        channels, height, width = self.input_shape
        return channels, height, width

    def features(self, model: str) -> int:
        if self.kind == "text":
            raise InputError(f"model={model} cannot read text; try model=transformer")
        if self.kind == "sparse" and model != "linear":
            raise InputError(f"model={model} cannot read wide sparse rows; try model=linear")
        if self.input_shape is None:
            raise InputError(f"model={model} needs one tensor of numbers as its input")
        return math.prod(self.input_shape)
