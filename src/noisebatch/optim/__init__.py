"""Optimizers, usable in any PyTorch loop."""

from noisebatch.optim.fista import FISTA as FISTA
from noisebatch.optim.katyusha import Katyusha as Katyusha
from noisebatch.optim.muon import Muon as Muon
from noisebatch.optim.saga import SAGA as SAGA
from noisebatch.optim.sam import SAM as SAM
from noisebatch.optim.sgd import GD as GD
from noisebatch.optim.sgd import SGD as SGD
from noisebatch.optim.sgd import StronglyConvexRate as StronglyConvexRate
from noisebatch.optim.svrg import SVRG as SVRG
from noisebatch.theory.step_sizes import convex_sgd_rate as convex_sgd_rate
