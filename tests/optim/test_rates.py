"""Each method reaches the rate that is proven for it. Sampling is with replacement."""

import copy

import numpy as np
import pytest
import torch
from support.driver import Driver
from support.plain_methods import Problem
from torch.optim.swa_utils import AveragedModel

from noisebatch import measure_noise
from noisebatch.optim import (
    FISTA,
    GD,
    SAGA,
    SGD,
    SVRG,
    Katyusha,
    StronglyConvexRate,
    convex_sgd_rate,
)
from noisebatch.theory.step_sizes import linear_smoothness


def descend(optimizer, x, gradient):
    x.grad = gradient
    optimizer.step()


def test_convex_sgd_keeps_within_its_bound():
    """f is Huber's loss, so G = 1. Each of the 2,000 coordinates is a run of its own."""
    gaps = {}
    for steps in (25, 400):
        model = torch.nn.ParameterList([torch.full((2000,), 3.0)])
        x, mean = model[0], AveragedModel(model)
        optimizer = SGD([x], convex_sgd_rate(radius=3, gradient_bound=1, variance=4, steps=steps))
        for _ in range(steps):
            mean.update_parameters(model)
            descend(optimizer, x, x.detach().clamp(-1, 1) + 2 * torch.randn(2000))
        gaps[steps] = torch.nn.functional.huber_loss(mean.module[0], torch.zeros(2000)).item()
        assert gaps[steps] <= 3 * np.sqrt((1 + 4) / steps)
    assert gaps[400] <= gaps[25] / 4


def test_strongly_convex_sgd_falls_as_one_over_t():
    curvature, x = torch.tensor([1.0, 20.0]), torch.full((2000, 2), 5.0, requires_grad=True)
    optimizer = SGD([x], lr=1)
    scheduler, errors = StronglyConvexRate(optimizer, smoothness=20, convexity=1), {}
    for t in range(1, 1601):
        descend(optimizer, x, curvature * x.detach() + torch.randn(2000, 2))
        scheduler.step()
        errors[t] = x.detach().square().sum(1).mean().item()
    assert all(errors[t] <= 4 * 2 / t + 50 * (80 / t) ** 4 for t in range(80, 1601))
    assert errors[800] / errors[1600] == pytest.approx(2, rel=0.15)


@pytest.mark.parametrize(
    ("rate", "batch", "momentum"), [(0.05, 1, 0), (0.5, 1, 0), (0.2, 4, 0), (0.02, 1, 0.8)]
)
def test_constant_steps_stall_in_the_noise_ball(rate, batch, momentum):
    x = torch.zeros(10_000, requires_grad=True)
    optimizer = SGD([x], rate, momentum)
    for _ in range(150):
        descend(optimizer, x, x.detach() + torch.randn(batch, 10_000).mean(0))
    level = rate / (batch * (2 - rate)) / (1 - momentum)
    assert x.detach().square().mean().item() == pytest.approx(level, rel=0.05)


def test_a_batch_divides_the_variance():
    model, x, y = torch.nn.Linear(50, 20), torch.randn(4096, 50), torch.randn(4096, 20)
    one, *others = (
        size * measure_noise(model, torch.nn.MSELoss(), x, y, size).grad_variance
        for size in (1, 4, 16)
    )
    assert others == pytest.approx([one, one], rel=0.05)


def conditioned(n, d, kappa, l2=False):
    """Least squares on unit rows, so that L = 1, with the optimum along the flattest direction."""
    generator = np.random.default_rng(0)
    A = generator.normal(size=(n, d)) * np.geomspace(1, 0.3 / np.sqrt(kappa), d)
    A /= np.linalg.norm(A, axis=1, keepdims=True)
    problem = Problem(A, A @ np.ones(d) + 1e-3 * generator.normal(size=n), l2=l2 / kappa)
    hessian = A.T @ A / n + problem.l2 * np.eye(d)
    best = np.linalg.solve(hessian, A.T @ problem.y / n)
    values = np.linalg.eigvalsh(hessian)
    return problem, best, lambda x: (x - best) @ hessian @ (x - best) / 2, values[0], values[-1]


def test_gradient_descent_is_linear_and_fista_falls_as_one_over_t_squared():
    problem, best, gap, mu, L = conditioned(30, 20, 1e5)
    gd, fista = (Driver(problem, np.zeros(20), kind, lr=1 / L) for kind in (GD, FISTA))
    for t in range(1, 301):
        assert gap(gd.step()) <= (1 - mu / L) ** t * gap(np.zeros(20))
        assert gap(fista.step()) <= 2 * L * best @ best / (t + 1) ** 2
    assert gap(fista.x) < gap(gd.x) / 30

    problem, best, gap, mu, L = conditioned(30, 3, 2)
    gd = Driver(problem, np.zeros(3), GD, lr=1 / L)
    *_, x = (gd.step() for _ in range(int(L / mu * np.log(1e10))))
    assert gap(x) <= 1e-10 * gap(np.zeros(3))


