"""A scatter plot of one model's posterior probabilities against another's."""

from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from .._data.labels import match_label
from .._data.likelihoods import split_by_variable
from .._estimators.unwrap import copy_with_lenient_evidence, unwrap_model
from .._model.types import Floats
from ..metrics import mean_absolute_error, sample_queries
from ._style import EDGE_COLOR, PLAIN_TEXT


def plot_agreement(
    model: Any,
    reference: Any,
    evidence: Any = None,
    *,
    label: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot a model's posteriors against a reference's, such as the exact network's.

    Each point is one state of one unobserved variable in one row of the evidence. Where
    the two agree, it lies on the diagonal. The legend gives the mean absolute error.

    Parameters
    ----------
    model : fitted estimator
        The model to evaluate, on the vertical axis. A state that it does not have gets
        probability zero, and as evidence is treated as missing. A row that is
        impossible under it gets the prior marginals, or is omitted if its
        `on_impossible` is "nan".
    reference : fitted estimator
        The reference model, on the horizontal axis.
    evidence : DataFrame or dict, optional
        The queries for both models. By default, the 1,000 of
        `~sknbn.metrics.sample_mae`. A context column goes only to a model that has it.
    label : str, optional
        The model's name in the legend, for axes that several models share.
    ax : matplotlib.axes.Axes, optional
        By default, a new figure.

    Returns
    -------
    matplotlib.axes.Axes

    See Also
    --------
    sknbn.metrics.mean_absolute_error : The number in the legend.

    Examples
    --------
    >>> from sknbn import BayesianNetworkEstimator
    >>> from sknbn.datasets import load_asia
    >>> from sknbn.plot import plot_agreement
    >>> truth = load_asia()
    >>> X = truth.sample(1000, random_state=0)
    >>> model = BayesianNetworkEstimator(truth.dag_).fit(X)
    >>> ax = plot_agreement(model, truth, label="1,000 rows")
    >>> ax.get_legend().get_texts()[0].get_text()
    '1,000 rows: MAE 0.0...'
    """
    unwrapped, reference = unwrap_model(model), unwrap_model(reference).model
    model, evidence = unwrapped.model, unwrapped.transform(evidence)
    if evidence is None:
        evidence = sample_queries(reference, random_state=0)
    evidence = (model if model.context_ else reference).reader_.read_frame(evidence)
    expected = reference.predict_proba(_drop_unused_context(reference, evidence, model))
    # Unknown labels and impossible rows count towards the error instead of raising.
    lenient_model = copy_with_lenient_evidence(
        model, "nan" if model.on_impossible == "nan" else "marginal"
    )
    predicted = lenient_model.predict_proba(
        _drop_unused_context(model, evidence, reference),
        targets=list(reference.states_),
    )
    x, y = expected.to_numpy(), _align_states(predicted, model, reference)
    variables = evidence.loc[:, [name in reference.states_ for name in evidence]]
    codes = reference.reader_.read(variables).observed.codes
    observed = reference.schema_.decode(codes)
    sizes = [len(states) for states in reference.states_.values()]
    # With on_impossible="nan", impossible evidence gives a row of NaN.
    is_possible = ~np.isnan(x + y).any(1)
    is_plotted = observed.isna().to_numpy().repeat(sizes, axis=1) & is_possible[:, None]
    error = mean_absolute_error(
        expected[is_possible], predicted[is_possible], observed[is_possible]
    )

    if ax is None:
        _, ax = plt.subplots(figsize=(4.5, 4.5), layout="constrained")
    ax.axline((0, 0), (1, 1), color=EDGE_COLOR, linewidth=0.8, zorder=0.5)
    legend_label = f"MAE {error:.3g}" if label is None else f"{label}: MAE {error:.3g}"
    # Thousands of points would make a PDF or SVG file large.
    x, y = x[is_plotted], y[is_plotted]
    ax.scatter(x, y, 9, lw=0, alpha=0.4, label=legend_label, rasterized=True)
    ax.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02), aspect="equal")
    ax.set(xlabel="reference's probability", ylabel="model's probability")
    legend = ax.legend(loc="upper left", markerscale=2, handletextpad=0)
    plt.setp(legend.get_texts(), **PLAIN_TEXT)
    plt.setp(legend.legend_handles, alpha=1)
    return ax


def _drop_unused_context(
    model: Any, evidence: pd.DataFrame, other_model: Any
) -> pd.DataFrame:
    """Drop the context columns that only `other_model` reads."""
    unused = other_model.context_.keys() - set(model.columns_)
    return evidence.loc[:, [name not in unused for name in evidence]]


def _align_states(probabilities: pd.DataFrame, model: Any, reference: Any) -> Floats:
    """Return `probabilities` with the columns in the state order of `reference`."""
    columns, blocks = [], split_by_variable(probabilities)
    for name, states in reference.states_.items():
        block, labels = blocks[name].to_numpy(), model.states_[name]
        for state in states:
            i = labels.index(state) if state in labels else match_label(state, labels)
            columns.append(np.zeros(len(block)) if i is None else block[:, i])
    return np.column_stack(columns)
