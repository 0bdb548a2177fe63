"""Models and batches that a measurement could silently misread."""

import copy
import gc
import math
import weakref
from functools import partial

import pytest
import torch
from support import oracle
from torch import nn
from torch.nn import functional
from torch.nn.utils.parametrizations import weight_norm
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from noisebatch import measure_noise, register_rule
from noisebatch.errors import InputError
from noisebatch.noise.rules import convolution

N = 8  # examples, positions, features and classes alike, so that no shape gives an axis away


class Net(nn.Module):
    def __init__(self, compute, **parts):
        super().__init__()
        self.compute = compute
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.compute(self, x)


def dense():
    return nn.Linear(N, N)


def attention(**options):
    return nn.TransformerEncoderLayer(N, 2, N, dropout=0, **options)


def tied():
    net = Net(
        lambda m, x: m.head(m.table(x.argmax(-1)).tanh()), table=nn.Embedding(N, N), head=dense()
    )
    net.head.weight = net.table.weight
    return net


def gradient_penalty(m, x):
    x = x.detach().requires_grad_()
    output = m.b(m.a(x).tanh())
    return output + torch.autograd.grad(output.sum(), x, create_graph=True)[0]


def adversarial(m, x):
    x = x.detach().requires_grad_()
    return m.a(x + 0.1 * torch.autograd.grad(m.a(x).square().sum(), x)[0])


def checkpointed(reentrant, twice=False):
    def compute(m, x):
        x = checkpoint(lambda h: m.b(h).tanh(), m.a(x), use_reentrant=reentrant)
        return checkpoint(m.b, x, use_reentrant=reentrant) if twice else x

    return Net(compute, a=dense(), b=dense())


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(_, x):
        return x.clone()

    @staticmethod
    def backward(_, gradient):
        assert gradient.isfinite().all(), "only the real backward pass may run this"
        return -gradient


class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x * weight

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        return gradient * weight, (gradient * x).sum((0, 1))


def masked():
    model = nn.Sequential(dense(), dense())
    model[0].weight.register_hook(torch.triu)
    return model


class Doubled(nn.Linear):
    def forward(self, x):
        return super().forward(2 * x)


def with_weight(compute, *shape):
    return Net(compute, a=dense(), w=nn.Parameter(torch.randn(shape)))


def overwritten(m, x):
    hidden = m.a(x)
    hidden[x[..., 0] > 0] = m.w
    return hidden


def routed(m, x):
    rows = x.flatten(0, 1)
    output = torch.zeros_like(rows)
    for expert in range(2):
        (chosen,) = torch.where((rows[:, 0] > 0) == expert)
        output.index_add_(
            0,
            chosen,
            functional.linear(m.a(rows[None, chosen][0] if expert else rows[chosen]), m.w[expert]),
        )
    return output.view_as(x)


def packed(m, x):
    lengths = (x[:, 0] > 0).sum(1).clamp(min=1)
    rows = nn.utils.rnn.pack_padded_sequence(m.a(x), lengths, True, enforce_sorted=False)
    output, last = m.r(rows)
    return nn.utils.rnn.pad_packed_sequence(output, True, total_length=N)[0] + last[0][0, :, None]


def unrolled(m, x):
    state, outputs = m.w.expand(len(x), N), []
    for step in x.unbind(1):
        outputs.append(state := m.cell(step, state))
    return torch.stack(outputs, 1)


def bags(**options):
    def compute(m, x):
        ids = x.argmax(-1)
        if "include_last_offset" not in options:
            return m.bag(ids)[:, None] + x
        kept = x[..., 0] > -1
        offsets = functional.pad(kept.sum(1).cumsum(0), (1, 0))
        return m.bag(ids[kept], offsets, x[..., 1][kept])[:, None] + x

    return Net(compute, bag=nn.EmbeddingBag(N, N, **options))


def selectively(m, x):
    contexts = partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])
    return checkpoint(lambda h: m.b(m.a(h).tanh()), x, use_reentrant=False, context_fn=contexts)


