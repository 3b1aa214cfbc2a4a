"""Structure learning, and tests and comparisons of given graphs."""

from ._check import check_dag
from ._k2 import K2Search
from ._marginal import log_bayes_factor, log_marginal_likelihood
from ._pc import PCSearch
from ._score import ScoreSearch
from ._tree import TreeSearch

__all__ = [
    "K2Search",
    "PCSearch",
    "ScoreSearch",
    "TreeSearch",
    "check_dag",
    "log_bayes_factor",
    "log_marginal_likelihood",
]
