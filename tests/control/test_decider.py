import io
import math
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from support.readings import reading

from noisebatch import control
from noisebatch.control import Decider, Job
from noisebatch.errors import InputError

KINDS = [
    control.VarianceController,
    control.KalmanController,
    control.PIDController,
    control.CurvatureController,
    control.RawController,
    control.FixedController,
    control.AutoController,
]
PATH = [reading(200, signal) for signal in np.random.default_rng(0).normal(1, 2, 60)]


@pytest.mark.parametrize("smoothing", [None, 0.5])
def test_the_logged_estimate_sets_the_batch_the_gain_and_the_advice(smoothing):
    @dataclass(frozen=True, kw_only=True)
    class Own(control.Controller):
        def update(self, state, seen):
            return {"size": min(seen.noise_scale, 1e6)}

    decider, logged = Decider(Own(batch_size=8, smoothing=smoothing, coupling="noise")), []
    for each in PATH:
        logged.append(n := decider.update(each)["noise_scale"])
        assert n == decider.noise_scale
        assert decider.batch_size == round(min(n, 1e6))
        assert decider.gain(32) == pytest.approx((1 / n + 1 / 8) / (1 / n + 1 / 32))
    assert decider.history.median == pytest.approx(np.median(logged), rel=0.2)


@pytest.mark.parametrize("kind", KINDS)
def test_a_saved_decider_goes_on_exactly(kind):
    def steps(decider, path):
        return [(decider.update(r, lambda _: 1.0), decider.batch_size) for r in path]

    whole, first, second = (Decider(kind(coupling="noise")) for _ in range(3))
    for decider in (whole, first):
        decider.serve(Job(rate=0.1))
    expected = steps(whole, PATH)[25:]
    steps(first, PATH[:25])
    torch.save(first.state_dict(), file := io.BytesIO())
    second.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert steps(second, PATH[25:]) == expected
    assert second.recommendation == whole.recommendation


def test_steps_are_measured_and_probed_in_rhythm():
    decider, seen = Decider(control.CurvatureController(every=5), every=2), []
    for _ in range(13):
        seen.append((decider.measuring, decider.probing))
        assert decider.update(None) == {}
    assert [step for step, (measured, _) in enumerate(seen) if measured] == [*range(0, 13, 2)]
    assert [step for step, (_, probed) in enumerate(seen) if probed] == [0, 6, 12]
    assert Decider(control.AutoController()).every == 4


def test_noise_that_dominates_still_gives_a_gain_and_advice():
    decider = Decider(control.VarianceController(coupling="noise"))
    decider.serve(Job(rate=0.1, population=500))
    for _ in range(20):
        decider.update(reading(100, -1))
    assert (decider.noise_scale, decider.gain(128)) == (math.inf, 2)
    assert 64 < decider.recommendation.batch <= 500


@pytest.mark.parametrize("kind", KINDS)
def test_sizes_are_multiples_of_a_loaders_batch(kind):
    decider = Decider(kind().in_multiples_of(24))
    for each in PATH:
        assert decider.batch_size % 24 == 0
        decider.update(each)


@pytest.mark.parametrize(
    ("options", "named"),
    [({"C": 0}, "^C "), ({"smoothing": None}, "^smoothing "), ({"max_batch": 3}, "^max_batch ")],
)
def test_a_bad_argument_is_named(options, named):
    with pytest.raises(InputError, match=named):
        control.VarianceController(**options)


def test_an_own_controller_may_be_a_plain_class_and_pass_on_any_estimate():
    class Own(control.BoundedController):
        def __init__(self, share):
            super().__init__()
            self.share = share

        def update(self, state, seen):
            return {"size": self.share * seen.noise_scale}

    decider = Decider(Own(0.5).having(smoothing=0.0).in_multiples_of(32))
    sizes = []
    for each in (None, reading(200, 1.0), reading(200, -1.0)):
        decider.update(each)
        sizes.append(decider.batch_size)
    assert sizes == [32, 96, 512], "NaN is passed over, and infinity is the upper bound"


@pytest.mark.parametrize("wrong", [control.KalmanController, "kalman"])
def test_what_is_no_controller_is_named(wrong):
    with pytest.raises(InputError, match="controller must be one like"):
        Decider(wrong)
