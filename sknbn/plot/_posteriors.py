"""The graph, with each variable's posterior marginal as a bar chart in its node."""

from dataclasses import dataclass
from itertools import pairwise
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.transforms import Bbox
from sklearn.utils import check_scalar

from .._data.evidence import check_one_row
from .._data.times import make_times
from .._estimators.tabular import check_has_posterior, check_no_context
from .._estimators.unwrap import unwrap_model
from .._model.binning import BinnedVariable
from .._model.errors import ImpossibleEvidenceError
from .._model.intervals import compute_credible_bounds
from .._model.segments import sum_other_entries
from .._model.types import MISSING, Floats, Name
from ._canvas import (
    draw_bar,
    draw_box,
    draw_edges,
    draw_error_bar,
    draw_text,
    measure_text_width,
    prepare_axes,
)
from ._layout import Layout
from ._style import (
    ACCENT_BAR,
    ACCENT_COLOR,
    ACCENT_FILL,
    LINE_HEIGHT,
    PADDING,
    PRIMARY_BAR,
    PRIMARY_COLOR,
    PRIMARY_FILL,
)


def plot_posteriors(
    model: Any,
    evidence: Any = None,
    *,
    coverage: float | None = None,
    max_states: int = 10,
    ax: Axes | None = None,
) -> Axes:
    """Draw a model's graph, with the posterior P(variable | evidence) in each node.

    A variable with hard or soft evidence is orange, and an observed state is marked
    "observed". Probabilities are printed as percentages. Within 1% of 0 or 1, they
    keep two significant digits of that distance: "0.02%", "3e-7%", "99.98%",
    "100-3e-7%". "0%" and "100%" mean that the model's result is exactly 0 or 1.

    Parameters
    ----------
    model : fitted estimator
        Exact or neural. Without a graph, its variables are drawn in a grid.
    evidence : dict, Series or DataFrame of one row, optional
        For some variables, a label, a set of labels or a dict of likelihoods (soft
        evidence).
    coverage : float, optional
        Adds credible intervals with this coverage, such as 0.95. The model must have
        `predict_interval`.
    max_states : int, default=10
        The maximum number of bars in a node. A variable with more states shows the
        most probable ones, and the rest as one bar. A continuous variable merges
        adjacent bins.
    ax : matplotlib.axes.Axes, optional
        The drawing, text included, is scaled to fit it. By default, a new figure
        that shows the graph at full size.

    Returns
    -------
    matplotlib.axes.Axes

    See Also
    --------
    plot_network : The graph without probabilities.

    Examples
    --------
    >>> from sknbn.datasets import load_asia
    >>> from sknbn.plot import plot_posteriors
    >>> ax = plot_posteriors(load_asia(), {"smoke": "yes", "xray": "yes"})
    >>> [text.get_text() for text in ax.texts[:9]]
    ['asia', 'yes', '1.2%', 'no', '98.8%', 'smoke', 'yes', 'observed', 'no']
    """
    check_scalar(max_states, "max_states", Integral, min_val=2)
    unwrapped = unwrap_model(model)
    model = unwrapped.model
    schema, parsed = model.schema_, model.reader_.read(unwrapped.transform(evidence))
    row, targets = (
        check_one_row(parsed.evidence),
        model.reader_.get_target_indices(None),
    )
    # Column 0 is the point estimate. Any further columns are posterior draws.
    marginals = model.inference_.compute_marginals(row, targets)
    if np.isnan(marginals).any():
        raise ImpossibleEvidenceError(
            "The evidence is impossible under this model, so the posteriors are "
            "undefined. Change the evidence, or fit with a prior."
        )
    if coverage is not None:
        n_networks = check_has_posterior(model).resolve_n_networks(coverage, None)
        check_no_context(parsed)
        model.check_identified(row, targets, ())
        batches = model.sample_network_batches(n_networks, 0)
        draws = [batch.compute_marginals(row, targets)[:, 0] for _, batch in batches]
        marginals = np.hstack([marginals, *draws])

    charts = {}
    posteriors = np.split(marginals, np.cumsum(schema.sizes)[:-1])
    for v, (name, states) in enumerate(model.states_.items()):
        if v in schema.continuous:
            bars = _merge_bins(posteriors[v], schema.continuous[v], max_states)
        else:
            bars = pd.DataFrame(posteriors[v], map(str, states))
            bars = _merge_improbable_states(bars, max_states)
        values, complements = _summarize_draws(bars.to_numpy(), coverage)
        is_observed = parsed.observed.codes[v, 0] != MISSING
        if is_observed:
            texts = ["observed" if probability else "" for probability in bars[0]]
        else:
            texts = list(map(_format_bar_text, values, complements))
        has_evidence = is_observed or v in parsed.observed.likelihoods
        charts[name] = _NodeChart(
            name, bars.index.tolist(), values, texts, is_observed, has_evidence
        )

    sizes = {name: chart.size for name, chart in charts.items()}
    layout = Layout.from_dag(model.dag_, sizes)
    ax = prepare_axes(layout, ax)
    draw_edges(ax, layout)
    for name, chart in charts.items():
        chart.draw_node(ax, layout.boxes[name])
    return ax