def partly_zeroed(m, x):
    (bias := m.a.bias.clone())[2:5].zero_()
    return functional.linear(x, m.a.weight, bias)


def zeroed():
    model = nn.Sequential(dense(), nn.Tanh(), dense())
    nn.init.zeros_(model[-1].weight)
    return model


def attending(m, x):
    return functional.scaled_dot_product_attention(*[m.a(x)[:, None]] * 3, m.w)[:, 0]


CASES = {
    "frozen and unused": lambda: Net(
        lambda m, x: m.b(m.a(x)), a=dense().requires_grad_(False), b=dense(), c=dense()
    ),
    "result thrown away": lambda: Net(lambda m, x: (m.a(x), m.b(x))[1], a=dense(), b=dense()),
    "a head that starts at zero": zeroed,
    "tied": tied,
    "tied through a transpose": lambda: with_weight(
        lambda m, x: m.w[x.argmax(-1)].tanh() @ m.w.T, N, N
    ),
    "called twice": lambda: Net(lambda m, x: m.a(m.a(x).tanh()), a=dense()),
    "in place": lambda: Net(lambda m, x: m.b(m.a(x).relu_()).mul_(2), a=dense(), b=dense()),
    "checkpointed": lambda: checkpointed(False, twice=True),
    "checkpointed and parametrized": lambda: Net(
        lambda m, x: checkpoint(m.a, x, use_reentrant=False), a=weight_norm(dense())
    ),
    "checkpointed selectively": lambda: Net(selectively, a=dense(), b=dense()),
    "standardized weights": lambda: with_weight(
        lambda m, x: m.a(x) @ functional.batch_norm(m.w, None, None, training=True), N, N
    ),
    "a bias that is partly zeroed": lambda: Net(partly_zeroed, a=dense()),
    "reentrant": lambda: checkpointed(True),
    "transposed inside": lambda: Net(
        lambda m, x: m.a(x.transpose(0, 1)).transpose(0, 1), a=dense()
    ),
    "flattened": lambda: Net(lambda m, x: m.a(x.flatten(0, 1)).view_as(x), a=dense()),
    "flattened time first": lambda: Net(
        lambda m, x: m.a(x.transpose(0, 1).flatten(0, 1)).view(N, -1, N).transpose(0, 1), a=dense()
    ),
    "broadcast positions": lambda: Net(
        lambda m, x: m.a(x + m.p(torch.arange(N))).tanh(), a=dense(), p=nn.Embedding(N, N)
    ),
    "positions for each example": lambda: Net(
        lambda m, x: m.a(x + m.p(torch.arange(N).repeat(len(x), 1))),
        a=dense(),
        p=nn.Embedding(N, N),
    ),
    "a scale": lambda: with_weight(lambda m, x: m.a(x) * (1 + m.w), N),
    "a temperature": lambda: with_weight(lambda m, x: m.a(x) / m.w.exp()),
    "added in place": lambda: with_weight(lambda m, x: m.a(x).add_(m.w[:N]).tanh(), 2 * N, N),
    "overlapping views": lambda: with_weight(lambda m, x: (x * m.w[1:]).tanh() * m.w[:-1], N + 1),
    "a class token": lambda: with_weight(
        lambda m, x: m.a(torch.cat([m.w.expand(len(x), 1, N), x[:, 1:]], 1)).cumsum(1), 1, 1, N
    ),
    "repeated queries": lambda: with_weight(
        lambda m, x: m.a(m.w.repeat(len(x), 2, 1)) * x, N // 2, N
    ),
    "a mask token": lambda: with_weight(overwritten, N),
    "an attention bias": lambda: with_weight(attending, N, N),
    "an operation with no rule": lambda: with_weight(
        lambda m, x: torch.einsum("bti,tij->btj", m.a(x), m.w), N, N, N
    ),
    "routed rows": lambda: with_weight(routed, 2, N, N),
    "weight also used outside": lambda: Net(
        lambda m, x: functional.linear(m.a(x).tanh(), m.a.weight), a=dense()
    ),
    "subclass": lambda: nn.Sequential(Doubled(N, N, bias=False), dense()),
    "parametrized": lambda: weight_norm(dense()),
    "attention": lambda: attention(batch_first=True),
    "transposed convolution": lambda: nn.Sequential(
        nn.Conv1d(N, N, 2, 2),
        nn.InstanceNorm1d(N, affine=True),
        nn.PReLU(N),
        nn.ConvTranspose1d(N, N, 3, 2, 1, 1, groups=2),
    ),
    "three dimensions": lambda: Net(
        lambda m, x: m.b(m.a(x.view(-1, 1, 4, 4, 4))).view_as(x),
        a=nn.Conv3d(1, 3, 2),
        b=nn.ConvTranspose3d(3, 1, 2),
    ),
    "recurrent": lambda: Net(
        lambda m, x: m.a(m.r(m.r(x)[0])[0]), r=nn.RNN(N, N, 2, batch_first=True), a=dense()
    ),
    "packed sequences": lambda: Net(packed, a=dense(), r=nn.LSTM(N, N)),
    "a cell and a learnt state": lambda: Net(
        unrolled, cell=nn.GRUCell(N, N), w=nn.Parameter(torch.randn(N))
    ),
    "sparse table": lambda: Net(
        lambda m, x: m.table(x.argmax(-1)), table=nn.Embedding(N, N, sparse=True)
    ),
    "bags": lambda: bags(padding_idx=1),
    "bags by their largest": lambda: bags(mode="max"),
    "weighted bags with offsets": lambda: bags(mode="sum", include_last_offset=True),
    "a function of the user's between layers": lambda: Net(
        lambda m, x: m.b(Reversed.apply(m.a(x))), a=dense(), b=dense()
    ),
    "gradient taken inside": lambda: Net(adversarial, a=dense()),
}
# These are estimated: each model, and the parameters that must be named.
UNREAD = {
    "shuffled inside": (
        lambda: Net(lambda m, x: m.b(m.a(x.roll(3, 0)).roll(-3, 0)), a=dense(), b=dense()),
        "a.weight, a.bias",
    ),
    "gradient penalty": (lambda: Net(gradient_penalty, a=dense(), b=dense()), "a.weight, b.weight"),
    "a weight in the user's function": (
        lambda: with_weight(lambda m, x: Scaled.apply(m.a(x), m.w), N),
        "w",
    ),
    "a masked gradient": (masked, "0.weight"),
}


