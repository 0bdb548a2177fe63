"""The benchmarks that need no data and no clock show what the docs say of them."""

from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from noisebatch.control import KalmanController, PIDController, VarianceController


@pytest.fixture
def rates(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks/convergence")
    return import_module("draw")


def pairs(panel):
    """Each run's values, and those of the theory that follows it."""
    drawn = [np.asarray(series.y) for series in panel.series if series.style != "contour"]
    return list(zip(drawn[::2], drawn[1::2], strict=True))


def slope(series, last):
    return np.polyfit(np.log(series.x[-last:]), np.log(series.y[-last:]), 1)[0]


def test_sgd_keeps_under_its_bounds_and_falls_at_their_rates(rates):
    panels = rates.rates_sgd.sgd_rates(longest=30_000, runs=5)
    for panel, power in zip(panels, (-0.5, -1), strict=True):
        ((run, bound),) = pairs(panel)
        assert (run < bound).all()
        assert slope(panel.series[0], 6) == pytest.approx(power, rel=0.25)


def test_stall_levels_and_variances_match_their_formulas(rates):
    for panel in [*rates.rates_sgd.noise_ball(), *rates.rates_sgd.batch_variance()]:
        for run, formula in pairs(panel):
            np.testing.assert_allclose(run, formula, rtol=0.1)


def test_gd_contracts_where_sgd_stalls(rates, tmp_path):
    panels = rates.rates_sgd.paths()
    (gd, bound), (sgd, stall) = pairs(panels[1])
    assert (gd <= bound).all()
    assert sgd[-40:].mean() == pytest.approx(stall[-1], rel=0.1)
    rates.draw(panels, tmp_path / "figure.png")
    assert len(Image.open(tmp_path / "figure.png").getcolors()) > 10


def test_svrg_samples_share_sgds_mean_and_lie_within_their_circle(rates):
    spreads = []
    for panel in rates.rates_sgd.gradient_samples():
        samples, circle, mean = (np.array([series.x, series.y]) for series in panel.series)
        np.testing.assert_allclose(samples.mean(axis=1), mean[:, 0], atol=1e-12)
        spreads.append(samples.var(axis=1).sum())
        assert spreads[-1] <= ((circle - mean) ** 2).sum(axis=0).max() * (1 + 1e-9)
    assert spreads[1] < spreads[0] / 20


def test_every_method_keeps_under_its_bound(rates):
    constant_sgd, *others = rates.rates_methods.methods(passes=400)
    ((run, stall),) = pairs(constant_sgd)
    assert run[10:].mean() == pytest.approx(stall[-1], rel=0.5)
    for panel in others:
        ((run, bound),) = pairs(panel)
        assert (run <= bound).all(), panel.title


def test_only_katyusha_follows_the_lower_bounds_shape(rates):
    (panel,) = rates.rates_methods.complexity(largest=100)
    slopes = {series.label: slope(series, 2) for series in panel.series[1:4]}
    assert slopes == pytest.approx({"SVRG": 1, "SAGA": 1, "Katyusha": 0.5}, abs=0.1)


@pytest.mark.parametrize("kind", [PIDController, KalmanController])
def test_the_robust_controllers_halve_the_jitter_and_track_as_well(kind, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    tracking = import_module("tracking")
    error, jitter = tracking.figures(kind, 16, range(3))
    plain_error, plain_jitter = tracking.figures(VarianceController, 16, range(3))
    assert error <= plain_error
    assert jitter <= plain_jitter / 2
