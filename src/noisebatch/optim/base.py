"""An optimizer has two halves: `fill_gradient` sets `.grad`, and `step` updates the weights."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT

from noisebatch.errors import FRACTION, NOT_NEGATIVE, InputError
from noisebatch.optim import penalty
from noisebatch.optim.penalty import Group
from noisebatch.optim.source import Closure, Source
from noisebatch.tensors.device import Scale
from noisebatch.tensors.sandbox import gradient_of
from noisebatch.tensors.terms import ByParameter
from noisebatch.theory.step_sizes import Smoothness


@dataclass(frozen=True)
class Batches:
    """The batches that a run will draw. `examples` is None for a stream."""

    examples: int | None
    smallest: int
    largest: int
    micro_batch: int
    ranks: int = 1


def can_fuse(parameter: Tensor, *others: Tensor | None) -> bool:
    """Whether torch's fused kernels apply. They pair numbers by their place in memory."""
    alike = all(each is None or _lies_as(each, parameter) for each in (parameter.grad, *others))
    has_kernel = parameter.is_cuda or (parameter.is_cpu and parameter.element_size() >= 4)
    return alike and has_kernel and parameter.is_floating_point()


def _lies_as(tensor: Tensor, other: Tensor) -> bool:
    if tensor.is_sparse:
        return False
    ours, theirs = tensor.stride(), other.stride()
    axes = zip(tensor.shape, ours, theirs, strict=True)
    return ours == theirs or all(size == 1 or a == b for size, a, b in axes)


class GradientOptimizer(Optimizer):
    """What the application asks of an optimizer. By default, it follows the batch's gradient.

    Attributes:
        needs_closure: it evaluates the loss itself.
        finite_sum: it goes over all examples, so a stream cannot serve it.
        whole_batch: every step takes all examples.
        takes_model: `for_run` must be given the `model`.
        block_size: batches must consist of fixed blocks of this many examples.
        run_options: attributes that mean something only in the application, which sets them.
    """

    needs_closure: ClassVar[bool] = False
    finite_sum: ClassVar[bool] = False
    whole_batch: ClassVar[bool] = False
    takes_model: ClassVar[bool] = False
    block_size = 1
    run_options: tuple[str, ...] = ()

    @classmethod
    def for_run(cls, params: ParamsT, batches: Batches, **options: Any) -> Self:
        """The optimizer for a run of the application."""
        attributes = {name: options.pop(name) for name in cls.run_options}
        vars(optimizer := cls(params, **options)).update(attributes)
        return optimizer

    def __getstate__(self) -> dict[str, Any]:
        """All public attributes: torch leaves a subclass's settings out of copies and pickles."""
        public = (name for name in vars(self) if not name.startswith("_") and name != "step")
        return {name: vars(self)[name] for name in public}

    def set_rate(self, rate: float) -> None:
        for group in self.param_groups:
            group["lr"] = rate

    def set_weight_decay(self, decay: float) -> None:
        for group in self.param_groups:
            group["weight_decay"] = decay

    def set_batch(self, multiple: float) -> None:
        """Take note that the next batch is this many times the first."""

    def fill_gradient(self, source: Source) -> Any:
        """Set `.grad`, and return the batch's loss."""
        return source.batch()

    def with_penalty(self, common: ByParameter, scale: Scale) -> ByParameter:
        """The whole objective's gradient, for the parameters where it is not `.grad` alone.

        `.grad` and `common`, which is about to join it, both carry the loss scale.
        """
        return {p: gradient_of(p) + part for p, part in common.items()}

    def safe_rate(self, smoothness: Smoothness, batch: int, smallest_batch: int) -> float:
        """The rate for a convex problem with these constants."""
        raise InputError(f"optimizer.lr must be set for {type(self).__name__}")

    def output(self) -> ByParameter:
        """The weights that the method's guarantee is about, where they are not the current ones."""
        return {}

    def penalty(self) -> float:
        """ψ at the current weights."""
        return sum(penalty.value(parameter, group) for parameter, group in self._penalized())

    def _trained(self) -> Iterator[tuple[Tensor, Group]]:
        for group in self.param_groups:
            yield from ((p, group) for p in group["params"] if p.requires_grad)

    def _penalized(self) -> Iterator[tuple[Tensor, Group]]:
        return ((p, group) for p, group in self._trained() if group["l2"] or group["l1"])


class ProximalMethod(GradientOptimizer):
    """Applies the penalty by proximal steps. Subclasses give `estimate` and an update."""

    _filled = False

    def __init__(self, params: ParamsT, **defaults: Any) -> None:
        super().__init__(params, defaults)

    def add_param_group(self, param_group: Group) -> None:
        for name in self.defaults:
            setting = param_group.get(name, self.defaults[name])
            if isinstance(setting, int | float):
                (FRACTION if name == "momentum" else NOT_NEGATIVE).check(**{name: setting})
        super().add_param_group(param_group)

    @property
    def shared(self) -> dict[str, Any]:
        """State that belongs to no one parameter. It is saved with the rest."""
        state: dict[str, Any] = self.state["shared"]  # type: ignore[index]
        return state

    def estimate(self, source: Source) -> Any:
        return source.batch()

    def update(self, parameter: Tensor, gradient: Tensor, group: Group) -> None:
        raise NotImplementedError

    def update_all(self, parameters: list[Tensor], group: Group) -> None:
        for parameter in parameters:
            self.update(parameter, gradient_of(parameter), group)

    def fill_gradient(self, source: Source) -> Any:
        loss, self._filled = self.estimate(source), True
        return loss

    def step(self, closure: Closure | None = None, **more: Any) -> Any:
        """Update the weights. `closure` computes the loss, backpropagates and returns it."""
        if self._filled or not self.needs_closure:
            with torch.enable_grad():
                loss = closure() if closure is not None else None
        else:
            loss = self.estimate(self._source(closure, **more))
        self._filled = False
        with torch.no_grad():
            for group in self.param_groups:
                if moving := [p for p in group["params"] if p.requires_grad and p.grad is not None]:
                    self.update_all(moving, group)
        return loss

    def _source(self, closure: Closure | None) -> Source:
        if closure is None:
            raise InputError(
                f"{type(self).__name__} evaluates the loss itself: pass a closure that computes "
                "the loss, calls backward() and returns the loss"
            )
        return Source([parameter for parameter, _ in self._trained()], closure)

    def with_penalty(self, common: ByParameter, scale: Scale) -> ByParameter:
        whole = dict(super().with_penalty(common, scale))
        for p, group in self._penalized():
            if (gradient := whole.get(p, p.grad)) is not None:
                plain = gradient.to_dense() / scale
                whole[p] = scale * penalty.shortest_subgradient(plain, p, group)
        return whole
