"""What noise does to SGD. Each function gives the panels of one figure."""

import numpy as np
import torch
from rates_problems import Panel, Problem, Series

from noisebatch import measure_noise, optim
from noisebatch.linear import textbook
from noisebatch.theory.step_sizes import convex_sgd_rate, strongly_convex_sgd_rate

PLANE = {"aspect": "equal"}


def _descend(start, curvature, rate, steps, batch):
    """SGD on f_i(x) = ½ xᵀ diag(curvature) x − c_iᵀx, with c_i normal. No batch means GD.

    Each row of `start` is a run of its own. Gives every iterate.
    """
    x, random = start.clone().requires_grad_(), torch.Generator().manual_seed(0)
    optimizer, iterates = (optim.SGD if batch else optim.GD)([x], rate), [start]
    for _ in range(steps):
        noise = torch.randn(batch, *x.shape, generator=random).mean(0) if batch else 0
        x.grad = curvature * x.detach() - noise
        optimizer.step()
        iterates.append(x.detach().clone())
    return torch.stack(iterates).numpy()


def _ball(rate, curvature, batch=1):
    """The E x² at which SGD stalls along a direction in which the noise has variance 1."""
    return rate / (curvature * batch * (2 - rate * curvature))


def paths():
    curvature, rate, steps = np.array([1.0, 20.0]), 0.08, np.arange(121)
    start = torch.tensor([[-5.0, 1.5]]).repeat(500, 1)
    gd, sgd = (_descend(start, torch.tensor(curvature).float(), rate, steps[-1], b) for b in (0, 1))
    gd_gap, sgd_gap = ((path**2 @ curvature).mean(axis=1) / 2 for path in (gd, sgd))
    contours = [
        Series("", *(np.sqrt(2 * level / curvature)[:, None] * _circle()), "contour")
        for level in (0.5, 2, 6, 14, 35)
    ]
    drawn = [Series("GD", *gd[:, 0].T), Series("SGD", *sgd[:, 0].T, colour=1)]
    contraction = np.abs(1 - rate * curvature).max() ** 2
    stall = np.full(len(steps), curvature @ _ball(rate, curvature) / 2)
    gaps = [
        Series("GD", steps, gd_gap),
        Series("(1 − ημ)²ᵗ × first gap", steps, gd_gap[0] * contraction**steps, "theory"),
        Series("SGD, mean of 500 runs", steps, sgd_gap, colour=1),
        Series("stall level", steps, stall, "theory", 1),
    ]
    window = {"xlim": (-5.5, 1.5), "ylim": (-2.5, 2.5)}
    return [
        Panel("A quadratic with κ = 20", "x₁", "x₂", contours + drawn, PLANE | window),
        Panel("The same step size, η = 0.08", "Steps", "Gap", gaps, {"yscale": "log"}),
    ]


def _circle():
    angles = np.linspace(0, 2 * np.pi, 200)
    return np.array([np.cos(angles), np.sin(angles)])


def sgd_rates(longest=10**6, runs=10):
    """Logistic losses on unit rows, so that G = σ = 1."""
    flat, curved = (Problem("logistic", 20_000, 12, 0.03, l2) for l2 in (0.0, 0.02))
    lengths = np.geomspace(100, longest, 9).astype(int)

    def mean_gap(steps):
        rate = convex_sgd_rate(flat.radius, 1, 1, steps)
        ends = [textbook.sgd(flat.origin(), flat.draws(steps), rate)[1] for _ in range(runs)]
        return np.mean([flat.gap(end) for end in ends])

    smoothness, mu = curved.constants.worst, curved.l2
    rates = np.array([strongly_convex_sgd_rate(smoothness, mu, t) for t in range(lengths[-1])])

    def mean_distance(steps):
        ends = [
            textbook.sgd(curved.origin(), curved.draws(steps), rates[:steps])[0]
            for _ in range(runs)
        ]
        return np.mean([((end.weights[:-1, 0] - curved.best) ** 2).sum() for end in ends])

    convex = [
        Series(f"mean of {runs} runs", lengths, [*map(mean_gap, lengths)], "dots"),
        Series("R √((G² + σ²) / T)", lengths, flat.radius * np.sqrt(2 / lengths), "theory"),
    ]
    bound = 4 / (mu**2 * lengths) + curved.radius**2 * (4 * smoothness / mu / lengths) ** 4
    strongly_convex = [
        Series(f"mean of {runs} runs", lengths, [*map(mean_distance, lengths)], "dots"),
        Series("4σ² / (μ²T) + R² (4κ/T)⁴", lengths, bound, "theory"),
    ]
    return [
        Panel("Convex: one step size, averaged", "Steps T", "Gap", convex),
        Panel("Strongly convex: falling steps", "Steps T", "‖x − x*‖²", strongly_convex),
    ]


