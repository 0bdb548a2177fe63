"""A multilayer perceptron."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from noisebatch.data.spec import DataSpec


class MLP(nn.Sequential):
    def __init__(
        self, spec: DataSpec, widths: Sequence[int] = (1024, 1024), dropout: float = 0.0
    ) -> None:
        features = spec.features("mlp")
        layers: list[nn.Module] = []
        for width in widths:
            layers += [nn.Linear(features, width), nn.ReLU(inplace=True), nn.Dropout(dropout)]
            features = width
        super().__init__(*layers, nn.Linear(features, spec.outputs))

    def forward(self, input: Tensor) -> Any:
        return super().forward(input.reshape(len(input), -1))  # type: ignore[no-untyped-call]
