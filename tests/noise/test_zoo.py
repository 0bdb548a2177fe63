"""Stock architectures against a float64 loop, with the model run once for each batch."""

import copy

import pytest
from harness.zoo import TINY, ZOO
from support import oracle

from noisebatch import measure_noise


def in_float64(model, batch, micro_batch):
    model = copy.deepcopy(model).double()
    if hasattr(model.network, "set_experts_implementation"):
        model.network.set_experts_implementation("eager")  # the fused one has no float64
    wide = {k: v.double() if v.is_floating_point() else v for k, v in batch.items()}
    pieces = zip(*(tensor.split(micro_batch) for tensor in wide.values()), strict=True)
    parts = [dict(zip(wide, piece, strict=True)) for piece in pieces]
    sizes = [len(part["labels"]) for part in parts]
    return oracle.statistics(
        [oracle.flat_gradient(model, model(p)) for p in parts], sizes, sum(sizes)
    )


@pytest.mark.parametrize("name", ZOO)
def test_architecture(name, device):
    (model, draw), calls = ZOO[name](TINY), []
    # As many examples as tokens, so that no shape gives an axis away; then an uneven batch.
    batches = [draw(count) for count in (TINY.tokens, TINY.tokens, 7)]
    truths = [in_float64(model, batch, 2) for batch in batches]
    model.to(device).register_forward_pre_hook(lambda *_: calls.append(None))
    for batch, expected in zip(batches, truths, strict=True):
        model.zero_grad()
        batch = {key: tensor.to(device) for key, tensor in batch.items()}
        reading = measure_noise(model, lambda loss, _: loss, batch, None, 2, engine="one_pass")
        oracle.assert_matches(reading, expected)
        oracle.assert_gradient(model, expected.mean)
    assert len(calls) == len(batches)
