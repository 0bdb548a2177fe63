"""Makes a loop's own `optimizer.step()` do nothing while the batch is held."""

from functools import wraps
from types import MethodType
from typing import Any

import torch

from noisebatch.integrations.adapting.adapter import Adapter
from noisebatch.integrations.loop.hooks import LoopHooks, innermost


class HeldSteps:
    """A hook cannot stop a step, so this stands in for the method, as torch's schedulers do."""

    def __init__(self, adapter: Adapter, hooks: LoopHooks, optimizer: Any) -> None:
        self._wrapper, self._optimizer = optimizer, innermost(optimizer)
        self._own, step = vars(self._optimizer).get("step"), self._optimizer.step

        @wraps(step)
        def step_unless_held(_: Any, *args: Any, **kwargs: Any) -> Any:
            closure = args[0] if args else kwargs.get("closure")
            if closure is not None and adapter.start:
                # Its pass decides whether the step is held, so it has to come first.
                with torch.enable_grad():
                    loss = closure()
                args, kwargs = (), {"closure": lambda: loss}
            if not adapter.holds:
                return step(*args, **kwargs)
            hooks.end_window()
            return None if closure is None else loss

        self._use(MethodType(step_unless_held, self._optimizer))

    def close(self) -> None:
        self._use(self._own)

    def _use(self, step: Any) -> None:
        vars(self._optimizer).pop("step", None)
        vars(self._optimizer).update({} if step is None else {"step": step})
        if self._wrapper is not self._optimizer and getattr(self._wrapper, "scaler", None):
            self._wrapper.__setstate__({})  # Accelerate has kept the method, and now looks again
