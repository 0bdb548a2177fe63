"""A small causal transformer that predicts each next token."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from noisebatch.data.spec import DataSpec
from noisebatch.errors import InputError


class Block(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.queries_keys_values = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.projection = nn.Sequential(nn.Linear(width, width), nn.Dropout(dropout))
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, 4 * width),
            nn.GELU(),
            nn.Linear(4 * width, width),
            nn.Dropout(dropout),
        )

    def forward(self, states: Tensor) -> Tensor:
        packed = self.queries_keys_values(states).unflatten(-1, (3, self.heads, -1))
        queries, keys, values = packed.permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(queries, keys, values, is_causal=True)
        states = states + self.projection(attended.transpose(1, 2).flatten(2))
        result: Tensor = states + self.feed_forward(states)
        return result


class Transformer(nn.Module):
    """Token ids shaped (examples, positions) → logits shaped (examples, positions, vocabulary)."""

    def __init__(
        self, spec: DataSpec, width: int = 128, depth: int = 2, heads: int = 4, dropout: float = 0.0
    ) -> None:
        super().__init__()
        if spec.kind != "text":
            raise InputError("model=transformer needs data=text")
        if width % heads:
            raise InputError(f"model.heads ({heads}) must divide model.width ({width})")
        assert spec.input_shape is not None
        self.tokens = nn.Embedding(spec.outputs, width)
        self.positions = nn.Embedding(spec.input_shape[0], width)
        for table in (self.tokens, self.positions):
            nn.init.normal_(table.weight, std=0.1)
        self.blocks = nn.Sequential(*(Block(width, heads, dropout) for _ in range(depth)))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, spec.outputs))

    def forward(self, ids: Tensor) -> Tensor:
        # Expanded, not broadcast, so that each example has rows of its own to be measured.
        positions = torch.arange(ids.shape[1], device=ids.device).expand_as(ids)
        logits: Tensor = self.head(self.blocks(self.tokens(ids) + self.positions(positions)))
        return logits