def cross_entropy(outputs, targets, **options):
    return functional.cross_entropy(outputs.reshape(-1, N), targets.reshape(-1), **options)


def named(caplog):
    return ", ".join(record.args[0] for record in caplog.records if record.name == "noisebatch")


def assert_read_exactly(model, loss_fn=cross_entropy, device="cpu", **options):
    for count in (N, 7, N):  # the second does not divide, and meets a plan made for the first
        x, y = torch.randn(count, N, N), torch.randint(N, (count, N))
        expected = oracle.loop(model.cpu(), loss_fn, x, y, 2)
        model.to(device).zero_grad()
        reading = measure_noise(model, loss_fn, x.to(device), y.to(device), 2, **options)
        oracle.assert_matches(reading, expected)
        oracle.assert_gradient(model, expected.mean)


@pytest.mark.parametrize("case", CASES)
def test_model(case, device):
    assert_read_exactly(CASES[case](), device=device, engine="one_pass")


@pytest.mark.parametrize("case", ["tied", "parametrized", "routed rows", "overlapping views"])
def test_weights_too_large_to_hold_all_their_shares(case, device, small_blocks):
    assert_read_exactly(CASES[case](), device=device, engine="one_pass")


@pytest.mark.parametrize("case", UNREAD)
def test_what_cannot_be_read_is_named_estimated_and_trained_as_ever(case, caplog):
    make, names = UNREAD[case]
    model, readings, gradients = make(), [], []
    for _ in range(200):
        x, y = torch.randn(N, N, N), torch.randint(N, (N, N))
        gradients.append(oracle.flat_gradient(model, cross_entropy(model(x), y)))
        model.zero_grad()
        readings.append(measure_noise(model, cross_entropy, x, y, 2).example_variance)
        oracle.assert_gradient(model, gradients[-1])
    assert named(caplog) == names
    true = N * torch.stack(gradients).var(0).sum().item()
    assert sum(readings) / len(readings) == pytest.approx(true, rel=0.1)
    with pytest.raises(InputError, match=f"cannot measure {names}; use engine auto"):
        measure_noise(model, cross_entropy, x, y, 2, engine="one_pass")


