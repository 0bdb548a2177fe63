"""A monitor's default pace, on a clock that the test winds."""

import pytest

from noisebatch.integrations.pace import BUDGET, FIRST_READINGS, Pace


@pytest.mark.parametrize("cost", [1.0, 1.05, 1.4, 4.0])
def test_measuring_takes_its_budget_whatever_it_costs(cost):
    now, measured = 0.0, []
    pace = Pace()
    for step in range(5000):
        measured.append(pace.measuring)
        now += 30 * (step == FIRST_READINGS) + (cost if measured[-1] else 1)  # it compiles
        pace.end_step(now)
    assert all(measured[:FIRST_READINGS])
    part = sum(measured[100:]) / len(measured[100:])
    assert part * (cost - 1) <= BUDGET * 1.05
    assert part >= min(0.5, 0.6 * BUDGET / max(cost - 1, 1e-9))


def test_a_job_of_tiny_steps_starts_with_many_readings():
    now = 0.0
    pace = Pace()
    for _ in range(100):
        assert pace.measuring
        now += 0.002
        pace.end_step(now)
