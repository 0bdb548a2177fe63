"""Compiled solvers for linear models, as scikit-learn estimators. Free of torch."""

from noisebatch.linear.elastic_net import ElasticNet as ElasticNet
from noisebatch.linear.logistic import LogisticRegression as LogisticRegression