@pytest.mark.parametrize("case", ["shuffled inside", "gradient penalty"])
def test_the_loop_engine_reads_those_exactly(case):
    assert_read_exactly(UNREAD[case][0](), engine="loop")


def test_a_gradient_penalty_that_first_comes_later_is_trained_rightly():
    model = Net(lambda m, x: m.b(m.a(x).tanh()), a=dense(), b=dense())
    assert_read_exactly(model)
    model.compute = gradient_penalty
    x, y = torch.randn(N, N, N), torch.randint(N, (N, N))
    expected = oracle.flat_gradient(model, cross_entropy(model(x), y))
    model.zero_grad()
    measure_noise(model, cross_entropy, x, y, 2)
    oracle.assert_gradient(model, expected)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoints_with_buffers_under_autocast_leave_no_trace(reentrant):
    def block(m, x):
        return m.norm(m.b(x) + m.w[m.places])

    def compute(m, x):
        with torch.autocast("cpu", torch.bfloat16):
            return checkpoint(block, m, m.a(x), use_reentrant=reentrant).float()

    model = Net(compute, a=dense(), b=dense(), norm=nn.BatchNorm1d(N), w=nn.Parameter(torch.eye(N)))
    model.register_buffer("places", torch.randperm(N))
    plain = copy.deepcopy(model)
    for _ in range(2):
        x, y = torch.randn(N, N, N), torch.randint(N, (N, N))
        model.zero_grad()
        measure_noise(model, cross_entropy, x, y, 2, engine="one_pass")
        oracle.assert_gradient(model, oracle.flat_gradient(plain, cross_entropy(plain(x), y)), 0.02)
    torch.testing.assert_close(model.state_dict(), plain.state_dict())


def test_a_head_on_the_masked_positions_alone():
    model, x, y = (
        nn.Sequential(dense(), nn.Tanh(), dense()),
        torch.randn(N, N, N),
        torch.randint(N, (N, N)),
    )
    y[torch.rand(N, N) > 0.4] = -100
    expected = oracle.loop(model, cross_entropy, x, y, 2, lambda y: (y >= 0).sum())
    masked = Net(lambda m, x: m.net[2](m.net[:2](x)[y >= 0]), net=model)
    for _ in range(2):
        reading = measure_noise(
            masked, lambda o, t: cross_entropy(o, t[t >= 0]), x, y, 2, engine="one_pass"
        )
        oracle.assert_matches(reading, expected)


def test_a_square_batch_leaves_the_axis_open():
    model = Net(lambda m, x: m.a(m.r(x)[0]), r=nn.GRU(N, N), a=dense())
    for steps in (N, 4, 6):
        x, y = torch.randn(steps, N, N), torch.randint(N, (steps, N))
        expected = oracle.loop(model, cross_entropy, x, y, 2, axis=1)
        oracle.assert_matches(measure_noise(model, cross_entropy, x, y, 2), expected)


def test_rows_that_cannot_be_followed_do_not_make_time_the_example_axis(caplog):
    model = Net(lambda m, x: torch.cat([m.b(h) for h in m.a(x).chunk(2)]), a=dense(), b=dense())
    reading = measure_noise(model, cross_entropy, torch.randn(N, 6, N), torch.randint(N, (N, 6)), 2)
    assert (reading.batch_size, named(caplog)) == (N, "b.weight, b.bias")


