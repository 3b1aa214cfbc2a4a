"""Bayesian networks and their neural understudies, for scikit-learn."""

from ._estimators.averaged import AveragedNetworks
from ._estimators.bayesian_network import BayesianNetworkEstimator
from ._estimators.classifier import NetworkClassifier
from ._estimators.imputer import NetworkImputer
from ._estimators.regressor import NetworkRegressor
from ._estimators.understudy import NeuralBNUnderstudy
from ._io.archive import load
from ._model.errors import ImpossibleEvidenceError, IntractableError

__version__ = "0.4.0"

__all__ = [
    "AveragedNetworks",
    "BayesianNetworkEstimator",
    "ImpossibleEvidenceError",
    "IntractableError",
    "NetworkClassifier",
    "NetworkImputer",
    "NetworkRegressor",
    "NeuralBNUnderstudy",
    "load",
]
