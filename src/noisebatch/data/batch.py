"""A batch of examples."""

from typing import Any, NamedTuple, cast

from torch import Tensor

from noisebatch.tensors.nested import map_tensors


class Batch(NamedTuple):
    """Examples along the first axis of every tensor, with their positions in the data set."""

    inputs: Any
    targets: Any
    ids: Tensor

    @property
    def size(self) -> int:
        return len(self.ids)

    def rows(self, index: slice | Tensor) -> Batch:
        return cast("Batch", map_tensors(lambda tensor: tensor[index], self))