def test_lazy_and_traced_layers(caplog):
    model = nn.Sequential(nn.LazyLinear(N), nn.Tanh(), torch.fx.symbolic_trace(dense()))
    for _ in range(4):
        x, y = torch.randn(N, N, N), torch.randint(N, (N, N))
        model.zero_grad()
        assert measure_noise(model, cross_entropy, x, y, 2).is_finite
        gradient = oracle.current_gradient(model.parameters())
        torch.testing.assert_close(
            gradient, oracle.flat_gradient(model, cross_entropy(model(x), y))
        )
    assert not caplog.records


@pytest.mark.parametrize("kind", [nn.Conv2d, nn.ConvTranspose2d])
@pytest.mark.parametrize(("stride", "padding"), [(1, 1), ((2, 3), (0, 1))])
def test_wide_convolutions_are_read_from_patches(kind, stride, padding, monkeypatch):
    monkeypatch.setattr(convolution, "SMALL_CALL", 1)
    calls, from_patches = [], convolution._Kernel._from_patches
    spy = lambda *args: calls.append(1) or from_patches(*args)  # noqa: E731
    monkeypatch.setattr(convolution._Kernel, "_from_patches", spy)
    layer = kind(64, 64, (3, 2), stride, padding)
    model = nn.Sequential(layer, nn.Tanh(), nn.AdaptiveMaxPool2d(1), nn.Flatten()).double()
    model.to(memory_format=torch.channels_last)
    loss = functional.cross_entropy
    for count in (8, 8, 7):
        x = torch.randn(count, 6, 7, 64).double().movedim(-1, 1)
        y = torch.randint(64, (count,))
        expected = oracle.flat_gradient(model, loss(model(x), y))
        by_loop = measure_noise(copy.deepcopy(model), loss, x, y, 2, engine="loop")
        model.zero_grad()
        reading = measure_noise(model, loss, x, y, 2, engine="one_pass")
        torch.testing.assert_close(oracle.current_gradient(model.parameters()), expected)
        assert reading.grad_variance == pytest.approx(by_loop.grad_variance, rel=1e-9)
    assert len(calls) >= 2, "an uneven batch may lose its layout"


def test_complex_weights_train_as_ever():
    parts = {"a": dense(), "b": nn.Linear(N, N, dtype=torch.cfloat)}
    model = Net(lambda m, x: m.b(torch.fft.fft(m.a(x))).abs(), **parts)
    for _ in range(4):
        x, y = torch.randn(N, N, N), torch.randint(N, (N, N))
        expected = oracle.flat_gradient(model, cross_entropy(model(x), y))
        model.zero_grad()
        reading = measure_noise(model, cross_entropy, x, y, 2)
        torch.testing.assert_close(oracle.current_gradient(model.parameters()), expected)
        assert reading.grad_norm == pytest.approx(expected.norm().item(), rel=1e-5)
        assert reading.is_finite


def test_a_weight_in_two_reentrant_checkpoints_is_read_from_the_second_step():
    model = checkpointed(True, twice=True)
    measure_noise(model, cross_entropy, torch.randn(N, N, N), torch.randint(N, (N, N)), 2)
    assert_read_exactly(model)


def test_a_penalty_in_the_loss_counts_in_the_norm_and_not_in_the_variance():
    model, x, y = dense(), torch.randn(N, N, N), torch.randint(N, (N, N))
    expected = oracle.loop(model, cross_entropy, x, y, 2)
    for _ in range(2):
        model.zero_grad()
        reading = measure_noise(
            model,
            lambda o, t: cross_entropy(o, t) + model.weight.square().sum(),
            x,
            y,
            2,
            engine="one_pass",
        )
        assert reading.grad_variance == pytest.approx(expected.grad_variance, rel=1e-4)
        whole = oracle.current_gradient(model.parameters()).norm().item()
        assert reading.grad_norm == pytest.approx(whole) != pytest.approx(expected.grad_norm)


