"""Readings in; the next batch size and the rate's gain out. Plain numbers, free of torch."""

from noisebatch.control.auto import AutoController as AutoController
from noisebatch.control.base import BoundedController as BoundedController
from noisebatch.control.base import Controller as Controller
from noisebatch.control.base import Job as Job
from noisebatch.control.base import Observation as Observation
from noisebatch.control.cost import CostController as CostController
from noisebatch.control.curvature import CurvatureController as CurvatureController
from noisebatch.control.decider import Decider as Decider
from noisebatch.control.fixed import FixedController as FixedController
from noisebatch.control.kalman import KalmanController as KalmanController
from noisebatch.control.pid import PIDController as PIDController
from noisebatch.control.raw import RawController as RawController
from noisebatch.control.saving import SavingController as SavingController
from noisebatch.control.variance import VarianceController as VarianceController
