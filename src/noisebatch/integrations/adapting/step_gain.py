"""A factor on the learning rate that only the optimizer's own update sees."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch.optim import Optimizer


class StepGain:
    """Multiplies the rates for each update, and puts them back after it.

    Many schedulers compute each rate from the one before, so a lasting change would compound.
    """

    def __init__(self) -> None:
        self.factor = 1.0
        self._rates: list[tuple[dict[str, Any], Any]] = []
        self._hooks = ExitStack()

    def set(self, factor: float) -> None:
        self.factor = factor

    def attach(self, optimizer: Optimizer) -> None:
        self._hooks.enter_context(optimizer.register_step_pre_hook(self._before_step))
        self._hooks.enter_context(optimizer.register_step_post_hook(self._restore))

    def detach(self) -> None:
        self._restore()
        self._hooks.close()

    def _before_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: Any) -> Any:
        closure: Callable[[], Any] | None = args[1] if len(args) > 1 else kwargs.get("closure")
        if closure is None:
            self._apply(optimizer)
            return None

        def then_apply() -> Any:  # the closure may set the rate, as a warm-up by hand does
            loss = closure()
            self._apply(optimizer)
            return loss

        return args[:1], kwargs | {"closure": then_apply}

    def _apply(self, optimizer: Optimizer) -> None:
        # A subclass's step may call its parent's, which runs the hooks again.
        if not self._rates and self.factor != 1:
            self._rates = [(g, g["lr"]) for g in optimizer.param_groups if g.get("lr") is not None]
            for group, rate in self._rates:
                group["lr"] = rate * self.factor

    def _restore(self, *_: Any) -> None:
        for group, rate in self._rates:
            group["lr"] = rate
        self._rates = []
