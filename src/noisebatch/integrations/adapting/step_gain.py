"""The settings for a larger batch, which only the optimizer's own update sees."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch.optim import Adam, Optimizer

LEAST_FIRST_BETA = 0.7


class StepGain:
    """Multiplies the rates for each update, and keeps Adam's half-lives in examples.

    All is put back after it. Many schedulers compute each rate from the one before, so a lasting
    change would compound.
    """

    def __init__(self) -> None:
        self.factor, self._multiple, self._gradual = 1.0, 1, 1.0
        self._own: list[tuple[dict[str, Any], dict[str, Any]]] = []
        self._hooks = ExitStack()

    def set(self, factor: float, multiple: int = 1, gradual: float = 1.0) -> None:
        """For a step on `multiple` times the user's batch.

        β₁ follows the `gradual` multiple, since a sudden fall would make a tuned rate unstable.
        """
        self.factor, self._multiple, self._gradual = factor, multiple, min(gradual, multiple)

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
        if self._own or self.factor == self._multiple == 1:
            return
        for group in optimizer.param_groups:
            changes = {} if group.get("lr") is None else {"lr": group["lr"] * self.factor}
            if isinstance(optimizer, Adam):  # other optimizers mean other things by betas
                first, second = group["betas"]
                changes["betas"] = (
                    max(first**self._gradual, min(first, LEAST_FIRST_BETA)),
                    max(second**self._multiple, min(first, second)),
                )
            self._own.append((group, {name: group[name] for name in changes}))
            group.update(changes)

    def _restore(self, *_: Any) -> None:
        while self._own:
            group, settings = self._own.pop()
            group.update(settings)
