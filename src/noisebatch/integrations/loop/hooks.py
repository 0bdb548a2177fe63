"""Tells a watcher of a loop's passes and steps, from hooks on its model and its optimizer."""

import logging
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from noisebatch.errors import InputError
from noisebatch.integrations.loop.backward_calls import backward_calls
from noisebatch.integrations.parallel import ddp_wrappers
from noisebatch.integrations.watcher import Watcher, parameters_of
from noisebatch.tensors.device import Scale
from noisebatch.tensors.nested import tensors_in
from noisebatch.tensors.private import is_within_compiled, times_changed
from noisebatch.tensors.ranks import is_sharded

log = logging.getLogger("noisebatch")
PATIENCE = 20  # steps without a reading


def innermost(optimizer: Any) -> Optimizer:
    """Torch's own, from within the wrappers of Accelerate, Fabric and Lightning."""
    while isinstance(inner := getattr(optimizer, "optimizer", None), Optimizer):
        optimizer = inner
    if not isinstance(optimizer, Optimizer):
        raise InputError(f"expected one torch optimizer, not a {type(optimizer).__name__}")
    return optimizer


class LoopHooks:
    """A pass begins when the model is called, and ends with the next backward call that reaches it.

    Args:
        report: gets the figures of each window.
    """

    def __init__(
        self,
        watcher: Watcher,
        model: nn.Module,
        optimizer: Any,
        population: int | None,
        report: Callable[[dict[str, float]], None],
        before_pass: Callable[[], None] = lambda: None,
    ) -> None:
        self._watcher, self._model, self._optimizer = watcher, model, innermost(optimizer)
        if not isinstance(model, nn.Module):
            raise InputError(f"the model must be a torch module, not a {type(model).__name__}")
        if set(model.parameters()).isdisjoint(self._parameters):
            raise InputError("the optimizer has none of the model's parameters")
        if watcher.meter.engine == "loop":
            raise InputError("engine loop cannot run your loss again here; use measure_noise")
        self._population, self._report = population, report
        self._hooks, self._before_pass = ExitStack(), before_pass
        self._forward = ExitStack()
        self._entrances: list[nn.Module] = []  # the deepest modules that have hooks
        self._entered: tuple[nn.Module, Any] | None = None  # and how, for the pass in progress
        self._gradients: list[Any] | None = None  # as the latest backward call left them
        self._depth, self._is_stepping, self._is_looking = 0, False, True
        self._is_attached = self._has_seen_forward = self._is_spoilt = self._has_warned = False
        self._hook_modules([model])
        self._hooks.enter_context(self._optimizer.register_step_pre_hook(self._before_step))
        self._hooks.enter_context(self._optimizer.register_step_post_hook(self._after_step))

    def attach(self) -> None:
        """By default this waits for the first pass, since DDP may yet be put around the model."""
        if not self._is_attached:
            self._is_attached, model = True, self._model
            self._watcher.attach(model, self._optimizer, ddp_wrappers(model), self._population)

    def close(self) -> None:
        self.rest()
        self._hooks.close()
        self._watcher.detach()

    def rest(self) -> None:
        """Intercept nothing until the next pass."""
        backward_calls().remove(self._around_backward)
        self._watcher.drop_pass()
        self._entered = None

    def rest_if_idle(self) -> None:
        if self._entered is None:
            self.rest()

    @contextmanager
    def looking_away(self) -> Iterator[None]:
        """A step within it ends no window."""
        self._is_looking = False
        try:
            yield
        finally:
            self._is_looking = True

    def look_inside(self) -> None:
        """For a loop that calls parts of the model, and not the whole."""
        self._hook_modules([part for each in self._entrances for part in each.children()])
        if not self._entrances:
            self._warn(
                "noisebatch sees no call of the model; give it the module that your loop calls, "
                "after model = torch.compile(model)"
            )

    def end_window(self) -> None:
        self.rest()
        self.attach()
        if self._is_spoilt:
            self._watcher.meter.discard()
        if not self._has_seen_forward:
            self.look_inside()
        elif self._watcher.reading is None and self._watcher.windows == PATIENCE:
            self._warn("noisebatch has no reading: it sees no backward() on a loss of the model")
        self._gradients, self._is_spoilt, self._depth = None, False, 0  # even after a Ctrl-C
        self._report(self._watcher.end_window())

    @property
    def _parameters(self) -> list[Tensor]:
        return parameters_of(self._optimizer)

    def _hook_modules(self, modules: Iterable[nn.Module]) -> None:
        self._entrances = [each for each in modules if next(each.parameters(), None) is not None]
        before, after = _Hook(self._before_forward), _Hook(self._after_forward)
        for module in self._entrances:
            self._hooks.enter_context(module.register_forward_pre_hook(before, with_kwargs=True))
            self._hooks.enter_context(module.register_forward_hook(after, always_call=True))

    def _before_forward(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        self._depth += 1
        if self._depth > 1 or not torch.is_grad_enabled():
            return
        self._has_seen_forward = True
        backward_calls().remove(self._around_backward)
        self.attach()
        self._before_pass()
        self._forward = self._watcher.around_forward()
        if not self._watcher.needs_backward:
            return
        # A loss may call the model again, on other views of its examples.
        form = [module.training, *(tensor.shape[:1] for tensor in tensors_in((args, kwargs)))]
        if self._entered is not None:
            entrance, earlier_form = self._entered
            if entrance is not module or (module.training and form == earlier_form):
                return
        self.rest()
        if any(parameter.requires_grad for parameter in self._parameters):
            self._watcher.begin_pass((*args, kwargs) if kwargs else args)
            self._entered = module, form

    def _after_forward(self, module: nn.Module, args: Any, output: Any) -> None:
        self._depth = max(self._depth - 1, 0)
        if self._depth:
            return
        self._forward.close()
        if self._entered is None:
            return
        if sys.exception() is not None and output is None:
            self.rest()
        else:
            backward_calls().add(self._around_backward)

    def _around_backward(self, loss: Tensor, scale: Scale, backward: Callable[[], Any]) -> None:
        watcher, is_expected = self._watcher, self._entered is not None
        if self._gradients not in (None, self._stamps()):
            self._note_change()
        watcher.begin_backward(loss, scale)
        before = self._stamps()
        self._depth += 1  # checkpoints run parts of the model again
        try:
            backward()
        except BaseException:
            self._entered = None
            watcher.discard()
            raise
        finally:
            self._depth -= 1
        if before == self._stamps() and not any(map(is_sharded, self._parameters)):
            return  # it was another model's loss
        if not is_expected:
            self._is_spoilt = True
            self._warn("noisebatch cannot read two backward calls on one forward; add the losses")
        self._entered = None
        watcher.end_backward()
        self._gradients = self._stamps()

    def _note_change(self) -> None:
        """The loop has changed `.grad` with no step. If it is zero, the passes were not wanted."""
        if any(p.grad is not None and p.grad.any() for p in self._parameters):
            self._is_spoilt = True
        else:
            self._is_spoilt = False
            self._watcher.discard_window()
        self._gradients = None

    def _warn(self, message: str) -> None:
        if not self._has_warned:
            log.warning(message)
        self._has_warned = True

    def _stamps(self) -> list[Any]:
        gradients = (parameter.grad for parameter in self._parameters)
        return [None if each is None else (id(each), times_changed(each)) for each in gradients]

    def _before_step(self, optimizer: Optimizer, *_: Any) -> None:
        self.rest()
        self._is_stepping = self._is_looking

    def _after_step(self, optimizer: Optimizer, *_: Any) -> None:
        if self._is_stepping:  # a subclass's step may call its parent's, which runs the hooks again
            self._is_stepping = False
            self.end_window()


class _Hook:
    """A module's hook that does nothing in compiled code, in a copy or in a saved model."""

    def __init__(self, function: Callable[..., None]) -> None:
        self._function = function

    def __call__(self, *args: Any) -> None:
        if not is_within_compiled():
            self._function(*args)

    def __reduce__(self) -> Any:
        return partial, (sys.audit, "hook")  # it takes any arguments, and loads without noisebatch
