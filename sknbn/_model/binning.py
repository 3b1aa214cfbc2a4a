"""A binned continuous variable, and weighted quantile helpers for choosing bins."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from scipy.special import ndtri

from .serialization import check_loaded, check_loaded_array, stored
from .types import MISSING, Codes, Floats

# The levels of each bin's stored quantiles; denser at the ends, to resolve long tails.
QUANTILE_LEVELS = (1 - np.cos(np.linspace(0, np.pi, 65))) / 2
# The fraction of a bin's mass that may lie anywhere in it, outside the training values.
UNOBSERVED_MASS = 0.01
# A bin's density is a histogram between every nth quantile; more would fit noise.
DENSITY_STRIDE = 16
# The width that the density gives a point mass, in standard deviations, unless the
# resolution is coarser.
POINT_MASS_WIDTH = 0.03
# The minimum of P(range | bin) for a bin that overlaps the range, against underflow.
MIN_RANGE_PROBABILITY = 1e-12
#: The resolutions that are detected, in descending order.
DECIMAL_RESOLUTIONS = tuple(1 / 10**n_decimals for n_decimals in range(7))


@stored(
    "Measurement",
    "means",
    "quantiles",
    "resolution",
    "origin",
    "is_legacy",
    bin_edges="cuts",
    frequencies="shares",
    is_integer="whole",
)
@dataclass(frozen=True, eq=False)
class BinnedVariable:
    """Bin edges, and the distribution of the training values within each bin.

    State k is the bin ``(bin_edges[k - 1], bin_edges[k]]``. The first and last
    bins are unbounded.
    """

    bin_edges: Floats
    #: Each bin's fraction of the total weight.
    frequencies: Floats
    means: Floats
    #: Each bin's quantiles at `QUANTILE_LEVELS`, shaped (states, levels).
    quantiles: Floats
    #: Whether all training values were integers.
    is_integer: bool
    #: The step of which all training values were multiples, or 0.
    resolution: float = 0.0
    #: For dates or durations, the one that 0 denotes. The numbers are then seconds.
    origin: Any = None
    #: Whether it is from file format 3, whose models have no density within a bin, and
    #: predict means without conditioning on the predicted labels.
    is_legacy: bool = False

    @classmethod
    def from_values(cls, values: Floats, weights: Floats, edges: Floats) -> Self:
        """Summarize the result of `sum_weights_by_value`. No bin may be empty."""
        ends = values.searchsorted(edges, "right")
        lows, highs = [None, *np.nextafter(edges, np.inf)], [*edges, None]
        bins = np.split(values, ends), np.split(weights, ends), lows, highs
        frequencies, means, quantiles = [], [], []
        for x, w, low, high in zip(*bins, strict=True):
            frequencies.append(w.sum() / weights.sum())
            quantiles.append(knots := _smooth_quantiles(x, w, low, high))
            mean = np.clip(x @ (w / w.sum()), x[0], x[-1])
            # The mean of a single row would store its value.
            is_single_row = len(x) == 1 and w[0] < 2
            means.append(np.median(knots) if is_single_row else mean)
        return cls(
            edges,
            np.array(frequencies),
            np.array(means),
            np.array(quantiles),
            are_integers(values),
            find_resolution(values, DECIMAL_RESOLUTIONS),
        )

    def validate(self) -> None:
        """Raise `ValueError` if the loaded arrays are inconsistent."""
        size = len(self.bin_edges) + 1
        check_loaded_array(self.bin_edges, [size - 1], "bin_edges")
        check_loaded_array(self.frequencies, [size], "Bin frequencies", minimum=0)
        check_loaded_array(self.means, [size], "Bin means")
        check_loaded_array(
            self.quantiles, [size, len(QUANTILE_LEVELS)], "Bin quantiles"
        )
        numbers = np.vstack([self.means, self.quantiles.T])
        is_in_bin = assign_bins(numbers, self.bin_edges) == range(size)
        is_sorted = (np.diff(self.quantiles.ravel()) >= 0).all()
        check_loaded(
            is_in_bin.all() and is_sorted,
            "Bin means and quantiles must be sorted and lie within their bins; got "
            f"means {self.means} for bin_edges {self.bin_edges}.",
        )
        check_loaded(
            np.isclose(total := self.frequencies.sum(), 1),
            f"Bin frequencies must sum to 1; got {total}.",
        )
        check_loaded_array(np.array(self.resolution), [], "resolution", minimum=0)

    def normal_scores(self, numbers: Floats) -> Floats:
        """Map numbers by their rank to a standard normal; NaN stays NaN."""
        return np.interp(numbers, *self._normal_score_knots)

    def compute_means(self, posteriors: Floats, bounds: Floats | None) -> Floats:
        """Return each row's mean, given `posteriors` shaped (states, rows).

        Here and below, `bounds` is the variable's entry of `Evidence.ranges`.
        """
        means = (posteriors * self.means[:, None]).sum(0)
        if bounds is not None and (rows := np.flatnonzero(~np.isnan(bounds[0]))).size:
            low, high = self._find_level_bounds(bounds := bounds[:, rows])
            codes = np.arange(len(self.means))[:, None]
            midpoints = np.convolve(QUANTILE_LEVELS, [0.5, 0.5], "valid")
            bin_means = sum(
                weight * self._invert_cdf(codes, low + level * (high - low))
                for level, weight in zip(
                    midpoints, np.diff(QUANTILE_LEVELS), strict=True
                )
            )
            means[rows] = (posteriors[:, rows] * np.clip(bin_means, *bounds)).sum(0)
        return means

    def compute_quantiles(
        self, posteriors: Floats, levels: Floats, bounds: Floats | None
    ) -> Floats:
        """Return quantiles shaped (levels, rows); NaN where `posteriors` are."""
        cdf = posteriors.cumsum(0)
        targets = levels[:, None] * cdf[-1]
        codes = ((cdf < targets[:, None]) | (cdf == 0)).sum(1)
        excess = np.take_along_axis(cdf, codes, 0) - targets
        bin_levels = 1 - excess / np.take_along_axis(posteriors, codes, 0)
        return self._invert_truncated_cdf(codes, bin_levels.clip(0, 1), bounds)

    def sample_values(
        self, codes: Codes, rng: np.random.Generator, bounds: Floats | None = None
    ) -> Floats:
        """Sample a value in each bin of `codes`, by inverting its quantile function."""
        numbers = self._invert_truncated_cdf(codes, rng.random(len(codes)), bounds)
        return np.where(codes == MISSING, np.nan, self.round_values(numbers, bounds))

    def round_values(self, numbers: Floats, bounds: Floats | None = None) -> Floats:
        """Round `numbers` to the resolution of the training values, within `bounds`."""
        numbers = round_to_resolution(
            numbers, self.resolution or float(self.is_integer)
        )
        if bounds is None:
            return numbers
        return clip_to_range(numbers, self._round_bounds(bounds)[0])

    def compute_log_density(self, numbers: Floats) -> Floats:
        """Return log p(number | its bin), or 0 for NaN.

        The density is a histogram, mixed with a Laplace density that gives the tails.
        """
        if self.is_legacy:
            return np.zeros(len(numbers))
        codes, (lows, highs) = assign_bins(numbers, self.bin_edges), self._bin_bounds
        knots, scale = self.quantiles[:, ::DENSITY_STRIDE].T, self._tail_scale
        margin = max(self.resolution, POINT_MASS_WIDTH * scale) / 2
        starts = np.nextafter(knots[:-1] - margin, -np.inf).clip(lows)
        ends = (knots[1:] + margin).clip(None, highs)
        heights = np.diff(QUANTILE_LEVELS[::DENSITY_STRIDE])[:, None] / (ends - starts)
        is_inside = (starts[:, codes] < numbers) & (numbers <= ends[:, codes])
        histogram = (heights[:, codes] * is_inside).sum(0)
        normalizers = 2 * scale * self._integrate_tails(lows[:, None], highs[:, None])
        with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
            log_density = np.logaddexp(
                np.log((1 - UNOBSERVED_MASS) * histogram),
                np.log(UNOBSERVED_MASS / normalizers[codes, 0])
                - np.abs(numbers - self.means[codes]) / scale,
            )
        return np.where(codes == MISSING, 0, log_density)

    def compute_range_probabilities(self, bounds: Floats) -> Floats:
        """Return P(range | bin), shaped (states, rows); 1 in a row without a range."""
        low, high = self._find_level_bounds(bounds)
        lows, highs = self._bin_bounds[..., None]
        starts, ends = bounds[0].clip(lows, highs), bounds[1].clip(lows, highs)
        tails = self._integrate_tails(starts, ends) / self._integrate_tails(lows, highs)
        mass = high - low + UNOBSERVED_MASS * (tails - (high - low))
        overlaps = (bounds[0] <= highs) & (bounds[1] > lows)
        mass = overlaps * mass.clip(MIN_RANGE_PROBABILITY, 1)
        return np.where(np.isnan(bounds[0]), 1, mass)

    def compute_rebinning_matrix(self, edges: Floats) -> Floats:
        """Return P(bin under `edges` | state), shaped (new bins, states)."""
        cdf = [
            np.interp(edges, knots, QUANTILE_LEVELS, left=0, right=1)
            for knots in self.quantiles
        ]
        observed_mass = np.diff(cdf, prepend=0, append=1).T
        old_edges, new_edges = (
            np.hstack([-np.inf, c, np.inf]) for c in (self.bin_edges, edges)
        )
        overlap = (new_edges[:-1, None] < old_edges[1:]) & (
            new_edges[1:, None] > old_edges[:-1]
        )
        return (
            1 - UNOBSERVED_MASS
        ) * observed_mass + UNOBSERVED_MASS * overlap / overlap.sum(0)

    def _invert_cdf(self, codes: Codes, levels: Floats) -> Floats:
        """Return the quantiles at `levels` within the bins `codes`."""
        n_levels, knots = len(QUANTILE_LEVELS), self.quantiles.ravel()
        positions = np.interp(levels, QUANTILE_LEVELS, np.arange(n_levels))
        positions += n_levels * codes.astype(int)
        return np.interp(positions, range(knots.size), knots)

    def _invert_truncated_cdf(
        self, codes: Codes, levels: Floats, bounds: Floats | None
    ) -> Floats:
        if bounds is None:
            return self._invert_cdf(codes, levels)
        rows = np.arange(bounds.shape[1])
        low, high = self._find_level_bounds(bounds)[:, codes, rows]
        numbers = self._invert_cdf(codes, low + levels * (high - low))
        return clip_to_range(numbers, bounds)

    def _find_level_bounds(self, bounds: Floats) -> Floats:
        """Return each bin's CDF below and at `bounds`, shaped (2, states, rows)."""
        (low, high), margin = self._round_bounds(bounds)
        # Reflected, so that a point mass at the lower bound is within the range.
        below = [
            1 - np.interp(margin - low, -knots[::-1], QUANTILE_LEVELS, 0, 1)
            for knots in self.quantiles
        ]
        at = [
            np.interp(high + margin, x, QUANTILE_LEVELS, 0, 1) for x in self.quantiles
        ]
        return np.where(np.isnan(low), np.reshape([0, 1], (2, 1, 1)), [below, at])

    def _round_bounds(self, bounds: Floats) -> tuple[Floats, Floats]:
        """Return `bounds` rounded inward if possible, and half the step used."""
        rounded, step = self.round_values(bounds), self.resolution or self.is_integer
        shifts = np.array([rounded[0] < bounds[0], -1.0 * (rounded[1] > bounds[1])])
        rounded = self.round_values(rounded + step * shifts)
        is_valid = rounded[0] <= rounded[1]
        return np.where(is_valid, rounded, bounds), is_valid * step / 2

    def _integrate_tails(self, starts: Floats, ends: Floats) -> Floats:
        """Integrate a Laplace density at each bin's mean; shaped (states, rows)."""
        with np.errstate(over="ignore"):
            z = (np.array([starts, ends]) - self.means[:, None]) / self._tail_scale
        return np.diff(-np.sign(z) * np.expm1(-np.abs(z)) / 2, axis=0)[0]

    @cached_property
    def _bin_bounds(self) -> Floats:
        edges = np.hstack([-np.inf, self.bin_edges, np.inf])
        return np.array([edges[:-1], edges[1:]])

    @cached_property
    def _tail_scale(self) -> float:
        """The standard deviation of the bin means, or 1 for a single bin."""
        deviations = self.means - self.frequencies @ self.means
        return float(np.hypot.reduce(np.sqrt(self.frequencies) * deviations)) or 1.0

    @cached_property
    def _normal_score_knots(self) -> tuple[Floats, Floats]:
        """The distinct quantiles, and the normal score of each one's middle rank."""
        weights = np.outer(
            self.frequencies, np.convolve(np.diff(QUANTILE_LEVELS), [0.5, 0.5])
        )
        values, weights = sum_weights_by_value(self.quantiles.ravel(), weights.ravel())
        return values, compute_normal_scores(weights)


