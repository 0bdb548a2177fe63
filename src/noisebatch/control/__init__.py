"""Readings in; the next batch size and the rate's gain out. Plain numbers, free of torch."""

from noisebatch.control.auto import AutoController
from noisebatch.control.base import BoundedController, Controller, Observation
from noisebatch.control.curvature import CurvatureController
from noisebatch.control.decider import Decider, Job
from noisebatch.control.fixed import FixedController
from noisebatch.control.kalman import KalmanController
from noisebatch.control.pid import PIDController
from noisebatch.control.raw import RawController
from noisebatch.control.variance import VarianceController

__all__ = [
    "AutoController",
    "BoundedController",
    "Controller",
    "CurvatureController",
    "Decider",
    "FixedController",
    "Job",
    "KalmanController",
    "Observation",
    "PIDController",
    "RawController",
    "VarianceController",
]
