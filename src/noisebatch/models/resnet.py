"""A small residual network with BatchNorm (He et al. 2016)."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from noisebatch.data.spec import DataSpec
from noisebatch.errors import InputError


def _normalized_convolution(inputs: int, outputs: int, size: int, stride: int) -> nn.Sequential:
    convolution = nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.first = _normalized_convolution(inputs, outputs, 3, stride)
        self.second = _normalized_convolution(outputs, outputs, 3, 1)
        same = stride == 1 and inputs == outputs
        self.skip = nn.Identity() if same else _normalized_convolution(inputs, outputs, 1, stride)

    def forward(self, images: Tensor) -> Tensor:
        residual: Tensor = self.second(self.first(images).relu_())
        return residual.add_(self.skip(images)).relu_()


class ResNet(nn.Sequential):
    """One stage of `blocks` blocks for each width. Each later stage halves the resolution."""

    def __init__(
        self, spec: DataSpec, widths: Sequence[int] = (16, 32, 64), blocks: int = 1
    ) -> None:
        if not widths:
            raise InputError("model.widths must name at least one stage")
        channels = widths[0]
        stem = _normalized_convolution(spec.image_shape("resnet")[0], channels, 3, 1)
        layers: list[nn.Module] = [stem, nn.ReLU(inplace=True)]
        for stage, width in enumerate(widths):
            for block in range(blocks):
                layers.append(Block(channels, width, stride=2 if stage and not block else 1))
                channels = width
        super().__init__(
            *layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, spec.outputs)
        )
        self.to(memory_format=torch.channels_last)