def _smooth_quantiles(
    values: Floats, weights: Floats, low: float | None, high: float | None
) -> Floats:
    """Return a bin's quantiles, in which only values of several rows occur exactly.

    Between those, the quantile function interpolates every third midpoint of adjacent
    values, from which the values cannot be solved. `low` and `high` are the bin's
    bounds, or None where it is unbounded.
    """
    is_repeated, cdf = weights >= 2, np.append(0, weights.cumsum() / weights.sum())
    edges = [edge for edge in (low, high) if edge is not None]
    neighbours = values if len(values) > 1 else np.sort([*values, *edges])
    low = neighbours[:2].mean() if low is None else low
    high = neighbours[-2:].mean() if high is None else high
    midpoints = values[:-1] / 2 + values[1:] / 2
    # The knots alternate between the boundaries of values, and each value's two ends.
    knots = np.column_stack([np.append(low, midpoints), values, values]).ravel()
    levels = np.column_stack([cdf[:-1], cdf[:-1], cdf[1:]]).ravel()
    is_boundary_used = np.arange(len(values)) % 3 == 2
    is_boundary_used[0] = not is_repeated[0]
    is_used = np.column_stack([is_boundary_used, is_repeated, is_repeated]).ravel()
    smoothed = np.interp(
        QUANTILE_LEVELS, np.append(levels[is_used], 1), np.append(knots[is_used], high)
    )
    indices = find_quantile_indices(weights, QUANTILE_LEVELS)
    quantiles = np.where(is_repeated[indices], values[indices], smoothed)
    return np.maximum.accumulate(
        quantiles.clip(min(low, values[0]), max(high, values[-1]))
    )


