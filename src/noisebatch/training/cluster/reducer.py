"""DDP's reducer, for an objective that decides for itself which backward pass is the last."""

from collections.abc import Sequence

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from noisebatch.tensors.norms import widen
from noisebatch.tensors.sandbox import backward


class _Holder(nn.ParameterList):
    """Shows DDP the parameters, and the loss whose backward pass comes next."""

    def __call__(self, loss: Tensor) -> Tensor:
        return loss


class Reducer:
    """Replaces `.grad` with its mean over the ranks, a bucket at a time.

    Two `sums` travel in a bucket too, as the gradient of a parameter that no model uses.

    Attributes:
        is_armed: buckets may be on their way, so the pass cannot be begun again.
    """

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self._parameters, self.is_armed = parameters, False
        self._carrier = nn.Parameter(widen(parameters[0].real.new_zeros(2)))
        # This option also keeps the buckets as they are, which an exact resume needs.
        self._ddp = DistributedDataParallel(
            _Holder([*parameters, self._carrier]), find_unused_parameters=True
        )

    def during_backward(self, loss: Tensor, sums: Tensor) -> None:
        """Backpropagate this rank's last loss, and send each bucket as soon as it is full."""
        self._carrier.backward(sums.to(self._carrier))
        self._backward(loss)

    def after_backward(self, sums: Tensor) -> None:
        for parameter in self._parameters:
            if parameter.grad is not None and parameter.grad.is_sparse:
                parameter.grad = parameter.grad.to_dense()
        self._backward((self._carrier * sums.to(self._carrier)).sum())

    def take_means(self) -> Tensor:
        """Of the sums."""
        means, self._carrier.grad = self._carrier.grad, None
        assert means is not None
        return means

    def _backward(self, loss: Tensor) -> None:
        self._ddp(loss)
        self.is_armed = True
        backward(loss)
        self.is_armed = False
