from collections import OrderedDict, UserDict, defaultdict, namedtuple
from dataclasses import dataclass

import pytest
import torch
from torch import nn

from noisebatch.errors import NoisebatchError
from noisebatch.tensors import private
from noisebatch.tensors.nested import map_tensors, tensors_in
from noisebatch.tensors.sandbox import gradients_set_aside

Pair = namedtuple("Pair", "first second")


@dataclass(frozen=True)
class Frozen:
    first: object
    second: object


@pytest.mark.parametrize(
    "wrap",
    [
        Pair,
        Frozen,
        lambda *both: both,
        lambda *both: list(both),
        lambda a, b: OrderedDict(a=a, b=b),
        lambda a, b: UserDict(a=a, b=b),
        lambda a, b: defaultdict(list, a=a, b=b),
    ],
)
def test_a_batch_keeps_its_form_and_is_not_changed(wrap):
    one = torch.ones(())
    batch = wrap(wrap("text", one), range(3))
    doubled = map_tensors(lambda tensor: 2 * tensor, batch)
    assert doubled == wrap(wrap("text", 2), range(3))
    assert type(doubled) is type(batch)
    assert [tensor is one for tensor in tensors_in(batch)] == [True]


@pytest.mark.parametrize(("add_new", "expected"), [(False, [1, None]), (True, [3, 2])])
def test_gradients_that_were_set_aside_come_back(add_new, expected):
    used, fresh = parameters = [nn.Parameter(torch.zeros(())) for _ in range(2)]
    used.backward()
    with gradients_set_aside(parameters, add_new):
        (2 * (used + fresh)).backward()
        assert used.grad == 2
    assert [parameter.grad for parameter in parameters] == expected


@pytest.mark.parametrize(
    ("name", "changed"),
    [
        ("own_parameters", lambda _: {}),
        ("gradient_forms", lambda _: _.no),
    ],
)
def test_a_change_in_torchs_internals_fails_loudly(name, changed, monkeypatch):
    monkeypatch.setattr(private, name, changed)
    with pytest.raises(NoisebatchError, match="internals have changed"):
        private.check_private_names.__wrapped__()


def test_the_check_draws_nothing_and_works_in_any_mode():
    before = torch.get_rng_state()
    with torch.inference_mode():
        private.check_private_names.__wrapped__()
    assert torch.equal(before, torch.get_rng_state())