@dataclass(frozen=True)
class _NodeChart:
    """The content of a node: its name, above one bar for each state."""

    name: Name
    states: list[str]
    #: For each bar, the point estimate and then any lower and upper bounds.
    values: Floats
    #: For each bar, the text at its right end.
    texts: list[str]
    is_observed: bool
    #: Whether the variable has hard or soft evidence.
    has_evidence: bool

    @property
    def has_intervals(self) -> bool:
        return self.values.shape[1] > 1

    @property
    def row_height(self) -> float:
        return LINE_HEIGHT + PADDING * self.has_intervals

    @property
    def size(self) -> tuple[float, float]:
        # With a minimum text width, only extreme probabilities change the layout.
        reserved = "99.99% (99.99, 99.99)" if self.has_intervals else "observed"
        text_width = max(map(measure_text_width, [reserved, max(self.texts, key=len)]))
        row_width = max(map(measure_text_width, self.states)) + PADDING + text_width
        width = max(row_width, measure_text_width(self.name, "bold"))
        height = LINE_HEIGHT + self.row_height * len(self.states)
        return width + 3 * PADDING, height + 2 * PADDING

    def draw_node(self, ax: Axes, box: Bbox) -> None:
        outline, bar_color, fill = (
            (ACCENT_COLOR, ACCENT_BAR, ACCENT_FILL)
            if self.has_evidence
            else (PRIMARY_COLOR, PRIMARY_BAR, PRIMARY_FILL)
        )
        draw_box(ax, box, fill, outline)
        left, right = box.x0 + PADDING, box.x1 - PADDING
        top = box.y0 + LINE_HEIGHT + PADDING
        title_position = (left + right) / 2, (box.y0 + top) / 2
        draw_text(ax, *title_position, self.name, ha="center", weight="bold")
        style = "italic" if self.is_observed else "normal"
        for state, values, text in zip(
            self.states, self.values, self.texts, strict=True
        ):
            track = Bbox.from_extents(left, top + 1, right, top + self.row_height - 1)
            draw_bar(ax, track, values[0], bar_color)
            if self.has_intervals and not self.is_observed:
                draw_error_bar(ax, track, values[1], values[2], outline)
            y = top + LINE_HEIGHT / 2
            draw_text(ax, left + PADDING / 2, y, state, ha="left")
            if text:
                draw_text(ax, right - PADDING / 2, y, text, ha="right", style=style)
            top += self.row_height


def _merge_improbable_states(posterior: pd.DataFrame, max_bars: int) -> pd.DataFrame:
    """Keep the most probable states in their order, and sum the rest into one row."""
    if len(posterior) <= max_bars:
        return posterior
    kept = posterior[0].rank(method="first", ascending=False) < max_bars
    others = posterior[~kept].sum(skipna=False).to_frame(f"{(~kept).sum()} others").T
    return pd.concat([posterior[kept], others])


def _merge_bins(
    posterior: Floats, variable: BinnedVariable, max_bars: int
) -> pd.DataFrame:
    """Sum adjacent bins into at most `max_bars` rows, indexed by their ranges."""
    starts = np.unique(np.arange(max_bars) * len(posterior) // max_bars)
    bin_edges = variable.bin_edges[starts[1:] - 1]
    if variable.origin is None:
        edges = [f"{edge:.15g}" for edge in bin_edges]
    else:
        edges = list(make_times(bin_edges, variable.origin).astype(str))
    labels = [f"{lower} to {upper}" for lower, upper in pairwise(edges)]
    labels = [f"≤ {edges[0]}", *labels, f"> {edges[-1]}"] if edges else ["any"]
    return pd.DataFrame(np.add.reduceat(posterior, starts), labels)


def _summarize_draws(bars: Floats, coverage: float | None) -> tuple[Floats, Floats]:
    """Return each bar's estimate and any credible bounds, and 1 minus those values.

    Column 0 of `bars` is the estimate, and the other columns are posterior draws.
    """
    # 1 - p would lose a complement below 1e-16, and miss an exact 1 by rounding error.
    complements = sum_other_entries(bars.T).T
    if coverage is None:
        return bars, complements
    pair = np.stack([bars, complements])
    lower, upper = compute_credible_bounds(pair[..., 1:], pair[..., 0], coverage, 0)
    lower = np.nan_to_num(lower)
    # A draw is NaN if the evidence is impossible under it, which leaves no upper bound.
    if np.isnan(bars).any():
        upper[0], lower[1], upper[1] = 1, 0, 1 - lower[0]
    return (
        np.column_stack([bars[:, 0], lower[0], upper[0]]),
        np.column_stack([complements[:, 0], upper[1], lower[1]]),
    )


def _format_bar_text(values: Floats, complements: Floats) -> str:
    """Return "estimate%", or "estimate% (lower, upper)" if there are bounds."""
    estimate, *bounds = map(_format_percentage, values, complements)
    return f"{estimate}% ({', '.join(bounds)})" if bounds else f"{estimate}%"


def _format_percentage(probability: float, complement: float) -> str:
    """Format 100 * `probability`, to two significant digits of its distance to 0 or 1.

    `complement` is 1 - `probability`, computed without cancellation.
    """
    distance = f"{100 * min(probability, complement):.2g}".replace("e-0", "e-")
    if float(distance) >= 1:
        return f"{100 * probability:.1f}"
    if probability < complement:
        return distance
    if "e" in distance:
        return f"100\N{MINUS SIGN}{distance}"
    return f"{100 - float(distance):.8g}"
