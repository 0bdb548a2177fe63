"""The kernels take the same steps as `noisebatch.optim`, whether their updates are lazy or not."""

from itertools import islice

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from support.linear_problems import KINDS, dataset
from torch.nn import functional

from noisebatch import optim
from noisebatch.errors import InputError
from noisebatch.linear import textbook
from noisebatch.linear.newton.growing_gram import GrowingGram
from noisebatch.linear.newton.hessians import partial_hessian, softmax_hessian
from noisebatch.linear.numerics.factoring import Factor
from noisebatch.linear.numerics.sampling import shuffled_epoch
from noisebatch.linear.objective import rows as products
from noisebatch.linear.objective.losses import Logistic, Softmax, Squares
from noisebatch.linear.objective.penalty import Penalty
from noisebatch.theory.step_sizes import linear_smoothness

LOSSES = {"squares": Squares, "logistic": Logistic, "softmax": lambda y: Softmax(y, 3)}
EXAMPLES = 20
ORDERS = np.random.default_rng(0).integers(EXAMPLES, size=(3, 2 * EXAMPLES))


class TorchModel:
    def __init__(self, kind, rows, y, l2, l1):
        self.kind, self.rows, self.y = kind, torch.tensor(rows), torch.tensor(y)
        outputs = 3 if kind == "softmax" else 1
        self.weight = torch.zeros(rows.shape[1], outputs, dtype=torch.float64, requires_grad=True)
        self.bias = torch.zeros(1, outputs, dtype=torch.float64, requires_grad=True)
        self.groups = [{"params": [self.weight], "l2": l2, "l1": l1}, {"params": [self.bias]}]

    def closure(self, chosen=slice(None)):
        def evaluate():
            self.weight.grad = self.bias.grad = None
            margins, y = self.rows[chosen] @ self.weight + self.bias, self.y[chosen]
            if self.kind == "softmax":
                loss = functional.cross_entropy(margins, y)
            elif self.kind == "logistic":
                loss = functional.binary_cross_entropy_with_logits(margins[:, 0], y.double())
            else:
                loss = functional.mse_loss(margins[:, 0], y) / 2
            loss.backward()
            return loss

        return evaluate

    def assert_at(self, point, optimizer):
        parts = [optimizer.output().get(part, part) for part in (self.weight, self.bias)]
        assert point.weights.any()
        np.testing.assert_allclose(point.weights, torch.cat(parts).detach(), rtol=0, atol=1e-12)


@pytest.fixture(
    params=[(kind, *pair) for kind in KINDS for pair in [(0.05, 0), (0, 0.02)]], ids=str
)
def twins(request):
    """A torch model, the same problem's start for dense and sparse kernels, and its constants."""
    kind, l2, l1 = request.param
    rows, y = dataset(kind, EXAMPLES, 6)
    starts = [
        textbook.origin(layout(rows), LOSSES[kind](y), l2, l1, intercept=True)
        for layout in (np.array, sparse.csr_array)
    ]
    return TorchModel(kind, rows, y, l2, l1), starts, linear_smoothness(rows, kind, l2, True)


def test_saga_takes_the_steps_of_the_torch_optimizer(twins):
    model, starts, constants = twins
    rate = 1 / (3 * constants.worst)
    optimizer = optim.SAGA(model.groups, rate, examples=EXAMPLES, block_size=1)
    block_of = torch.cat(optimizer.blocks).argsort()
    for order, *points in zip(
        ORDERS, *(textbook.saga(s, ORDERS, rate) for s in starts), strict=True
    ):
        for i in order:
            optimizer.step(model.closure([i]), block=block_of[i])
        for point in points:
            model.assert_at(point, optimizer)


@pytest.mark.parametrize("method", ["svrg", "katyusha"])
def test_snapshot_methods_take_the_steps_of_the_torch_optimizers(twins, method):
    model, starts, constants = twins
    rate = 1 / (3 * constants.worst)
    if method == "svrg":
        optimizer = optim.SVRG(model.groups, rate)
        runs = [textbook.svrg(start, ORDERS, rate) for start in starts]
    else:
        optimizer = optim.Katyusha(model.groups, rate, round_steps=ORDERS.shape[1])
        runs = [textbook.katyusha(s, ORDERS, constants.worst, constants.convexity) for s in starts]
    for order, *points in zip(ORDERS, *runs, strict=True):
        optimizer.snapshot(model.closure())
        for i in order:
            optimizer.step(model.closure([i]))
        for point in points:
            model.assert_at(point, optimizer)