def clip_to_range(numbers: Floats, bounds: Floats) -> Floats:
    """Clip `numbers` to `bounds`, shaped (2, rows), except in rows with NaN bounds."""
    return np.where(np.isnan(bounds[0]), numbers, numbers.clip(*bounds))


def round_to_resolution(numbers: Floats, resolution: float) -> Floats:
    """Return the nearest multiples of `resolution`, or `numbers` if that is 0."""
    if not resolution:
        return numbers
    if resolution >= 1:
        return (numbers / resolution).round() * resolution
    # Division by an integer gives the nearest float: 15.03, not 15.030000000000001.
    return (numbers * (factor := round(1 / resolution))).round() / factor


def find_resolution(values: Floats, candidates: Iterable[float]) -> float:
    """Return the first of `candidates` of which all `values` are multiples, or 0."""
    if np.abs(values).max() > 2**53:
        return 0.0
    dtype = np.float32 if (values.astype(np.float32) == values).all() else np.float64
    for resolution in candidates:
        rounded = round_to_resolution(values, resolution).astype(dtype)
        # The tolerance allows for arithmetic on rounded values, as in 0.1 + 0.2.
        if np.allclose(rounded, values, rtol=4 * np.finfo(np.float64).eps, atol=0):
            return resolution
    return 0.0


