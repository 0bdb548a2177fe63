"""Finds by experiment which axis holds the examples, in the batch and in every layer.

The model runs twice on the same random stream, the second time with half of the examples
replaced. An axis holds the examples if the rows of the other half stayed as they were.
"""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from noisebatch.noise.engines.taps import SecondOrderError, Tap, TapKey, tapped, uncompiled
from noisebatch.noise.layout.axes import BatchLayout, RowLayout
from noisebatch.noise.loss_weights import LossWeight
from noisebatch.noise.rules.normalization import freeze_batch_statistics
from noisebatch.tensors.nested import tensors_in
from noisebatch.tensors.norms import widen
from noisebatch.tensors.sandbox import Losses, backward, sandbox

LOSS = "<loss>"
TOLERANCE = 1e-4
HALF_PRECISION_TOLERANCE = 5e-2
LONGEST_WAIT = 100  # passes between two experiments


@dataclass(frozen=True)
class Plan:
    """What the experiment found.

    Attributes:
        rows: each layer's layout; None if no axis holds its examples. A layer that the experiment
            did not reach, or did not move, is absent.
        tappable: False if the loss differentiates a gradient, which taps cannot follow.
        mixes_examples: some layer's inputs depend on more than one example.
        reused: the layers whose parameters take part in more than one call.
    """

    batch: BatchLayout
    rows: dict[TapKey, RowLayout | None]
    tappable: bool = True
    mixes_examples: bool = False
    reused: frozenset[str] = frozenset()


@dataclass(frozen=True)
class _Trace:
    """One number for each row of a layer's inputs and output gradients."""

    inputs: Tensor
    grads: Tensor
    grad_tolerance: float


def _fingerprint(tensor: Tensor, row_shape: torch.Size) -> Tensor:
    rows = widen(tensor).reshape(*row_shape, -1)
    generator = torch.Generator().manual_seed(0)
    direction = torch.randn(rows.shape[-1], generator=generator, device="cpu").to(rows)
    return (rows @ direction).cpu().double()


class _Recorder:
    def __init__(self) -> None:
        self.traces: defaultdict[TapKey, list[_Trace]] = defaultdict(list)
        self.users: defaultdict[Tensor, list[str]] = defaultdict(list)

    def stand_in(self, tap: Tap, parameter: Tensor) -> Tensor:
        return parameter

    def gradients(self, tap: Tap, inputs: Tensor, output_grads: Tensor) -> list[None]:
        tolerance = HALF_PRECISION_TOLERANCE if output_grads.element_size() < 4 else TOLERANCE
        prints = (_fingerprint(tensor, tap.row_shape) for tensor in (inputs, output_grads))
        self.traces[tap.key].append(_Trace(next(prints), next(prints), tolerance))
        for parameter in tap.parameters.values():
            self.users[parameter].append(tap.name)
        return [None] * len(tap.parameters)


def _record(model: nn.Module, losses: Losses, batch: Any) -> _Recorder:
    recorder = _Recorder()
    with sandbox(model), tapped(model, recorder), LossWeight() as entropies:
        freeze_batch_statistics(model)
        for loss in losses(batch):
            backward(loss)
    for scores, targets in entropies.rows:
        by_row = scores.detach().movedim(min(1, scores.ndim - 1), -1).nan_to_num(neginf=0)
        rows = _fingerprint(by_row, targets.shape) + targets.clamp(min=-1).cpu()
        recorder.traces[LOSS, rows.ndim].append(_Trace(rows, torch.zeros_like(rows), TOLERANCE))
    return recorder


def _stayed(before: Tensor, after: Tensor, tolerance: float, up_to_scale: bool = False) -> bool:
    if up_to_scale and before.any() and after.any():  # a weighted mean's divisor changes
        before, after = before / before.norm(), after / after.norm()
    return bool((after - before).norm() <= tolerance * before.norm())


@dataclass(frozen=True)
class _Verdict:
    layouts: list[RowLayout] | None  # None if nothing moved, so that nothing was learnt
    inputs_mixed: bool = False
    grads_mixed: bool = False


def _judge(before: _Trace, after: _Trace, kept: Tensor) -> _Verdict:
    if before.inputs.shape != after.inputs.shape:
        return _Verdict([])
    candidates = RowLayout.candidates(before.inputs.shape, len(kept))

    def passing(old: Tensor, new: Tensor, tolerance: float, scaled: bool) -> list[RowLayout] | None:
        if _stayed(old, new, tolerance, scaled) or not old.isfinite().all():
            return None

        def others(rows: Tensor, layout: RowLayout) -> Tensor:
            return layout.arrange(rows, rows.ndim, len(kept))[kept]

        return [c for c in candidates if _stayed(others(old, c), others(new, c), tolerance, scaled)]

    by_inputs = passing(before.inputs, after.inputs, TOLERANCE, False)
    by_grads = passing(before.grads, after.grads, before.grad_tolerance, True)
    if by_inputs is None:  # the same for all examples, as positions are
        return _Verdict(by_grads if candidates else [])
    by_both = [layout for layout in by_inputs if layout in (by_grads or by_inputs)]
    return _Verdict(by_both or by_inputs, inputs_mixed=not by_inputs, grads_mixed=by_grads == [])


