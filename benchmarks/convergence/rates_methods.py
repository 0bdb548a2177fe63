"""The finite-sum methods side by side. Each function gives the panels of one figure."""

import math
from itertools import count, islice

import numpy as np
import torch
from rates_problems import Panel, Problem, Series

from noisebatch import optim
from noisebatch.linear import textbook
from noisebatch.theory.step_sizes import convex_sgd_rate, katyusha_constants

FLOOR = 1e-13  # below this, a gap is mostly rounding
PRECISION = 1e-8


def _full_gradient(problem, extrapolate):
    return textbook.full_gradient(problem.origin(), 1 / problem.constants.whole, extrapolate)


def _svrg(problem):
    orders = problem.orders(problem.examples)
    return textbook.svrg(problem.origin(), orders, 1 / problem.constants.worst)


def _saga(problem):
    orders = problem.orders(problem.examples)
    return textbook.saga(problem.origin(), orders, 1 / (3 * problem.constants.worst))


def _katyusha(problem):
    orders = problem.orders(2 * problem.examples)
    return textbook.katyusha(problem.origin(), orders, problem.constants.worst, problem.l2)


def _proven_svrg(problem, length):
    """A round ends at a random iterate. The steps after it are counted, though they are wasted."""
    point, rate = problem.origin(), 1 / (10 * problem.constants.worst)
    while True:
        used = problem.random.integers(length)
        (point,) = textbook.svrg(point, [problem.draws(used)], rate)
        point.problem.evaluations += length - used
        yield point


def _constant_sgd(problem, rate):
    point = problem.origin()
    for number in count():
        point, _ = textbook.sgd(point, problem.draws(problem.examples * 1.1**number), rate)
        yield point


def _averaged_sgd(problem):
    """Each point is a run of its own, since the step depends on the run's length."""
    for number in count():
        steps = problem.examples * 2**number
        rate = convex_sgd_rate(problem.radius, 1, 1, steps)
        yield textbook.sgd(problem.origin(), problem.draws(steps), rate)[1]


def _fista_sgd(problem):
    """Step t takes t² examples, until that is all of them."""
    x = torch.zeros(len(problem.best), dtype=torch.float64, requires_grad=True)
    optimizer, spent = optim.FISTA([x], 1 / problem.constants.worst, l2=problem.l2), 0
    for t in count(1):
        chosen = problem.random.permutation(problem.examples)[: t * t]
        optimizer.step(problem.closure(x, chosen))
        point, spent = problem.at(x.detach().numpy()), spent + len(chosen)
        point.problem.evaluations = spent
        yield point


def _trace(problem, points, passes, floor=FLOOR):
    """Evaluations and gaps, until the passes are spent or the gap is under the floor."""
    trace = []
    for point in points:
        trace.append((point.problem.evaluations, problem.gap(point)))
        if trace[-1][0] >= passes * problem.examples or trace[-1][1] <= floor:
            break
    return np.array(trace).T


def methods(passes=3000):
    """One logistic problem on unit rows, with κ about 10 n."""
    n = 250
    problem = Problem("logistic", n, 30, 1e-3, l2=1e-4)
    mu, worst, whole = problem.l2, problem.constants.worst, problem.constants.whole
    kappa, radius, first = worst / mu, problem.radius, problem.gap(problem.origin())
    length, rate = math.ceil(100 * kappa), 0.1 / worst
    stall = rate * problem.variance(problem.best) / 4
    per_round = (1 + katyusha_constants(worst, mu, 2 * n, 0)[1] * mu) ** (-2 * n)
    # A run, and what theory says of its gap after s stretches or e evaluations.
    runs = {
        "SGD, η = 1/10L": (
            _constant_sgd(problem, rate),
            "stall level ησ²/4",
            lambda s, e: stall + 0 * e,
        ),
        "SGD, averaged": (
            _averaged_sgd(problem),
            "R √((G² + σ²) / T)",
            lambda s, e: radius * np.sqrt(2 / e),
        ),
        "GD": (
            _full_gradient(problem, False),
            "(1 − μ/L)ᵗ",
            lambda s, e: first * (1 - mu / whole) ** s,
        ),
        "FISTA": (
            _full_gradient(problem, True),
            "2LR² / (t + 1)²",
            lambda s, e: 2 * whole * radius**2 / (s + 1) ** 2,
        ),
        "FISTA-SGD, batch t²": (
            _fista_sgd(problem),
            "2LR² / (t + 1)²",
            lambda s, e: 2 * worst * radius**2 / (s + 1) ** 2,
        ),
        "SVRG, proven settings": (
            _proven_svrg(problem, length),
            "halved each round",
            lambda s, e: first / 2**s,
        ),
        "SVRG, η = 1/L, m = n": (
            _svrg(problem),
            "exp(−e / 4(n + κ))",
            lambda s, e: first * np.exp(-e / (4 * (n + kappa))),
        ),
        "SAGA": (
            _saga(problem),
            "exp(−e / 4(n + κ))",
            lambda s, e: first * np.exp(-e / (4 * (n + kappa))),
        ),
        "Katyusha": (_katyusha(problem), "(1 + αμ)⁻ᵗ", lambda s, e: first * per_round**s),
    }
    traces = {name: _trace(problem, points, passes) for name, (points, *_) in runs.items()}
    others = [Series("", spent / n, gaps, "contour") for spent, gaps in traces.values()]
    settings = {"xscale": "log", "yscale": "log", "xlim": (1, passes * 1.5), "ylim": (FLOOR, 1)}
    panels = []
    for name, (_, label, theory) in runs.items():
        spent, gaps = traces[name]
        series = [
            Series("run", spent / n, gaps, "dots" if len(gaps) < 20 else "line"),
            Series(label, spent / n, theory(np.arange(1, len(gaps) + 1), spent), "theory", 3),
        ]
        panels.append(
            Panel(name, "Gradient evaluations e, over n", "Gap", others + series, settings)
        )
    return panels


def complexity(largest=1000):
    """Ridge regression on unit rows, with l2 = 1/κ. A run is given up after 30,000 passes."""
    n, limit, digits = 200, 30_000, math.log(1 / PRECISION)
    ratios = np.geomspace(0.1, largest, 9)
    runs = {
        "GD": lambda problem: _full_gradient(problem, False),
        "SVRG": _svrg,
        "SAGA": _saga,
        "Katyusha": _katyusha,
    }
    needed = {name: [] for name in runs}
    for ratio in ratios:
        problem = Problem("squares", n, 40, 1e-4, l2=1 / (ratio * n))
        goal = PRECISION * problem.gap(problem.origin())
        for name, run in runs.items():
            spent, gaps = _trace(problem, islice(run(problem), limit), limit, goal)
            needed[name].append(spent[-1] / n if gaps[-1] <= goal else np.nan)
    series = [
        Series(name, ratios, passes, "dots", colour)
        for colour, (name, passes) in enumerate(needed.items())
    ]
    series += [
        Series("nκ log(1/ε)", ratios, n * ratios * digits, "theory", 0),
        Series("(n + κ) log(1/ε)", ratios, (1 + ratios) * digits, "theory", 2),
        Series(
            "(n + √(nκ)) log(1/ε), the lower bound", ratios, (1 + ratios**0.5) * digits, "theory", 3
        ),
    ]
    settings = {"xscale": "log", "yscale": "log", "ylim": (10, 3e6)}
    title = "The cost of cutting the gap by 10⁸"
    return [Panel(title, "κ / n", "Gradient evaluations / n", series, settings)]