def assign_bins(numbers: Floats, edges: Floats) -> Codes:
    """Return each number's bin index, or `MISSING` for NaN."""
    return np.where(np.isnan(numbers), MISSING, edges.searchsorted(numbers))


def are_integers(numbers: Floats) -> bool:
    """Return whether all `numbers` are integers that float64 represents exactly."""
    return bool(((numbers % 1 == 0) & (np.abs(numbers) <= 2**53)).all())


def sum_weights_by_value(numbers: Floats, weights: Floats) -> tuple[Floats, Floats]:
    """Return the distinct numbers in order, and the weight of each."""
    observed = ~np.isnan(numbers)
    values, inverse = np.unique(numbers[observed], return_inverse=True)
    return values, np.bincount(inverse, weights[observed]).astype(np.float64)


def find_quantile_indices(weights: Floats, levels: Floats) -> Codes:
    """Return the first index at which the cumulative weight reaches each level."""
    # Rounded, so that the order in which weights were added cannot move a quantile.
    return (weights.cumsum() / weights.sum()).round(12).searchsorted(levels.round(12))


def compute_normal_scores(weights: Floats) -> Floats:
    """Return the standard normal's quantile at the midrank of each sorted value."""
    midranks = (weights.cumsum() - weights / 2) / weights.sum()
    return ndtri(midranks.clip(1e-9, 1 - 1e-9))


def round_midpoint(low: float, high: float) -> float:
    """Return a number near the middle of [`low`, `high`), with the fewest digits."""
    middle, margin = low / 2 + high / 2, high / 8 - low / 8
    for digits in range(1, 18):
        edge = float(f"{middle:.{digits}g}")
        if abs(edge - middle) <= margin and low <= edge < high:
            return edge
    return low


def compute_quantile_edges(values: Floats, weights: Floats, n_bins: int) -> Floats:
    """Return the edges of about `n_bins` bins of equal weight; `values` are sorted."""
    return compute_edges_at_levels(values, weights, np.linspace(0, 1, n_bins + 1))


def compute_edges_at_levels(values: Floats, weights: Floats, levels: Floats) -> Floats:
    """Return bin edges at the quantile `levels`. A point mass gets a separate bin."""
    if len(values) < len(levels):
        last_indices = np.arange(len(values))
    else:
        point_masses = np.flatnonzero(weights * (len(levels) - 1) >= weights.sum())
        last_indices = np.union1d(
            find_quantile_indices(weights, levels[1:]),
            point_masses[point_masses > 0] - 1,
        )
    last_indices = last_indices[last_indices < len(values) - 1]
    return np.array(
        [round_midpoint(values[i], values[i + 1]) for i in last_indices], np.float64
    )
