"""Every engine against a float64 loop, on the built-in models and on drawn architectures."""

import copy

import pytest
import torch
from harness.counting import Counts
from hypothesis import given
from hypothesis import strategies as st
from support import oracle
from torch import nn

from noisebatch import measure_noise
from noisebatch.data.spec import DataSpec
from noisebatch.models.cnn import CNN
from noisebatch.models.mlp import MLP
from noisebatch.models.resnet import ResNet
from noisebatch.models.transformer import Transformer
from noisebatch.noise.calibration import FIRST_CHECKS

IMAGES, TEXT = DataSpec("image", [3, 12, 12], 7), DataSpec("text", [8], 7)
MODELS = {
    "cnn": lambda: CNN(IMAGES),
    "mlp": lambda: MLP(IMAGES, (256, 64)),
    "resnet": lambda: ResNet(IMAGES).eval(),
    "transformer": lambda: Transformer(TEXT, width=32),
}

LAUNCHES = {"cnn": 2, "mlp": 2, "resnet": 3, "transformer": 2}


def cross_entropy(outputs, targets):
    return nn.functional.cross_entropy(outputs.flatten(0, -2), targets.flatten())


def examples(name, count):
    if name == "transformer":
        return torch.randint(7, (count, 8)), torch.randint(7, (count, 8))
    return torch.randn(count, 3, 12, 12), torch.randint(7, (count,))


@pytest.mark.parametrize("engine", ["one_pass", "loop"])
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(("count", "micro_batch"), [(40, 16), (8, 1)])
def test_built_in_models(name, engine, count, micro_batch, device, caplog):
    model, (x, y) = MODELS[name](), examples(name, count)
    expected = oracle.loop(model, cross_entropy, x, y, micro_batch)
    x, y = x.to(device), y.to(device)
    reading = measure_noise(model.to(device), cross_entropy, x, y, micro_batch, engine=engine)
    oracle.assert_matches(reading, expected)
    oracle.assert_gradient(model, expected.mean)
    assert not caplog.records, "every parameter was read"


@pytest.mark.parametrize("engine", ["one_pass", "loop"])
@pytest.mark.parametrize("name", MODELS)
def test_bf16(name, engine, device, caplog):
    model, (x, y) = MODELS[name](), examples(name, 32)
    expected = oracle.loop(model, cross_entropy, x, y, 8)
    plain, x, y = copy.deepcopy(model.to(device)), x.to(device), y.to(device)
    with torch.autocast(device, torch.bfloat16):
        reading = measure_noise(model, cross_entropy, x, y, 8, engine=engine)
        loss = cross_entropy(plain(x), y)
    oracle.assert_matches(reading, expected, 0.05)
    oracle.assert_gradient(model, oracle.flat_gradient(plain, loss).cpu(), 0.02)
    assert not caplog.records


def test_layers_add_up_and_match_their_own_loop():
    model, (x, y) = MODELS["cnn"](), examples("cnn", 32)
    last_only = copy.deepcopy(model).requires_grad_(False)
    last_only[-1].requires_grad_(True)
    reading = measure_noise(model, cross_entropy, x, y, 8, per_layer=True)
    assert list(reading.layers) == ["0", "3", "6", "10", "13"]
    total = sum(layer.grad_variance for layer in reading.layers.values())
    assert total == pytest.approx(reading.grad_variance)
    oracle.assert_matches(reading.layers["13"], oracle.loop(last_only, cross_entropy, x, y, 8))


@st.composite
def convolutional(draw):
    dims, channels, layers = draw(st.integers(1, 2)), 4, []
    for _ in range(draw(st.integers(1, 3))):
        width, stride = draw(st.sampled_from([4, 8, 48])), draw(st.integers(1, 2))
        layers.append(
            (nn.Conv1d, nn.Conv2d)[dims - 1](
                channels,
                width,
                kernel_size=draw(st.integers(1, 3)),
                stride=stride,
                padding=draw(st.sampled_from([2, "same"] if stride == 1 else [2])),
                dilation=draw(st.integers(1, 2)),
                groups=draw(st.sampled_from([1, 2, 4])),
                bias=draw(st.booleans()),
                padding_mode=draw(st.sampled_from(["zeros", "replicate", "circular"])),
            )
        )
        batch_norm = (nn.BatchNorm1d, nn.BatchNorm2d)[dims - 1](width).eval()
        batch_norm.running_mean.normal_()
        layers += [draw(st.sampled_from([nn.Identity(), nn.GroupNorm(2, width), batch_norm]))]
        layers += [draw(st.sampled_from([nn.Tanh(), nn.ELU(inplace=True)]))]
        channels = width
    pool = (nn.AdaptiveAvgPool1d, nn.AdaptiveAvgPool2d)[dims - 1](2)
    model = nn.Sequential(*layers, pool, nn.Flatten(), nn.Linear(channels * 2**dims, 7))
    return model, lambda n: (torch.randn(n, 4, *[10] * dims), torch.randint(7, (n,)))


@st.composite
def sequential(draw):
    length, width = draw(st.integers(1, 6)), draw(st.sampled_from([4, 64]))
    vocabulary = draw(st.sampled_from([5, 300]))
    layers = [nn.Embedding(vocabulary, width, padding_idx=draw(st.sampled_from([None, 0])))]
    shared = nn.Linear(width, width)
    choices = [
        lambda: shared,
        lambda: nn.Linear(width, width, bias=False),
        lambda: nn.LayerNorm(width),
        lambda: nn.LayerNorm((length, width), bias=False),
        lambda: nn.RMSNorm(width, eps=1e-3),
        lambda: nn.Sequential(nn.Linear(width, width), nn.ELU(inplace=True)),
    ]
    layers += [make() for make in draw(st.lists(st.sampled_from(choices), max_size=5))]
    model = nn.Sequential(*layers, nn.Linear(width, 7))
    return model, lambda n: (torch.randint(1, 5, (n, length)), torch.randint(7, (n, length)))


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("family", [convolutional, sequential])
@given(data=st.data(), count=st.integers(4, 24), engine=st.sampled_from(["auto", "loop"]))
def test_drawn_architectures(family, data, count, engine):
    torch.manual_seed(count)
    model, make_examples = data.draw(family())
    micro_batch, (x, y) = data.draw(st.integers(1, count // 2)), make_examples(count)
    expected = oracle.loop(model, cross_entropy, x, y, micro_batch)
    reading = measure_noise(model, cross_entropy, x, y, micro_batch, engine=engine)
    oracle.assert_matches(reading, expected)
    oracle.assert_gradient(model, expected.mean)


@pytest.mark.parametrize("name", MODELS)
def test_forming_shares_in_blocks_changes_nothing(name, small_blocks):
    model, (x, y) = MODELS[name](), examples(name, 21)
    expected = oracle.loop(model, cross_entropy, x, y, 4)
    oracle.assert_matches(measure_noise(model, cross_entropy, x, y, 4), expected)
    oracle.assert_gradient(model, expected.mean)


@pytest.mark.parametrize("name", MODELS)
def test_a_measured_pass_waits_once_and_launches_little(name, accelerator):
    model = MODELS[name]().to(accelerator)
    x, y = (each.to(accelerator) for each in examples(name, 64))
    with Counts() as plain:
        cross_entropy(model(x), y).backward()
    with Counts(model.parameters()) as measured:
        for reading in range(FIRST_CHECKS + 4):
            model.zero_grad()
            measured.next_step()
            measure_noise(model, cross_entropy, x, y.roll(reading), 16)
            assert measured.waits == ["tolist"] or not reading
    assert measured.operations.total() <= LAUNCHES[name] * plain.operations.total()