def test_a_rule_of_the_users():
    class Own(Scaled):
        pass

    register_rule(Own, lambda grads, inputs, weight: (grads * inputs).sum(1))
    assert_read_exactly(with_weight(lambda m, x: Own.apply(m.a(x), m.w), N), engine="one_pass")
    register_rule(Own, lambda grads, inputs, weight: grads)
    with pytest.raises(InputError, match=r"must give shape \(4, 8\)"):
        assert_read_exactly(with_weight(lambda m, x: Own.apply(x, m.w), N))
    with pytest.raises(InputError, match="a rule is for"):
        register_rule(nn.Linear, print)


@pytest.mark.parametrize("engine", ["auto", "loop"])
def test_a_summed_loss(engine):
    model, x, y = dense(), torch.randn(N, N, N), torch.randint(N, (N, N))
    expected = oracle.loop(model, lambda o, t: N * N * cross_entropy(o, t), x, y, 2)
    summed = partial(cross_entropy, reduction="sum")
    oracle.assert_matches(measure_noise(model, summed, x, y, 2, engine=engine), expected)


def test_bf16_with_padding_is_read_from_the_one_pass():
    model, x, y = CASES["attention"](), torch.randn(N, N, N), torch.randint(N, (N, N))
    y[::2, 3:] = -100
    expected = oracle.loop(model, cross_entropy, x, y, 2, lambda y: (y >= 0).sum())
    for _ in range(2):
        with torch.autocast("cpu", torch.bfloat16):
            reading = measure_noise(model, cross_entropy, x, y, 2, engine="one_pass")
        oracle.assert_matches(reading, expected, 0.05)


