"""Runs the torch optimizers on a `plain_methods.Problem`, as a user's own loop would."""

import torch
from torch.nn import functional


class Driver:
    def __init__(self, problem, start, kind, **options):
        self.problem, self.evaluations = problem, 0
        self.A, self.y = torch.from_numpy(problem.A), torch.from_numpy(problem.y)
        self.weights = torch.tensor(start, requires_grad=True)
        self.optimizer = kind([self.weights], l2=problem.l2, l1=problem.l1, **options)

    @property
    def x(self):
        return self.weights.detach().numpy().copy()

    @property
    def output(self):
        return self.optimizer.output().get(self.weights, self.weights).detach().numpy().copy()

    def closure(self, rows=slice(None)):
        def backpropagate():
            self.optimizer.zero_grad()
            outputs, targets = self.A[rows] @ self.weights, self.y[rows]
            self.evaluations += len(targets)
            if self.problem.logistic:
                loss = functional.binary_cross_entropy_with_logits(outputs, targets)
            else:
                loss = functional.mse_loss(outputs, targets) / 2
            loss.backward()
            return loss

        return backpropagate

    def step(self, rows=slice(None)):
        self.optimizer.step(self.closure(rows))
        return self.x

    def block(self, number):
        self.optimizer.step(self.closure(self.optimizer.blocks[number]), block=number)
        return self.x

    def round(self, batches):
        self.optimizer.snapshot(self.closure())
        return [self.step(rows) for rows in batches]
