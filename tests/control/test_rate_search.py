import math

import pytest

from noisebatch.control.rate_search import MOST_PILOTS, search_rate
from noisebatch.errors import Diverged


@pytest.mark.parametrize("best", [0.002, 0.05, 0.11, 1.0])
def test_it_finds_the_bottom_of_a_parabola(best):
    found = search_rate(lambda rate: math.log(rate / best) ** 2, 0.05)
    assert found.best == pytest.approx(best)
    rates = [found.for_whole_run(*each) for each in ((100, True), (8, True), (8, False))]
    assert rates == pytest.approx([0.6 * best, 2 * best, best], rel=0.05)
    assert min(found.losses) < best < max(found.losses) and len(found.losses) <= MOST_PILOTS


def test_it_comes_down_from_rates_that_blow_up():
    found = search_rate(lambda rate: math.nan if rate > 1e-8 else -rate, 0.05)
    assert 1e-9 < found.best < 1e-8


def test_it_gives_up_if_all_do():
    with pytest.raises(Diverged, match="every pilot"):
        search_rate(lambda _: math.inf, 0.05)