def test_sgd_takes_the_steps_of_the_torch_optimizer(twins):
    model, (start, _), constants = twins
    order, optimizer, iterates = ORDERS[0], optim.SGD(model.groups, 0), []
    rates = 1 / (constants.worst * np.sqrt(1 + np.arange(len(order))))
    for i, rate in zip(order, rates, strict=True):
        for group in optimizer.param_groups:
            group["lr"] = rate
        optimizer.step(model.closure([i]))
        iterates.append(torch.cat([model.weight, model.bias]).detach().numpy())
    last, mean = textbook.sgd(start, order, rates)
    model.assert_at(last, optimizer)
    np.testing.assert_allclose(mean.weights, np.mean(iterates, axis=0), atol=1e-12)


@pytest.mark.parametrize("method", [optim.GD, optim.FISTA])
def test_full_gradient_methods_take_the_steps_of_the_torch_optimizers(twins, method):
    model, starts, constants = twins
    rate = 1 / constants.whole
    optimizer = method(model.groups, rate)
    runs = [textbook.full_gradient(start, rate, method is optim.FISTA) for start in starts]
    for points in islice(zip(*runs, strict=True), 10):
        optimizer.step(model.closure())
        for point in points:
            model.assert_at(point, optimizer)


@pytest.mark.parametrize("method", ["saga", "svrg", "katyusha"])
@given(
    kind=st.sampled_from(KINDS),
    l2=st.sampled_from([0, 1e-9, 1e-3, 3]),
    l1=st.sampled_from([0, 1e-4, 3e-3]),
    positive=st.booleans(),
    seed=st.integers(0, 10**6),
)
def test_lazy_updates_equal_eager_ones(method, kind, l2, l1, positive, seed):
    """Features sit out for hundreds of steps, and their weights meet zero meanwhile."""
    random = np.random.default_rng(seed)
    rows, y = dataset(kind, 300, 30, seed)
    rows *= random.random(rows.shape) < np.geomspace(0.005, 1, 30)
    worst, ends = linear_smoothness(rows, kind, 0, True).worst, []
    weights = abs(random.normal(0, 0.02, (31, 3 if kind == "softmax" else 1)))
    orders = random.integers(300, size=(3, 600))
    for layout in (np.array, sparse.csr_array):
        problem = textbook.origin(layout(rows), LOSSES[kind](y), intercept=True).problem
        problem.penalty = Penalty.of(l2, l1, positive)
        settings = (worst, l2) if method == "katyusha" else (1 / (3 * worst),)
        *_, end = getattr(textbook, method)(problem.at(weights), orders, *settings)
        ends.append(end.weights)
    np.testing.assert_allclose(*ends, rtol=0, atol=1e-10)


def test_importance_sampling_is_unbiased_and_even():
    random, probabilities = np.random.default_rng(0), np.array([0.02, 0.08, 0.15, 0.3, 0.45])
    passes = [shuffled_epoch(probabilities, random) for _ in range(3000)]
    counts = np.array([np.bincount(order, minlength=5) for order in passes])
    np.testing.assert_allclose(counts.mean(axis=0), 5 * probabilities, atol=0.03)
    assert abs(counts - 5 * probabilities).max() < 1


@pytest.mark.parametrize("outputs", [1, 2, 7, 20])
@pytest.mark.parametrize("layout", [np.array, sparse.csr_array])
def test_products_shared_among_threads_equal_numpys(outputs, layout, monkeypatch):
    monkeypatch.setattr(products, "THREADS", 3)
    monkeypatch.setattr(products, "WORTH_A_THREAD", 1)
    matrix, random = dataset("squares")[0].astype(np.float32), np.random.default_rng(0)
    rows, whole = products.rows_of(layout(matrix)), np.c_[matrix, np.ones(len(matrix))]
    weights, slopes = (random.normal(size=(size, outputs)) for size in whole.shape[::-1])
    np.testing.assert_allclose(rows.times(weights), whole @ weights, atol=1e-12)
    np.testing.assert_allclose(rows.transposed(slopes), whole.T @ slopes, atol=1e-12)


