"""Models and batches that a measurement could silently misread."""

import copy
import gc
import math
import pickle
import weakref

import pytest
import torch
from support import oracle
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from noisebatch import measure_noise
from noisebatch.errors import InputError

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


class Doubled(nn.Linear):
    def forward(self, x):
        return super().forward(2 * x)


# Each model, and the parameters that must be named as needing a replay.
CASES = {
    "frozen and unused": (
        lambda: Net(
            lambda m, x: m.b(m.a(x)), a=dense().requires_grad_(False), b=dense(), c=dense()
        ),
        "",
    ),
    "result thrown away": (lambda: Net(lambda m, x: (m.a(x), m.b(x))[1], a=dense(), b=dense()), ""),
    "tied": (tied, ""),
    "called twice": (lambda: Net(lambda m, x: m.a(m.a(x).tanh()), a=dense()), ""),
    "in place": (lambda: Net(lambda m, x: m.b(m.a(x).relu_()).mul_(2), a=dense(), b=dense()), ""),
    "checkpointed": (lambda: checkpointed(False, twice=True), ""),
    "reentrant": (lambda: checkpointed(True), ""),
    "reentrant twice": (lambda: checkpointed(True, twice=True), "b.weight, b.bias"),
    "transposed inside": (
        lambda: Net(lambda m, x: m.a(x.transpose(0, 1)).transpose(0, 1), a=dense()),
        "",
    ),
    "flattened": (lambda: Net(lambda m, x: m.a(x.flatten(0, 1)).view_as(x), a=dense()), ""),
    "flattened time first": (
        lambda: Net(
            lambda m, x: m.a(x.transpose(0, 1).flatten(0, 1)).view(N, -1, N).transpose(0, 1),
            a=dense(),
        ),
        "",
    ),
    "broadcast positions": (
        lambda: Net(
            lambda m, x: m.a(x + m.p(torch.arange(N))).tanh(), a=dense(), p=nn.Embedding(N, N)
        ),
        "p.weight",
    ),
    "shuffled inside": (
        lambda: Net(lambda m, x: m.a(x.roll(3, 0)).roll(-3, 0), a=dense()),
        "a.weight, a.bias",
    ),
    "bare parameter": (
        lambda: Net(lambda m, x: m.a(x) * m.gain, a=dense(), gain=nn.Parameter(torch.ones(N))),
        "gain",
    ),
    "weight also used outside": (
        lambda: Net(lambda m, x: functional.linear(m.a(x).tanh(), m.a.weight), a=dense()),
        "a.weight",
    ),
    "subclass": (lambda: nn.Sequential(Doubled(N, N, bias=False), dense()), "0.weight"),
    "parametrized": (
        lambda: nn.utils.parametrizations.weight_norm(nn.Linear(N, N, bias=False)),
        "parametrizations.weight.original0, parametrizations.weight.original1",
    ),
    "attention": (
        lambda: attention(batch_first=True),
        "self_attn.in_proj_weight, self_attn.in_proj_bias, self_attn.out_proj.weight, "
        "self_attn.out_proj.bias",
    ),
    "recurrent": (
        lambda: Net(
            lambda m, x: m.a(m.r(x)[0]), r=nn.GRU(N, N, bias=False, batch_first=True), a=dense()
        ),
        "r.weight_ih_l0, r.weight_hh_l0",
    ),
    "sparse table": (
        lambda: Net(lambda m, x: m.table(x.argmax(-1)), table=nn.Embedding(N, N, sparse=True)),
        "table.weight",
    ),
    "gradient penalty": (
        lambda: Net(gradient_penalty, a=dense(), b=dense()),
        "a.weight, a.bias, b.weight, b.bias",
    ),
    "gradient taken inside": (lambda: Net(adversarial, a=dense()), ""),
}


def cross_entropy(outputs, targets, **options):
    return functional.cross_entropy(outputs.reshape(-1, N), targets.reshape(-1), **options)


def named(caplog):
    return ", ".join(record.args[0] for record in caplog.records if record.name == "noisebatch")


@pytest.mark.parametrize("case", CASES)
def test_model(case, caplog):
    make, replayed = CASES[case]
    model = make()
    for count in (N, 7):  # the second batch does not divide, and meets a plan made for the first
        x, y = torch.randn(count, N, N), torch.randint(N, (count, N))
        expected = oracle.loop(model, cross_entropy, x, y, 2)
        model.zero_grad()
        oracle.assert_matches(measure_noise(model, cross_entropy, x, y, 2), expected)
        oracle.assert_gradient(model, expected.mean)
    assert named(caplog) == replayed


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


def test_one_pass_refuses_what_would_need_a_replay():
    x = torch.randn(N, N)
    with pytest.raises(InputError, match="cannot measure gain; use engine auto"):
        measure_noise(CASES["bare parameter"][0](), functional.mse_loss, x, x, 2, engine="one_pass")


def test_a_sharded_model_is_refused(tmp_path):
    from torch.distributed.fsdp import fully_shard

    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/m", world_size=1, rank=0)
    try:
        mesh = torch.distributed.init_device_mesh("cpu", (1,))
        fully_shard(model := dense(), mesh=mesh)
        with pytest.raises(InputError, match="sharded"):
            measure_noise(model, functional.mse_loss, torch.randn(N, N), torch.randn(N, N))
    finally:
        torch.distributed.destroy_process_group()


def test_the_model_is_left_as_it_was_even_after_an_error():
    model, x = nn.Sequential(dense()), torch.randn(N, N)
    measure_noise(model, functional.mse_loss, x, x, 2)
    gradient = model[0].weight.grad.clone()
    with pytest.raises(InputError, match="one number"):
        measure_noise(model, nn.MSELoss(reduction="none"), x, x, 2)
    assert torch.equal(model[0].weight.grad, gradient)
    assert "forward" not in vars(pickle.loads(pickle.dumps(model))[0])
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None