def test_noisy_fista_needs_a_growing_batch():
    problem, generator = Problem.random(n=4000), np.random.default_rng(0)
    least = problem.value(problem.optimum())

    def final_gap(size_at):
        driver = Driver(problem, np.zeros(5), FISTA, lr=0.5)
        steps = [driver.step(generator.integers(4000, size=size_at(t))) for t in range(1, 101)]
        return np.mean([problem.value(x) for x in steps[-20:]]) - least

    assert final_gap(lambda t: 16 + t * t) < final_gap(lambda t: 16) / 30


def corrected_gradients(driver, step_on, count):
    """The gradient that each example would give next."""
    clones = [copy.deepcopy(driver) for _ in range(count)]
    for index, clone in enumerate(clones):
        step_on(clone, index)
    return np.array([clone.weights.grad.numpy() for clone in clones])


def one_example(driver, index):
    driver.step([index])


def test_svrg_halves_the_gap_each_round_and_its_variance_vanishes():
    problem, _, gap, mu, _ = conditioned(20, 2, 0.3)
    driver = Driver(problem, np.zeros(2), SVRG, lr=1 / 10, iterate="random")
    generator, gaps, variances = np.random.default_rng(0), [], []
    for _ in range(4):
        driver.optimizer.snapshot(driver.closure())
        gaps.append(gap(driver.x))
        for index in generator.integers(20, size=int(100 / mu) + 1):
            driver.step([index])
        variances.append(corrected_gradients(driver, one_example, 20).var(0).sum())
        assert variances[-1] <= 4 * (gap(driver.x) + gaps[-1])  # Xiao and Zhang's bound, L = 1
    assert all(later <= gaps[0] / 2**n for n, later in enumerate(gaps))
    assert variances[-1] < 1e-4 * variances[0]


def test_saga_needs_n_plus_kappa_evaluations_for_each_factor_of_e():
    problem, _, gap, mu, _ = conditioned(50, 4, 5)
    driver = Driver(problem, np.zeros(4), SAGA, lr=1 / 3, examples=50, block_size=1)
    for number in np.random.default_rng(0).integers(50, size=int(2 * (50 + 1 / mu) * np.log(1e8))):
        driver.block(number)
    assert gap(driver.x) <= 1e-8 * gap(np.zeros(4))


def test_katyusha_beats_svrg_when_kappa_is_far_above_n():
    n, kappa = 10, 4000
    problem, _, gap, _, _ = conditioned(n, 8, kappa, l2=True)
    katyusha = Driver(problem, np.zeros(8), Katyusha, lr=1 / 3, round_steps=2 * n)
    svrg, generator = Driver(problem, np.zeros(8), SVRG, lr=1), np.random.default_rng(0)
    for driver in (katyusha, svrg):
        while driver.evaluations < 3 * (n + np.sqrt(n * kappa)) * np.log(1e8):
            driver.round(generator.integers(n, size=(2 * n, 1)))
    assert gap(katyusha.output) <= 1e-8 * gap(np.zeros(8))
    assert gap(svrg.x) > 1000 * gap(katyusha.output)


def test_katyusha_without_strong_convexity_falls_as_one_over_rounds_squared():
    problem, best, *_ = conditioned(10, 10, 1e4)
    driver, generator = Driver(problem, np.zeros(10), Katyusha, lr=1 / 3), np.random.default_rng(0)
    for s in range(1, 61):
        driver.round(generator.integers(10, size=(20, 1)))
        bound = 8 * (problem.value(0 * best) + 1.5 * best @ best / 20) / (s + 3) ** 2
        assert problem.value(driver.output) - problem.value(best) <= bound


@pytest.mark.parametrize("kind", [SVRG, Katyusha])
def test_snapshot_gradients_are_unbiased(kind):
    problem = Problem.random(logistic=True)
    driver = Driver(problem, np.ones(5), kind, lr=0.3)
    driver.round([[3], [7], [1]])
    points = []

    def step_on(clone, index):
        backpropagate = clone.closure([index])
        clone.optimizer.step(lambda: (points.append(clone.x), backpropagate())[1])

    mean = corrected_gradients(driver, step_on, 24).mean(0)
    np.testing.assert_allclose(mean, problem.gradient(points[0]), atol=1e-14)


def test_saga_is_unbiased_with_a_short_last_block():
    problem = Problem.random(logistic=True)
    driver = Driver(problem, np.ones(5), SAGA, lr=0.3, examples=24, block_size=5)
    for number in (4, 0, 2):
        driver.block(number)
    mean = corrected_gradients(driver, Driver.block, 5).mean(0)
    np.testing.assert_allclose(mean, problem.gradient(driver.x), atol=1e-14)


@pytest.mark.parametrize("bias", [False, True])
def test_smoothness_runs_from_the_steepest_example_to_the_whole_sum(bias):
    A = Problem.random(n=40).A + 0.3
    full = np.column_stack([A, np.ones(40)]) if bias else A
    smoothness = linear_smoothness(A, "logistic", 0.01, bias)
    assert smoothness.at(1) == pytest.approx((full**2).sum(1).max() / 4 + 0.01)
    whole = np.linalg.eigvalsh(full.T @ full / 40)[-1] / 4 + 0.01
    assert smoothness.at(40) == smoothness.at(99) == pytest.approx(whole, rel=1e-3)
