import math
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.readings import reading, sizes

from noisebatch.control import (
    AutoController,
    CurvatureController,
    Decider,
    FixedController,
    Job,
    KalmanController,
    PIDController,
    RawController,
    VarianceController,
)
from noisebatch.control.coupling import rate_gain
from noisebatch.control.recommendation import NoiseHistory, recommend
from noisebatch.noise.reading import Curvature, Reading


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
    controller, sound = kind(), [reading(200, 1)] * 500
    controller = replace(controller, C=16) if hasattr(controller, "C") else controller
    broken = [reading(abs(variance), signal) for variance, signal in path]
    expected = sizes(controller, sound)[-1]
    assert 32 < expected < 512
    assert abs(sizes(controller, broken + sound)[-1] - expected) <= 16


def test_kalman_follows_a_hand_worked_path():
    # First x = 1/10 and P = (x + 1/64)² = 0.013369, with R = 0.3 P. The second reading says 1/100.
    # P stays at its cap, so K = 1/1.3, x = 0.1 − 0.09 K = 0.030769, and n = 32.5.
    # Sizes: 64^0.64 · 100^0.36 = 75.15, then 75.15^0.64 · 325^0.36 = 127.3.
    decider = Decider(KalmanController(C=10, micro_batch=1))
    path = [(decider.update(reading(100, g))["noise_scale"], decider.batch_size) for g in (10, 1)]
    assert path == [(pytest.approx(10), 75), (pytest.approx(32.5), 127)]


def test_pid_follows_a_hand_worked_path():
    # The size is right for 1/n = 1/1000, so a reading of 1/100 misses by −0.009 / (0.001 + 1/64)
    # = −0.5414, and e = Δe = Δ²e = −0.1083. The boost is 1 + (0.1083 / 0.22)⁴ = 1.0587, so
    # log size falls by 1.0587 · (0.5 + 1 + 0.25) · 0.1083 = 0.2006.
    gains = {"kp": 0.5, "ki": 1, "kd": 0.25}
    controller = PIDController(C=1, micro_batch=1, batch_size=1000, max_batch=2000, **gains)
    assert sizes(controller, [reading(100, 1)]) == [818]


def test_auto_times_its_trials_and_takes_the_fastest_batch():
    controller = AutoController(batch_size=32)
    chosen = sizes(controller, [reading(3000, 1)] * 500)
    assert chosen[:4] == [256, 32, 256, 32]
    critical = 3000 / 2
    fastest = min(range(16, 4096), key=lambda size: (1 + critical / size) * (100 + size))
    assert abs(chosen[-1] - fastest) <= 8


@pytest.mark.parametrize("goal", ["time", "steps"])
@pytest.mark.parametrize("rate", [0.1, 0.5, 1.2])
def test_auto_does_not_collapse_on_a_stalled_quadratic(goal, rate):
    decider, generator = Decider(AutoController(goal=goal, step_cost=100)), np.random.default_rng(0)
    weights, chosen = np.ones(50), []
    deviations = np.sqrt(1 / np.arange(1, 51) / sum(1 / np.arange(1, 51)))
    for _ in range(1500):
        chosen.append(size := decider.batch_size)
        count = max(size // 16, 2)
        parts = weights + generator.normal(size=(count, 50)) * deviations * (count / size) ** 0.5
        variance, mean = size * parts.var(0).sum() / (count - 1), parts.mean(0)
        weights = weights - rate * decider.gain(size) * mean
        decider.update(Reading(1, 1, variance, mean @ mean - variance / size, size, count))
    assert np.mean(chosen[-500:]) >= 2 * decider.controller.min_batch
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
    assert recommend(history.median, None, Job(0.1, 16)) is None
    history.add(1024, 200)
    assert history.median == 1024
    scale = 4 * 128
    batch, low, high, rate = recommend(scale, None, Job(0.1, 16, 200))
    assert (batch, low, high) == (128, 64, 200)
    assert rate == pytest.approx(0.1 * (1 + scale / 16) / (1 + scale / 128), rel=0.02)
