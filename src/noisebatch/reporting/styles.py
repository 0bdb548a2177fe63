"""How each configuration and each status looks, the same in every figure and on the page."""

from dataclasses import dataclass

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import to_hex
from matplotlib.typing import LineStyleType

FEW = 10  # up to this many configurations, colour alone tells them apart
MARKERS = "osDP*"
LINE_STYLES: dict[str, LineStyleType] = {"finished": "-", "interrupted": "--", "diverged": ":"}
END_MARKERS = {"interrupted": "|", "diverged": "x"}


@dataclass(frozen=True)
class Style:
    colour: str
    marker: str


def styles_for(count: int) -> list[Style]:
    if count <= FEW:
        return [Style(to_hex(colormaps["tab10"](index)), "") for index in range(count)]
    # Neighbours in a sweep get neighbouring colours, so a marker separates them.
    colours = colormaps["turbo"](np.linspace(0.03, 0.97, count))
    return [
        Style(to_hex(colour), MARKERS[index % len(MARKERS)]) for index, colour in enumerate(colours)
    ]
