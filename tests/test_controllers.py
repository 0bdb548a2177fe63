import math
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import tracking
from hypothesis import given
from hypothesis import strategies as st

from noisebatch.control.auto import CRITICAL_SHARE, SAFE_SHARE, AutoController
from noisebatch.control.coupling import rate_gain
from noisebatch.control.curvature import CurvatureController
from noisebatch.control.fixed import FixedController
from noisebatch.control.kalman import KalmanController
from noisebatch.control.pid import PIDController
from noisebatch.control.raw import RawController
from noisebatch.control.recommendation import NoiseHistory, recommend
from noisebatch.control.tracking import NoiseTracker
from noisebatch.control.variance import VarianceController
from noisebatch.noise.reading import Curvature, Reading


def reading(variance, signal):
    return Reading(math.sqrt(abs(signal)), variance, variance, signal, 64, 4)


def sizes(controller, readings):
    state, chosen = controller.start(), []
    for each in readings:
        state = controller.update(state, each)
        state = controller.advance(state, 1 + controller.size(state) / 100)
        chosen.append(controller.size(state))
    return chosen


def test_variance_follows_a_hand_worked_path():
    # Noise scales: 20/1, then (0.8·20 + 60) / (0.8·1 − 0.3) = 152, then a negative signal.
    # Sizes: 0.8·64 + 0.2·40 = 59.2, 0.8·59.2 + 0.2·304 = 108.16, 0.8·108.16 + 0.2·512 = 188.9.
    path = [reading(20, 1), reading(60, -0.3), reading(10, -5)]
    assert sizes(VarianceController(C=32), path) == [64, 112, 192]


def test_variance_settles_on_its_target_and_reaches_both_bounds():
    controller = VarianceController(C=16, min_batch=20, max_batch=500)
    assert sizes(controller, [reading(160, 1)] * 60)[-1] == 160
    assert sizes(controller, [reading(1e6, 1)] * 60)[-1] == 500
    assert sizes(controller, [reading(1, 1)] * 60)[-1] == 20


def test_variance_ignores_the_scale_of_the_loss():
    path = [(20, 1), (60, -0.3), (10, 2), (90, 1)]
    expected = sizes(VarianceController(), [reading(*pair) for pair in path])
    for scale in (1e-30, 1e30):
        scaled = [reading(scale * variance, scale * signal) for variance, signal in path]
        assert sizes(VarianceController(), scaled) == expected


def test_variance_skips_readings_that_are_not_finite():
    path = [reading(20, 1), reading(90, 1)]
    broken = [path[0], reading(math.nan, 1), reading(math.inf, math.inf), path[1]]
    assert sizes(VarianceController(), broken)[-1] == sizes(VarianceController(), path)[-1]


def test_raw_keeps_its_published_ceiling_and_trap():
    raw = RawController()
    assert sizes(raw, [reading(1e6, 1)] * 3) == [144, 208, 256]
    assert sizes(raw, [reading(1e6, 1)] * 30)[-1] == 448 == raw.ceiling
    one_micro_batch = Reading(1.0, 0.0, math.nan, math.nan, 16, 1)
    assert sizes(RawController(batch_size=16), [one_micro_batch] * 5) == [16] * 5


def test_fixed_ignores_readings_and_bounds():
    assert sizes(FixedController(batch_size=1000), [reading(1, 1)] * 2) == [1000, 1000]


figures = st.one_of(st.floats(-1e30, 1e30), st.sampled_from([0.0, math.nan, math.inf]))


ROBUST = [
    PIDController,
    KalmanController,
    CurvatureController,
    partial(AutoController, goal="steps"),
    AutoController,
]


@pytest.mark.parametrize("kind", [VarianceController, RawController, *ROBUST])
@given(
    path=st.lists(st.tuples(figures, figures), max_size=30),
    low=st.integers(1, 100),
    span=st.integers(0, 1000),
    micro_batch=st.integers(1, 64),
)
def test_sizes_stay_in_bounds(kind, path, low, span, micro_batch):
    controller = kind(min_batch=low, max_batch=low + span, micro_batch=micro_batch)
    chosen = sizes(controller, [reading(abs(variance), signal) for variance, signal in path])
    assert all(isinstance(size, int) and low <= size <= low + span for size in chosen)


