"""Optimizers, usable in any PyTorch loop."""

from noisebatch.optim.fista import FISTA
from noisebatch.optim.katyusha import Katyusha
from noisebatch.optim.saga import SAGA
from noisebatch.optim.sam import SAM
from noisebatch.optim.sgd import GD, SGD, StronglyConvexRate
from noisebatch.optim.svrg import SVRG
from noisebatch.theory.step_sizes import convex_sgd_rate

__all__ = [
    "FISTA",
    "GD",
    "SAGA",
    "SAM",
    "SGD",
    "SVRG",
    "Katyusha",
    "StronglyConvexRate",
    "convex_sgd_rate",
]
