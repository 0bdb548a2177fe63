"""A copy of someone's model, with their loss, data and optimizer, for pilots to train."""

import copy
import inspect
import itertools
import math
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sized
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, IterableDataset, default_collate

from noisebatch.control import Decider, FixedController
from noisebatch.control.rate_search import examples_to_judge, has_blown_up
from noisebatch.errors import InputError
from noisebatch.noise.meter import NoiseMeter
from noisebatch.optim.muon import Muon
from noisebatch.tensors.device import synchronize
from noisebatch.tensors.nested import map_tensors
from noisebatch.tensors.transfer import upload

WARM_UP = 0.05
HELD_OUT, MOST_HELD_OUT = 0.1, 4096
READINGS = 8  # in the second half of a pilot
TIMED_STEPS = 4


class StandIn:
    """Every pilot starts from the same weights, and sees the same batches."""

    def __init__(self, model: nn.Module, loss_fn: Any, dataset: Any, optimizer: Any) -> None:
        if not isinstance(model, nn.Module):
            raise InputError(f"advise needs a torch.nn.Module, not a {type(model).__name__}")
        self._dataset, self._collate = _examples_of(model, dataset)
        self.examples = len(self._dataset)
        self._source, self._model = model, copy.deepcopy(model)
        self._loss_fn, self._make_optimizer = loss_fn, optimizer
        if not (trained := [p for p in self._model.parameters() if p.requires_grad]):
            raise InputError("the model has no parameter to train")
        self._device = trained[0].device
        order = torch.randperm(self.examples, generator=torch.Generator().manual_seed(0)).tolist()
        cut = min(math.ceil(HELD_OUT * self.examples), MOST_HELD_OUT)
        self._held_out, self._training = order[:cut], order[cut:]
        self._meter = NoiseMeter(suspicious=False)
        if any(map(nn.parameter.is_lazy, trained)):
            self._loss(self._batch(self._training[:2]))
            self._source = copy.deepcopy(self._model)

    def new_optimizer(self) -> Optimizer:
        """At the rate that it comes with, or else at 0.01."""
        make, model = self._make_optimizer, self._model
        if make is None and hasattr(model, "configure_optimizers"):
            return _only_optimizer(model.configure_optimizers())  # type: ignore[operator]
        kind: Any = make or torch.optim.AdamW
        if isinstance(kind, Optimizer) or not callable(kind):
            raise InputError(
                "optimizer must make one, as torch.optim.AdamW or a partial of it does"
            )
        takes_model = getattr(kind, "func", kind) is Muon
        given = model if takes_model else [p for p in model.parameters() if p.requires_grad]
        rate = inspect.signature(kind).parameters.get("lr")
        needs_rate = rate is not None and rate.default is rate.empty
        return cast(Optimizer, kind(given, lr=0.01) if needs_rate else kind(given))

    def seconds_for(self, batch: int) -> float:
        """Of the fastest of a few steps, loading included."""
        optimizer, batches, times = self._start(), self._batches(batch), []
        for group in optimizer.param_groups:
            group["lr"] = 0.0
        for _ in range(TIMED_STEPS):
            start = time.perf_counter()
            self._step(optimizer, next(batches), batch, None)
            synchronize(self._device)
            times.append(time.perf_counter() - start)
        return min(times)

    def pilot(self, batch: int, rate: float, steps: int) -> tuple[float, float]:
        """The held-out loss and the noise scale after a warm-up and a linear decay."""
        optimizer, first = self._start(), None
        own = [float(group["lr"]) for group in optimizer.param_groups]
        decider = Decider(FixedController(smoothing=0.9))
        every = max(steps // (2 * READINGS), 1)
        for step, examples in enumerate(itertools.islice(self._batches(batch), steps)):
            progress = (step + 0.5) / steps
            peak = rate * min(progress / WARM_UP, (1 - progress) / (1 - WARM_UP))
            for group, start in zip(optimizer.param_groups, own, strict=True):
                group["lr"] = peak * (start / max(own) if max(own) else 1)
            is_measured = progress > 0.5 and step % every == 0
            loss = self._step(optimizer, examples, batch, decider if is_measured else None)
            if has_blown_up(loss, first := loss if first is None else first):
                return math.inf, math.nan
        return self._held_out_loss(examples_to_judge(batch * steps), batch), decider.noise_scale

    def _start(self) -> Optimizer:
        torch.default_generator.manual_seed(0)
        self._model.load_state_dict(self._source.state_dict())
        self._model.train()
        if self._source.training:  # the parts that were put in evaluation mode stay so
            for ours, theirs in zip(self._model.modules(), self._source.modules(), strict=True):
                ours.training = theirs.training
        return self.new_optimizer()

    def _step(self, optimizer: Optimizer, batch: Any, size: int, decider: Decider | None) -> float:
        optimizer.zero_grad()
        with torch.enable_grad():
            if decider is None:
                (loss := self._loss(batch)).backward()
            else:
                with self._meter.watch(self._model, batch) as begin_backward:
                    begin_backward(loss := self._loss(batch))
                    loss.backward()
        reading = self._meter.read(examples=size)
        if decider is not None:
            decider.update(reading)
        optimizer.step()
        return loss.item()

    def _held_out_loss(self, most: int, size: int) -> float:
        ids = self._held_out[:most]
        self._model.eval()
        with torch.no_grad():
            parts = list(itertools.batched(ids, size, strict=False))
            return sum(self._loss(self._batch(part)).item() * len(part) for part in parts) / len(
                ids
            )

    def _batches(self, size: int) -> Iterator[Any]:
        return map(
            self._batch, itertools.batched(itertools.cycle(self._training), size, strict=True)
        )

    def _batch(self, ids: Any) -> Any:
        if fetch := getattr(self._dataset, "__getitems__", None):
            examples = fetch(list(ids))
        else:
            examples = [self._dataset[each] for each in ids]
        return map_tensors(lambda tensor: upload(tensor, self._device), self._collate(examples))

    def _loss(self, batch: Any) -> Tensor:
        model: Any = self._model
        if self._loss_fn is not None:
            if not (isinstance(batch, tuple | list) and len(batch) == 2):
                raise InputError("with a loss_fn, each example must be a pair (input, target)")
            result = self._loss_fn(model(batch[0]), batch[1])
        elif hasattr(model, "training_step"):
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*self.log")  # there is no Trainer to log to
                takes_index = len(inspect.signature(model.training_step).parameters) > 1
                result = model.training_step(batch, *[0] * takes_index)
        elif isinstance(batch, Mapping):
            result = model(**batch)
        else:
            raise InputError("advise needs a loss_fn, a training_step, or dicts for a model's loss")
        loss = result.get("loss") if isinstance(result, Mapping) else result
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            raise InputError("the loss must be one number: the mean over the batch")
        return loss


def _examples_of(model: nn.Module, given: Any) -> tuple[Any, Callable[[list[Any]], Any]]:
    """The data set and its way to make a batch, from itself, a loader or what has a loader."""
    given = model if given is None else given
    if hasattr(given, "train_dataloader"):
        given = given.train_dataloader()
    collate = default_collate
    if isinstance(given, DataLoader):
        if given.batch_sampler is None:
            raise InputError("advise needs single examples, and this loader's are batches already")
        given, collate = given.dataset, given.collate_fn
    if isinstance(given, IterableDataset | nn.Module) or not isinstance(given, Sized):
        raise InputError("advise needs a dataset that has a length and can be indexed")
    if len(given) < 32:
        raise InputError(f"advise needs at least 32 examples, and the dataset has {len(given)}")
    return given, collate


def _only_optimizer(configured: Any) -> Optimizer:
    """From any of the forms that `configure_optimizers` may return."""
    if isinstance(configured, Mapping):
        return _only_optimizer(configured["optimizer"])
    if isinstance(configured, tuple | list):
        is_with_schedules = len(configured) == 2 and isinstance(configured[0], list)
        found = configured[0] if is_with_schedules else configured
        if len(found) == 1:
            return _only_optimizer(found[0])
    if not isinstance(configured, Optimizer):
        raise InputError("advise needs configure_optimizers to give one optimizer")
    return configured
