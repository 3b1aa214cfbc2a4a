"""What fitting a masked network returns, under any strategy."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from .._model.serialization import stored
from .net import SkorchNet

N_ORDERS = 8


@stored("Gap", "mean", maximum="worst")
@dataclass(frozen=True)
class ApproximationError:
    """The absolute error in probabilities, relative to a teacher."""

    #: On typical queries.
    mean: float = math.nan
    #: On any evaluated query.
    maximum: float = math.nan


@dataclass(frozen=True)
class TrainingResult:
    """A trained net, and what inference with it requires."""

    net: SkorchNet
    #: The variable orders of the chain rule.
    orders: list[list[int]]
    #: The seed of the teacher's particle filter.
    seed: int = 0
    #: From `measure_errors`. Only distillation measures them during fitting.
    errors: Mapping[str, ApproximationError] = field(default_factory=dict)


def sample_orders(n_variables: int, rng: np.random.Generator) -> list[list[int]]:
    """Return random variable orders for the chain rule."""
    return [rng.permutation(n_variables).tolist() for _ in range(N_ORDERS)]