@pytest.mark.parametrize("kind", [VarianceController, *ROBUST])
@given(path=st.lists(st.tuples(figures, figures), max_size=30))
def test_each_recovers_from_zero_negative_and_non_finite_readings(kind, path):
    controller, sound = kind(C=16), [reading(200, 1)] * 500
    broken = [reading(abs(variance), signal) for variance, signal in path]
    expected = sizes(controller, sound)[-1]
    assert 32 < expected < 512
    assert abs(sizes(controller, broken + sound)[-1] - expected) <= 16


@pytest.mark.parametrize("kind", [PIDController, KalmanController])
def test_the_robust_rules_halve_the_jitter_and_track_as_well(kind):
    error, jitter = tracking.figures(kind, 16, range(3))
    plain_error, plain_jitter = tracking.figures(VarianceController, 16, range(3))
    assert error <= plain_error
    assert jitter <= plain_jitter / 2


def test_auto_times_its_trials_and_takes_the_fastest_batch():
    controller = AutoController(batch_size=32)
    chosen = sizes(controller, [reading(3000, 1)] * 500)
    assert chosen[:4] == [256, 32, 256, 32]
    critical = CRITICAL_SHARE * 3000
    fastest = min(range(16, 4096), key=lambda size: (1 + critical / size) * (100 + size))
    assert abs(chosen[-1] - fastest) <= 8


@pytest.mark.parametrize("goal", ["time", "steps"])
@pytest.mark.parametrize("rate", [0.1, 0.5, 1.2])
def test_auto_does_not_collapse_on_a_stalled_quadratic(goal, rate):
    controller, tracker = AutoController(goal=goal, step_cost=100), NoiseTracker()
    generator, state, weights, chosen = (
        np.random.default_rng(0),
        controller.start(),
        np.ones(50),
        [],
    )
    for _ in range(1500):
        chosen.append(size := controller.size(state))
        each = tracking.reading_of(generator, weights, size)
        gain = rate_gain("noise", 64, size, tracker.noise_scale, False)
        noise = generator.normal(size=50) * np.sqrt(tracking.SPECTRUM / size)
        weights = weights - rate * gain * (weights + noise)
        state, tracker = controller.advance(controller.update(state, each), 1), tracker.update(each)
    assert np.mean(chosen[-500:]) >= 2 * controller.min_batch
    assert weights @ weights < 1


def test_curvature_scales_the_target_unless_it_is_negative():
    def settled(probe):
        return sizes(CurvatureController(C=16), [replace(reading(64, 1), curvature=probe)] * 80)[-1]

    assert settled(Curvature(64, 1, 64 * 6, 2)) == 192
    assert settled(Curvature(64, 1, 64, -2)) == settled(Curvature(64, 1, -9, 2)) == 64
    assert settled(Curvature(64, 1, math.nan, 2)) == settled(None) == 64


def test_gains_match_their_formulas():
    gains = [rate_gain(name, 16, 64, 128, False) for name in ("none", "linear", "sqrt", "noise")]
    assert gains == [1, 4, 2, 3]
    assert rate_gain("noise", 16, 64, 128, True) == pytest.approx(3**0.5)
    assert rate_gain("noise", 16, 64, math.nan, False) == 1


def test_the_recommendation_follows_the_median_example():
    history = NoiseHistory()
    for noise_scale, examples in [(8, 16)] * 9:
        history.add(noise_scale, examples)
    assert recommend(history.median, None, None, 0.1, 16, False) is None
    history.add(1024, 200)
    assert history.median == 1024
    scale = 128 / SAFE_SHARE
    batch, low, high, rate = recommend(scale, None, 200, 0.1, 16, False)
    assert (batch, low, high) == (128, 64, 200)
    assert rate == pytest.approx(0.1 * (1 + scale / 16) / (1 + scale / 128), rel=0.02)
