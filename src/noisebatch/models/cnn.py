"""The reference study's convolutional network."""

from collections.abc import Sequence

import torch
from torch import nn

from noisebatch.data.spec import DataSpec


class CNN(nn.Sequential):
    """3×3 convolutions, each pooled by 2, then two dense layers."""

    def __init__(
        self,
        spec: DataSpec,
        widths: Sequence[int] = (32, 64, 128),
        hidden: int = 256,
        dropout: float = 0.0,
    ) -> None:
        channels, height, width = spec.image_shape("cnn")
        layers: list[nn.Module] = []
        for out_channels in widths:
            # Pooling commutes with ReLU, and leaves it a quarter of the numbers.
            layers += [
                nn.Conv2d(channels, out_channels, 3, padding=1),
                nn.MaxPool2d(2, ceil_mode=True),
                nn.ReLU(inplace=True),
            ]
            channels, height, width = out_channels, (height + 1) // 2, (width + 1) // 2
        super().__init__(
            *layers,
            nn.Flatten(),
            nn.Linear(channels * height * width, hidden),
            nn.ReLU(inplace=True),
            nn.Dropout(dropout),
            nn.Linear(hidden, spec.outputs),
        )
        self.to(memory_format=torch.channels_last)