def _test_layout(
    model: nn.Module, losses: Losses, batch: Any, layout: BatchLayout
) -> tuple[Plan, int]:
    """The plan if the batch has this layout, and how many signs speak against it."""
    count = layout.count(batch)
    order = torch.randperm(count, generator=torch.Generator().manual_seed(0), device="cpu")
    replaced, donors = order[: count // 2], order[count - count // 2 :]
    same = torch.arange(count, device="cpu")
    altered = same.index_put((replaced,), donors)
    first, second = (_record(model, losses, layout.take(batch, i)) for i in (same, altered))
    before, after = first.traces, second.traces
    reused = frozenset(name for names in first.users.values() if len(names) > 1 for name in names)
    rows: dict[TapKey, RowLayout | None] = {}
    objections, mixed = 0, False
    for key, traces in before.items():
        if len(traces) != len(after[key]):
            rows[key] = None
            continue
        verdicts = [_judge(*pair, altered == same) for pair in zip(traces, after[key], strict=True)]
        objections += sum(verdict.inputs_mixed + verdict.grads_mixed for verdict in verdicts)
        mixed |= any(verdict.inputs_mixed for verdict in verdicts)
        if options := [verdict.layouts for verdict in verdicts if verdict.layouts is not None]:
            rows[key] = next((o for o in options[0] if all(o in each for each in options)), None)
    # Rows may be shuffled on the way, but where the loss keeps them apart, the layout is right.
    if any(name == LOSS and found for (name, _), found in rows.items()):
        objections = 0
    return Plan(layout, rows, mixes_examples=mixed, reused=reused), objections


def _order_matters(model: nn.Module, losses: Losses, batch: Any, layout: BatchLayout) -> bool:
    """Whether the loss changes when the supposed examples change places."""

    def loss_of(index: Tensor) -> Tensor:
        with sandbox(model), uncompiled():
            model.eval()
            return sum(losses(layout.take(batch, index)), torch.zeros(())).detach().cpu().double()

    index = torch.arange(layout.count(batch))
    return not _stayed(loss_of(index), loss_of(index.roll(1)), TOLERANCE / 10)


def make_plan(model: nn.Module, losses: Losses, batch: Any, layouts: list[BatchLayout]) -> Plan:
    """Try each layout of the batch, until one meets no objection."""
    tested: list[tuple[Plan, int]] = []
    for layout in layouts:
        if layout.count(batch) < 2:  # one example cannot be mixed with another
            tested.append((Plan(layout, {}), int(any(plan.rows for plan, _ in tested)) * 2))
            continue
        try:
            try:
                plan, objections = _test_layout(model, losses, batch, layout)
            except SecondOrderError:
                plan, objections = Plan(layout, {}, tappable=False), 0
            if not plan.rows and len(layouts) > 1:
                objections += _order_matters(model, losses, batch, layout)
        except (RuntimeError, IndexError, ValueError):
            if not tested:
                raise
            continue  # a wrong layout can make a batch that the model rejects
        tested.append((plan, objections))
        if not objections:
            break
    return min(tested, key=lambda result: result[1])[0]


class Planner:
    """Plans for a model once, and again when its batches change form or an unseen layer runs."""

    def __init__(self) -> None:
        self.plan: Plan | None = None
        self._stale = False
        self._form: list[int] = []
        self._passes = self._replan_at = 0

    def mark_stale(self) -> None:
        """A pass has met a layer that the plan does not know."""
        self._stale = True

    def plan_for(self, model: nn.Module, batch: Any, losses: Losses, axis: int | None) -> Plan:
        self._passes += 1
        form = [tensor.ndim for tensor in tensors_in(batch)]
        replan = self._stale and self._passes >= self._replan_at
        if self.plan is not None and form == self._form and not replan:
            return self.plan
        if axis is None:
            layouts = BatchLayout.candidates(batch)
        else:
            layouts = [BatchLayout(tuple(min(axis, dims - 1) if dims else None for dims in form))]
        if layouts[0].count(batch) < 2:  # nothing to split, and nothing to learn from
            return Plan(layouts[0], {})
        self.plan, self._form = make_plan(model, losses, batch, layouts), form
        # A layer that never shows its axis is tried ever less often.
        self._replan_at = self._passes + min(self._passes, LONGEST_WAIT) if replan else 0
        self._stale = False
        return self.plan