def noise_ball():
    def series(label, x, settings, colour):
        stalls = [
            (_descend(torch.zeros(10_000), 1.0, rate, int(6 / rate), batch)[-1] ** 2).mean()
            for rate, batch in settings
        ]
        levels = [_ball(rate, 1, batch) for rate, batch in settings]
        theory = "" if colour else "ησ² / (μB (2 − ημ))"
        return [
            Series(label, x, stalls, "dots", colour),
            Series(theory, x, levels, "theory", colour),
        ]

    rates, batches = np.geomspace(0.01, 1, 7), 2 ** np.arange(7)
    by_rate = [
        *series("B = 1", rates, [(rate, 1) for rate in rates], 0),
        *series("B = 16", rates, [(rate, 16) for rate in rates], 1),
    ]
    by_batch = [
        *series("η = 0.1", batches, [(0.1, batch) for batch in batches], 0),
        *series("η = 0.01 B", batches, [(0.01 * batch, batch) for batch in batches], 1),
    ]
    return [
        Panel("Where a constant step stalls", "Step size η", "E‖x − x*‖²", by_rate),
        Panel("A larger batch allows a larger step", "Batch size B", "E‖x − x*‖²", by_batch),
    ]


def batch_variance():
    problem, batches = Problem("logistic", 2000, 20, 0.5, 0.0), 2 ** np.arange(10)
    model = torch.nn.Linear(20, 1, bias=False, dtype=torch.float64)
    torch.nn.init.zeros_(model.weight)

    def measured(batch):
        chosen = problem.draws(500 * batch)
        rows, y = torch.tensor(problem.rows[chosen]), torch.tensor(problem.y[chosen, None])
        return measure_noise(model, problem.torch_loss, rows, y, int(batch)).grad_variance

    series = [
        Series("measure_noise, 500 batches", batches, [*map(measured, batches)], "dots"),
        Series("σ² / B", batches, problem.variance(np.zeros(20)) / batches, "theory"),
    ]
    return [Panel("The variance of a batch's gradient", "Batch size B", "Variance", series)]


def gradient_samples():
    """The gradient that each example would give, at one point near the optimum."""
    problem = Problem("squares", 300, 2, 0.7, 0.0)
    here, snapshot = problem.best + np.array([0.08, 0.05]), problem.best + np.array([0.12, 0.0])
    x = torch.tensor(snapshot, requires_grad=True)
    methods = {"SGD": optim.SGD([x], 0), "SVRG": optim.SVRG([x], 0)}
    methods["SVRG"].snapshot(problem.closure(x))
    x.data.copy_(torch.tensor(here))

    def sample(optimizer, example):
        optimizer.step(problem.closure(x, [example]))
        return x.grad.numpy().copy()

    distance = np.linalg.norm(here - snapshot)
    radii = {"σ": np.sqrt(problem.variance(here)), "L ‖x − x̃‖": problem.constants.worst * distance}
    mean, panels = problem.gradients(here).mean(axis=0), []
    for colour, name, (symbol, radius) in zip((1, 2), methods, radii.items(), strict=True):
        samples = np.array([sample(methods[name], i) for i in range(problem.examples)])
        series = [
            Series("one example", *samples.T, "cloud", colour),
            Series(f"radius {symbol}", *(mean[:, None] + radius * _circle()), "theory", 7),
            Series("∇f(x)", *mean[:, None], "dots", 3),
        ]
        title = f"{name}: variance {samples.var(axis=0).sum():.2g}"
        window = {"xlim": (-0.8, 0.8), "ylim": (-0.7, 0.7)}
        panels.append(Panel(title, "g₁", "g₂", series, PLANE | window))
    return panels