@pytest.mark.parametrize("layout", [np.array, sparse.csr_array])
def test_the_hessian_from_pairs_of_classes_is_the_softmax_hessian(layout):
    rows, y = dataset("softmax", 30, 4)
    weights = np.random.default_rng(0).normal(size=(5, 3))
    point = textbook.origin(layout(rows), Softmax(y, 3), intercept=True).problem.at(weights)
    whole = torch.tensor(np.c_[rows, np.ones(30)])
    expected = torch.autograd.functional.hessian(
        lambda flat: functional.cross_entropy(whole @ flat.view(5, 3), torch.tensor(y)),
        torch.tensor(weights).ravel(),
    ).numpy()
    chosen = np.array([0, 2, 4, 6, 7, 12, 13, 14])
    found = partial_hessian(point, *np.divmod(chosen, 3), draws=10**9)
    np.testing.assert_allclose(found, expected[np.ix_(chosen, chosen)], atol=1e-9)
    if layout is np.array:
        np.testing.assert_allclose(softmax_hessian(point), expected, atol=1e-14)


@pytest.mark.parametrize("size", [1, 7, 130])
def test_a_stack_of_factors_solves_each_outputs_system(size):
    random = np.random.default_rng(0)
    roots, vectors = random.normal(size=(3, size, 2 * size)), random.normal(size=(size + 1, 3))
    hessians = roots @ roots.transpose(0, 2, 1)
    expected = [[*np.linalg.solve(hessians[k], vectors[:-1, k]), 0] for k in range(3)]
    np.testing.assert_allclose(Factor(hessians).solve(vectors).T, expected, atol=1e-10)
    singular = np.ones((size, size))
    assert Factor(singular).solve(singular[0]).sum() == pytest.approx(1)


def test_an_order_out_of_range_is_refused():
    start = textbook.origin(np.eye(2), Squares(np.ones(2)))
    with pytest.raises(InputError, match="from 0 to 1"):
        textbook.sgd(start, [0, 2], 0.1)


@pytest.mark.parametrize("layout", [np.array, np.float32, sparse.csr_array])
@pytest.mark.parametrize("features", [np.arange(120), np.array([0, 7, 8, 119])], ids=len)
@pytest.mark.parametrize("factors", [np.full(700, 0.5), np.arange(700) % 3 / 2], ids=np.ptp)
def test_gram_matrices_equal_numpys(layout, features, factors, monkeypatch):
    for name, value in {"SLAB": 1000, "THREADS": 3, "WORTH_A_THREAD": 1}.items():
        monkeypatch.setattr(products, name, value)
    rows = np.round(8 * dataset("squares", 700, 120)[0])
    chosen = np.column_stack([rows[:, features], np.ones(len(rows))])
    gram = products.rows_of(layout(rows)).gram(factors, features)
    np.testing.assert_allclose(gram, chosen.T * factors @ chosen, atol=1e-9)


@pytest.mark.parametrize("precision", [np.float64, np.float32])
def test_a_gram_matrix_that_grows_and_starts_afresh_equals_numpys(precision):
    (rows, y), random = dataset("squares", 50, 30), np.random.default_rng(0)
    problem = textbook.origin(rows := rows.astype(precision), Squares(y), intercept=True).problem
    problem.fractions = random.dirichlet(np.ones(50))
    growing, whole = GrowingGram(problem, capacity=12), np.c_[rows, np.ones(50)]
    for size in random.integers(1, 12, 30):
        features, change = np.sort(random.permutation(31)[:size]), random.normal(size=size)
        chosen = whole[:, features]
        expected = chosen.T * problem.fractions @ chosen
        np.testing.assert_allclose(growing.among(features), expected, atol=1e-14)
        np.testing.assert_allclose(
            growing.margins(features, change)[:, 0], chosen @ change, atol=1e-13
        )
