"""Recurrent layers as the loop of plain operations that a CPU runs anyway."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from noisebatch.noise.recurrent.call import RecurrentCall, State
from noisebatch.noise.rules.base import Arguments, Call, named, serves
from noisebatch.noise.rules.dense import Linear
from noisebatch.noise.shares import Shares

Tapped = Callable[..., Tensor]  # runs an operation on its arguments, and taps it


def hidden_offsets(states: list[Tensor], weight: Tensor, bias: Tensor | None, rows: int) -> Tensor:
    """What every step adds to its product with the state. Its gradient is that of the products."""
    zeros = weight[:, 0] * 0  # so that the weight waits for the tap
    return (zeros if bias is None else zeros + bias).expand(rows, -1)


@serves(hidden_offsets)
class HiddenProducts(Linear):
    signature = named("states weight bias rows")

    def replaces(self, arguments: Arguments) -> bool:
        return False

    def save(self, arguments: Arguments, output: Tensor) -> Any:
        return None

    def shares(self, call: Call, wanted: Mapping[str, Tensor]) -> dict[str, Shares]:
        call.arguments["input"] = torch.cat(call.arguments["states"]).to(call.grads.dtype)
        return super().shares(call, wanted)


def _lstm(from_input: Tensor, from_state: Tensor, state: State) -> State:
    admit, keep, new, emit = (from_input + from_state).chunk(4, 1)
    cell = keep.sigmoid() * state[1] + admit.sigmoid() * new.tanh()
    return emit.sigmoid() * cell.tanh(), cell


def _gru(from_input: Tensor, from_state: Tensor, state: State) -> State:
    (reset, keep, new), own = from_input.chunk(3, 1), from_state.chunk(3, 1)
    new = (own[2] * (reset + own[0]).sigmoid_()).add_(new).tanh_()
    return (((state[0] - new) * (keep + own[1]).sigmoid_()).add_(new),)


CELLS: dict[Any, Callable[[Tensor, Tensor, State], State]] = {
    torch.lstm: _lstm,
    torch.gru: _gru,
    torch.rnn_tanh: lambda from_input, from_state, _: ((from_input + from_state).tanh_(),),
    torch.rnn_relu: lambda from_input, from_state, _: ((from_input + from_state).relu_(),),
}


def is_a_loop_anyway(call: RecurrentCall) -> bool:
    """Whether torch has no fused kernel for it, and it has no projection."""
    is_fused = call.func is torch.lstm and call.running is None
    is_plain = len(call.weights) == call.layers * call.ways * (2 + 2 * call.has_bias)
    return call.inputs.is_cpu and is_plain and not (is_fused or torch.is_autocast_enabled("cpu"))


def unrolled(call: RecurrentCall, tapped: Tapped) -> State:
    steps, count = call.inputs.shape[:2]
    running = [count] * steps if call.running is None else call.running.tolist()
    rows, each, ends = call.inputs.flatten(0, -2), 2 + 2 * call.has_bias, []
    for layer in range(call.layers):
        inputs, outputs = functional.dropout(rows, call.dropout) if layer else rows, []
        for place in range(layer * call.ways, (layer + 1) * call.ways):
            input_weight, weight, *biases = call.weights[place * each :][:each]
            input_bias, bias = biases or (None, None)
            states: list[Tensor] = []
            from_input = tapped(functional.linear, inputs, input_weight, input_bias)
            offsets = tapped(hidden_offsets, states, weight, bias, len(inputs))
            pairs = list(zip(from_input.split(running), offsets.split(running), strict=True))
            order, start = -1 if place % call.ways else 1, tuple(s[place] for s in call.start)
            output, end, before = _sweep(CELLS[call.func], pairs[::order], start, weight.T)
            states += before[::order]
            outputs.append(torch.cat(output[::order]))
            ends.append(end)
        rows = torch.cat(outputs, 1) if call.ways == 2 else outputs[0]
    rows = rows.unflatten(0, (steps, count)) if call.running is None else rows
    return call.returning(rows, *map(torch.stack, zip(*ends, strict=True)))


def _sweep(
    cell: Callable[..., State], steps: list[tuple[Tensor, Tensor]], state: State, weight: Tensor
) -> tuple[list[Tensor], State, list[Tensor]]:
    """Each step's output, the last state, and the state that each step began with."""
    outputs, before = [], []
    for from_input, offset in steps:
        is_short = (count := from_input.shape[0]) < state[0].shape[0]
        active = tuple(part[:count] for part in state) if is_short else state
        before.append(active[0].detach())
        new = cell(from_input, torch.addmm(offset, active[0], weight), active)
        outputs.append(new[0])
        pairs = zip(new, state, strict=True)
        state = tuple(torch.cat([a, b[count:]]) for a, b in pairs) if is_short else new
    return outputs, state, before
