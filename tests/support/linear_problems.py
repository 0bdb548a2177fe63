"""Small linear problems, and their optima by SciPy."""

import numpy as np
from scipy import optimize, special

from noisebatch.linear import ElasticNet, LogisticRegression

KINDS = ["squares", "logistic", "softmax"]
EXAMPLES, STRENGTH = 200, 0.005


def dataset(kind, examples=EXAMPLES, features=12, seed=0):
    """Mostly zeros, with empty rows and an empty column."""
    random = np.random.default_rng(seed)
    rows = random.normal(0.5, 1, (examples, features)) * (random.random((examples, features)) < 0.4)
    rows[:3], rows[:, -1] = 0, 0
    truth = random.normal(size=(features, 3)) * (np.arange(features) % 2)[:, None]
    scores = rows @ truth + random.normal(size=(examples, 3)) + [0.5, 0, 0]
    targets = {"squares": scores[:, 0], "logistic": (scores[:, 0] > 0) * 1}
    return rows, targets.get(kind, scores.argmax(axis=1))


def estimator(kind, l1_ratio=0.0, total=EXAMPLES, strength=STRENGTH, **options):
    options = {"tol": 1e-11, "max_iter": 5000, "random_state": 0, "l1_ratio": l1_ratio} | options
    if kind == "squares":
        return ElasticNet(strength, **options)
    return LogisticRegression(alpha=total * strength, **options)


def weights_of(model):
    coefficients = np.atleast_2d(model.coef_)
    return np.column_stack([coefficients, np.broadcast_to(model.intercept_, len(coefficients))]).T


def plain_loss(kind, rows, y, weights):
    """The mean loss and its gradient."""
    rows = np.column_stack([rows, np.ones(len(y))])
    margins = rows @ weights
    if kind == "squares":
        slopes = margins - y[:, None]
        return (slopes**2).mean() / 2, rows.T @ slopes / len(y)
    if kind == "logistic":
        margins = np.column_stack([np.zeros(len(y)), margins])
    logs, labelled = special.log_softmax(margins, axis=1), np.eye(margins.shape[1])[y]
    slopes = (np.exp(logs) - labelled)[:, -weights.shape[1] :]
    return -(logs * labelled).sum() / len(y), rows.T @ slopes / len(y)


def plain_objective(kind, rows, y, model, strength=STRENGTH):
    weights, share = weights_of(model).astype(float), model.l1_ratio
    penalty = share * abs(weights[:-1]).sum() + (1 - share) * (weights[:-1] ** 2).sum() / 2
    return plain_loss(kind, rows, y, weights)[0] + strength * penalty


def plain_minimum(kind, rows, y, l1_ratio, intercept=True, strength=STRENGTH):
    """L-BFGS-B on w = u − v with u, v ≥ 0, each feature scaled to a mean square of 1."""
    shape = (2, rows.shape[1] + 1, 3 if kind == "softmax" else 1)
    penalised = strength * np.append(np.ones(rows.shape[1]), 0)[:, None]
    scales = np.append(1 / np.sqrt((rows**2).mean(axis=0) + strength), intercept)[:, None]
    l1, l2 = l1_ratio * penalised, (1 - l1_ratio) * penalised

    def objective(flat):
        up, down = scales * flat.reshape(shape)
        loss, gradient = plain_loss(kind, rows, y, up - down)
        gradient += l2 * (up - down)
        value = loss + (l1 * (up + down) + l2 * (up - down) ** 2 / 2).sum()
        return value, (scales * np.stack([l1 + gradient, l1 - gradient])).ravel()

    flat, options = np.zeros(shape).ravel(), {"ftol": 0, "gtol": 1e-12}
    for _ in range(3):  # it can stall with both u and v large
        signed = np.subtract(*flat.reshape(2, -1))
        start, bounds = np.maximum([signed, -signed], 0).ravel(), optimize.Bounds(0, np.inf)
        flat = optimize.minimize(objective, start, jac=True, bounds=bounds, options=options).x
    return objective(flat)[0]