def test_recurrent_layers_draw_the_dropout_that_they_would_have():
    model = Net(
        lambda m, x: m.r(x)[0],
        r=nn.LSTM(N, N // 2, 3, dropout=0.5, batch_first=True, bidirectional=True),
    )
    for step in range(2):
        x, y = torch.randn(N, 5, N), torch.randint(N, (N, 5))
        torch.manual_seed(step)
        expected = oracle.flat_gradient(model, cross_entropy(model(x), y))
        model.zero_grad()
        torch.manual_seed(step)
        measure_noise(model, cross_entropy, x, y, 2, engine="one_pass")
        oracle.assert_gradient(model, expected)


def test_hooks_on_activations_see_the_real_gradient_alone():
    seen = []

    def compute(m, x):
        (hidden := m.a(x)).register_hook(seen.append)
        return m.b(hidden)

    model = Net(compute, a=dense(), b=dense())
    model.b.register_full_backward_hook(lambda _, inputs, outputs: seen.append(inputs[0]))
    with torch.autograd.set_detect_anomaly(True):
        measure_noise(
            model,
            cross_entropy,
            torch.randn(N, N, N),
            torch.randint(N, (N, N)),
            2,
            engine="one_pass",
        )
    assert len(seen) == 2
    assert all(gradient.isfinite().all() for gradient in seen)


@pytest.mark.parametrize(
    "make",
    [
        attention,
        lambda: Net(lambda m, x: m.b(m.a(x).cumsum(0)), a=dense(), b=dense()),
        lambda: Net(lambda m, x: m.r(x)[0], r=nn.LSTM(N, N)),
    ],
)
@pytest.mark.parametrize("count", [N, 6])
def test_a_sequence_first_batch(make, count):
    model, x, y = make(), torch.randn(N, count, N), torch.randint(N, (N, count))
    y[3:, 1] = -100
    expected = oracle.loop(model, cross_entropy, x, y, 2, lambda y: (y >= 0).sum(), axis=1)
    oracle.assert_matches(measure_noise(model, cross_entropy, x, y, 2), expected)


def test_a_branch_that_first_runs_later_is_not_left_out():
    model = Net(lambda m, x: m.a(x) if x[0, 0] < 50 else m.b(x) @ m.a.weight, a=dense(), b=dense())
    model.double()  # the offset raises the SNR to 30,000, which float32 cannot resolve
    for offset in (0, 100, 100):
        x, y = torch.randn(N, N).double() + offset, torch.randn(N, N).double()
        expected = oracle.loop(model, functional.l1_loss, x, y, 2)
        oracle.assert_matches(measure_noise(model, functional.l1_loss, x, y, 2), expected)


@pytest.mark.parametrize("engine", ["one_pass", "loop"])
@pytest.mark.parametrize("smoothing", [0, 0.1])
def test_padding_and_class_weights(engine, smoothing):
    weights = torch.rand(N).double() + 0.1

    def loss_fn(outputs, targets):
        return 2 * cross_entropy(
            outputs, targets, weight=weights, ignore_index=0, label_smoothing=smoothing
        )

    model, x, y = dense().double(), torch.randn(N, N, N).double(), torch.randint(N, (N, N))
    y[2:4], y[5, 2:] = 0, 0
    expected = oracle.loop(model, loss_fn, x, y, 2, lambda y: weights[y[y > 0]].sum())
    oracle.assert_matches(measure_noise(model, loss_fn, x, y, 2, engine=engine), expected)
    oracle.assert_gradient(model, expected.mean)


@pytest.mark.parametrize("engine", ["one_pass", "loop"])
def test_weights_that_the_user_gives(engine):
    def masked_error(outputs, targets):
        return ((outputs - targets).square() * (targets > 0)).sum() / (targets > 0).sum()

    model, x, y = dense(), torch.randn(N, N), torch.randn(N, N)
    reading = measure_noise(model, masked_error, x, y, 2, engine=engine, weights=(y > 0).sum(1))
    oracle.assert_matches(
        reading, oracle.loop(model, masked_error, x, y, 2, lambda y: (y > 0).sum(), given=True)
    )


@pytest.mark.parametrize("engine", ["one_pass", "loop"])
def test_dict_and_tuple_batches(engine):
    layer, x, y = dense(), torch.randn(6, N), torch.randn(6, N)
    model = Net(lambda m, batch: m.a(batch["pair"][0] + batch["pair"][1]) * batch["one"], a=layer)
    inputs = {"name": "text", "one": torch.ones(N), "pair": (x / 4, 3 * x / 4)}
    reading = measure_noise(
        model, lambda o, t: functional.mse_loss(o, t[0]), inputs, [y], 2, engine=engine
    )
    oracle.assert_matches(reading, oracle.loop(layer, functional.mse_loss, x, y, 2))


def test_dropout_is_measured_with_the_masks_that_trained():
    model, x, y = (
        nn.Sequential(dense(), nn.Dropout(), dense()),
        torch.randn(N, N),
        torch.randn(N, N),
    )
    torch.manual_seed(1)
    reading = measure_noise(model, functional.mse_loss, x, y, 2)
    torch.manual_seed(1)
    masked = Net(lambda m, x: m.b(m.a(x[:, 0]) * x[:, 1]), a=model[0], b=model[2])
    with_masks = torch.stack([x, functional.dropout(torch.ones(N, N))], 1)
    oracle.assert_matches(reading, oracle.loop(masked, functional.mse_loss, with_masks, y, 2))


@pytest.mark.parametrize("engine", ["auto", "loop"])
def test_the_step_is_otherwise_a_plain_one(engine):
    layers = [dense(), nn.BatchNorm1d(N), nn.Dropout(), nn.PReLU(), dense()]
    model = nn.Sequential(
        *layers, Net(lambda m, x: x + m.norm(m.a(x)), a=dense(), norm=nn.BatchNorm1d(N))
    )
    plain = copy.deepcopy(model)
    for step in range(3):  # gradients accumulate
        x, y = torch.randn(N, N) + 1, torch.randn(N, N)
        torch.manual_seed(step)
        reading = measure_noise(model, functional.mse_loss, x, y, 2, engine=engine)
        stream = torch.get_rng_state()
        torch.manual_seed(step)
        (loss := functional.mse_loss(plain(x), y)).backward()
        assert torch.equal(stream, torch.get_rng_state())
        assert reading.loss == loss.item()
    oracle.assert_gradient(model, oracle.current_gradient(plain.parameters()), 1e-5)
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=0)


