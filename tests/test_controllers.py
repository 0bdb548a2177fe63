import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from noisebatch.control.fixed import FixedController
from noisebatch.control.raw import RawController
from noisebatch.control.variance import VarianceController
from noisebatch.noise.reading import Reading


def reading(variance, signal):
    return Reading(math.sqrt(abs(signal)), variance, variance, signal, 64, 4)


def sizes(controller, readings):
    state, chosen = controller.start(), []
    for each in readings:
        state = controller.update(state, each)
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


@pytest.mark.parametrize("kind", [VarianceController, RawController])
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
