"""Linear models: logistic for two classes, softmax for more, least squares for real targets."""

import torch
from torch import Tensor, nn

from noisebatch.data.spec import DataSpec
from noisebatch.errors import InputError

MAX_WEIGHTS = 500_000_000


class Linear(nn.Sequential):
    """Starts at zero. `loss` names its loss as `step_sizes` does."""

    def __init__(self, spec: DataSpec, bias: bool = True) -> None:
        features, binary = spec.features("linear"), len(spec.classes or ()) == 2
        outputs = 1 if binary else spec.outputs
        if features * outputs > MAX_WEIGHTS:
            raise InputError(
                f"model=linear: {features:,} features and {outputs:,} outputs need more than the "
                f"limit of {MAX_WEIGHTS:,} weights"
            )
        if spec.kind == "sparse":
            super().__init__(SparseLinear(features, outputs, bias))
        else:
            super().__init__(Rows(), nn.Linear(features, outputs, bias))
        self.has_bias = bias
        self.loss = "logistic" if binary else "softmax" if spec.classes else "squares"
        for parameter in self.parameters():
            nn.init.zeros_(parameter)


class Rows(nn.Module):
    def forward(self, inputs: Tensor) -> Tensor:
        return inputs.reshape(len(inputs), -1)


class SparseLinear(nn.Module):
    """Built of embeddings, so that it costs its rows' non-zeros and is measured in one pass."""

    def __init__(self, features: int, outputs: int, bias: bool) -> None:
        super().__init__()
        self.columns = nn.Embedding(features, outputs)
        self.bias = nn.Embedding(1, outputs) if bias else None

    def forward(self, inputs: tuple[Tensor, Tensor]) -> Tensor:
        indices, values = inputs
        outputs = torch.bmm(values[:, None], self.columns(indices))[:, 0]
        if self.bias is not None:
            outputs = outputs + self.bias(indices.new_zeros(len(indices)))
        return outputs