def test_a_reading_is_of_its_own_batch_while_gradients_accumulate():
    model, x, y = dense(), torch.randn(N, N), torch.randn(N, N)
    expected = oracle.loop(model, functional.mse_loss, x, y, 2)
    for _ in range(2):
        oracle.assert_matches(measure_noise(model, functional.mse_loss, x, y, 2), expected)
    oracle.assert_gradient(model, 2 * expected.mean)


def test_small_batches():
    model, x, y = dense(), torch.randn(6, N), torch.randn(6, N)
    halves = oracle.loop(model, functional.mse_loss, x, y, 3)
    oracle.assert_matches(measure_noise(model, functional.mse_loss, x, y, 16), halves)
    single = measure_noise(model, functional.mse_loss, x[:1], y[:1])
    norm = oracle.flat_gradient(model, functional.mse_loss(model(x[:1]), y[:1])).norm().item()
    assert (single.grad_norm, single.grad_variance) == (pytest.approx(norm), 0)
    assert math.isnan(single.noise_scale)


def test_an_all_zero_gradient():
    reading = measure_noise(dense(), lambda o, t: 0 * o.mean(), torch.randn(N, N), torch.ones(N), 2)
    assert (reading.grad_norm, reading.grad_variance, reading.snr) == (0, 0, 0)


@pytest.mark.parametrize("engine", ["one_pass", "loop"])
def test_fp16_with_a_loss_scale_and_an_overflow(engine, device):
    model, x, y = nn.Sequential(dense(), nn.Tanh(), dense()), torch.randn(N, N), torch.randn(N, N)
    expected = oracle.loop(model, functional.mse_loss, x, y, 2)
    model, x, y = model.to(device), x.to(device), y.to(device)

    def read(scale):
        model.zero_grad()
        scaler = torch.amp.GradScaler(device, init_scale=scale)
        with torch.autocast(device, torch.float16):
            return measure_noise(model, functional.mse_loss, x, y, 2, engine=engine, scaler=scaler)

    assert not read(2.0**30).is_finite
    oracle.assert_matches(read(1024.0), expected, 0.01)
    oracle.assert_gradient(model, 1024 * expected.mean, 0.01)


def test_a_compiled_model_is_measured_eagerly_and_stays_compiled():
    graphs, runs = [], []

    def backend(graph, _):
        graphs.append(graph)
        return lambda *inputs: runs.append(graph) or graph(*inputs)

    model, x, y = nn.Sequential(dense(), nn.Tanh(), dense()), torch.randn(N, N), torch.randn(N, N)
    compiled, expected = (
        torch.compile(model, backend=backend),
        oracle.loop(model, functional.mse_loss, x, y, 2),
    )
    for step in range(3):
        compiled(x)
        reading = measure_noise(compiled, functional.mse_loss, x, y, 2, engine="one_pass")
        oracle.assert_matches(reading, expected)
        assert (len(graphs), len(runs)) == (1, step + 1)


def test_the_model_is_left_as_it_was_even_after_an_error():
    model, x = nn.Sequential(dense()), torch.randn(N, N)
    measure_noise(model, functional.mse_loss, x, x, 2)
    gradient = model[0].weight.grad.clone()
    with pytest.raises(InputError, match="one number"):
        measure_noise(model, nn.MSELoss(reduction="none"), x, x, 2)
    assert torch.equal(model[0].weight.grad, gradient)
    assert not torch.overrides.has_torch_function([x]), "nothing is intercepted any more"
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None
