"""Fits of regression distributions to complete rows.

A regression is a generalized linear model on fixed features, with a ridge prior and a
Laplace approximation to its posterior. `family` has the values of each parent and then
of the child, and `weights` are frequencies.
"""

from collections.abc import Collection, Sequence

import numpy as np

from ..._distributions.location_scale import LocationScaleRegression
from ..._distributions.regression import CONTINUOUS, RegressionDistribution
from ..._distributions.softmax import SoftmaxRegression
from ..._model.types import Floats, Integers
from .continuous import fit_location_scale, refit_location_scale
from .discrete import fit_softmax, refit_softmax
from .features import make_linear_features
from .rows import Rows

KINDS = ("linear", "additive", "auto")
# The form is selected on this many distinct rows. Further rows update the posterior.
MAX_BATCH_ROWS = 50_000


def fit_regression(
    family: Sequence[Floats],
    sizes: Sequence[int],
    weights: Floats,
    *,
    kind: str = "auto",
    ordinal: Collection[int] = (),
    groups: Integers | None = None,
) -> RegressionDistribution:
    """Select the form of P(child | parents) and fit it, deterministically.

    `kind` is the most flexible form allowed. `ordinal` has the indices of the ordered
    discrete members of the family. Rows with equal `groups` are dependent.
    """
    if kind not in KINDS:
        raise ValueError(f"kind must be one of {KINDS}; got {kind!r}.")
    if not (weights > 0).any():
        raise ValueError("weights must have a positive entry; got none.")
    rows = Rows.merge_duplicates(family, weights, groups).drop_outliers(sizes)
    batch = rows.select(slice(MAX_BATCH_ROWS))
    features = make_linear_features(batch, sizes[:-1], ordinal)
    model: RegressionDistribution
    if sizes[-1] == CONTINUOUS:
        model = fit_location_scale(batch, features, kind)
    else:
        model = fit_softmax(batch, features, sizes[-1], len(sizes) - 1 in ordinal, kind)
    return _fit_batches(model, rows.select(slice(MAX_BATCH_ROWS, None)), True)


def refit_regression(
    distribution: RegressionDistribution, family: Sequence[Floats], weights: Floats
) -> RegressionDistribution:
    """Fit the same form to other rows, starting from the current parameters.

    A distribution without a posterior is returned unchanged.
    """
    return _fit_batches(distribution, _make_rows(distribution, family, weights), False)


def update_regression(
    distribution: RegressionDistribution, family: Sequence[Floats], weights: Floats
) -> RegressionDistribution:
    """Add a batch of rows, with the current posterior as the prior.

    A distribution without a posterior is returned unchanged.
    """
    return _fit_batches(distribution, _make_rows(distribution, family, weights), True)


def _make_rows(
    model: RegressionDistribution, family: Sequence[Floats], weights: Floats
) -> Rows:
    rows = Rows(np.array(family, float), weights, np.arange(len(weights)))
    return rows.select(weights > 0).drop_outliers([*model.parent_sizes, model.size])


def _fit_batches(
    model: RegressionDistribution, rows: Rows, is_update: bool
) -> RegressionDistribution:
    assert isinstance(model, SoftmaxRegression | LocationScaleRegression)
    n_batches = -(-rows.n_rows // MAX_BATCH_ROWS) if model.has_posterior else 0
    for i in range(n_batches):
        batch = rows.select(slice(i, None, n_batches))
        if isinstance(model, SoftmaxRegression):
            model = refit_softmax(model, batch, is_update or i > 0)
        else:
            model = refit_location_scale(model, batch, is_update or i > 0)
    return model
