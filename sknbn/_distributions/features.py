"""The fixed feature map of a regression, and a linear function of its features."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, Self

import numpy as np

from .._model.serialization import check_loaded, check_loaded_array, stored
from .._model.types import Floats, Integers
from .regression import CONTINUOUS

#: Standardized values are clipped to this magnitude, so that no square overflows.
MAX_MAGNITUDE = 1e100
# The number of feature values to hold at once, which fits in the processor's cache.
CHUNK_ELEMENTS = 2**17
#: The types of features, in their order in the feature matrix.
INTERCEPT, DISCRETE, LINEAR, LOGARITHM, SPLINE, HIDDEN = range(6)


@stored("FeatureMap", "parent_sizes", "encodings", "logarithms", "knots", "hidden")
@dataclass(frozen=True, eq=False)
class FeatureMap:
    """Features of the parents' values. Dictionaries are keyed by a parent's index.

    A spline feature rises linearly from -1 to 1 between two adjacent knots and is
    constant elsewhere (the piecewise linear encoding of Gorishniy et al., 2022).
    """

    parent_sizes: tuple[int, ...]
    #: (center, scale) for a continuous parent, and otherwise shaped (features, states).
    encodings: tuple[Floats, ...]
    #: (floor, center, scale) of the feature (log(max(x, floor)) - center) / scale.
    logarithms: dict[int, Floats]
    #: Ascending, in standardized units.
    knots: dict[int, Floats]
    #: The weights of ReLU units on all other features, shaped (units, features).
    hidden: Floats | None = None

    @property
    def kind(self) -> str:
        """The form of a linear function of the features."""
        if self.hidden is not None:
            return "interacting"
        return "additive" if self.knots or self.logarithms else "linear"

    @cached_property
    def layout(self) -> Integers:
        """The type and the parent (or -1) of each feature, shaped (2, features)."""
        pairs = [(INTERCEPT, -1)]
        for i, size in enumerate(self.parent_sizes):
            is_continuous = size == CONTINUOUS
            n_columns = 1 if is_continuous else len(self.encodings[i])
            pairs += [(LINEAR if is_continuous else DISCRETE, i)] * n_columns
        pairs += [(LOGARITHM, i) for i in self.logarithms]
        pairs += [(SPLINE, i) for i, knots in self.knots.items() for _ in knots[1:]]
        pairs += [(HIDDEN, -1)] * (0 if self.hidden is None else len(self.hidden))
        return np.array(sorted(pairs)).T

    @property
    def n_features(self) -> int:
        """The number of features, including the intercept's."""
        return self.layout.shape[1]

    def transform(self, parents: Sequence[Floats], n_rows: int) -> Floats:
        """Return the feature matrix, shaped (features, rows)."""
        features = np.empty((self.n_features, n_rows))
        features[0], start = 1, 1
        for i, size in enumerate(self.parent_sizes):
            if size != CONTINUOUS:
                stop = start + len(self.encodings[i])
                codes = parents[i].astype(np.intp)
                self.encodings[i].take(codes, 1, features[start:stop], "clip")
                start = stop
        continuous, centers, scales = self._standardization
        linear = features[start : start + len(continuous)]
        for row, i in zip(linear, continuous, strict=True):
            row[:] = parents[i]
        linear -= centers
        linear /= scales
        linear.clip(-MAX_MAGNITUDE, MAX_MAGNITUDE, out=linear)
        start += len(continuous)
        for i, (floor, center, scale) in sorted(self.logarithms.items()):
            features[start] = (np.log(np.maximum(parents[i], floor)) - center) / scale
            start += 1
        indices, slopes, offsets = self._splines
        splines = linear.take(
            indices, 0, features[start : start + len(indices)], "clip"
        )
        splines *= slopes
        splines += offsets
        splines.clip(-1, 1, out=splines)
        if self.hidden is not None:
            inputs, units = np.split(features, [self.hidden.shape[1]])
            np.matmul(self.hidden, inputs, out=units).clip(0, np.inf, out=units)
        return features

    def apply_weights(
        self, weights: Floats, parents: Sequence[Floats], n_rows: int
    ) -> Floats:
        """Return `weights` times the feature matrix, shaped (outputs, rows)."""
        outputs = np.empty((len(weights), n_rows))
        step = CHUNK_ELEMENTS // self.n_features + 1
        for start in range(0, n_rows, step):
            chunk = [values[start : start + step] for values in parents]
            features = self.transform(chunk, min(step, n_rows - start))
            # For few outputs, matrix-vector products are faster.
            stacked = weights[:, None] if len(weights) <= 2 else weights
            outputs[:, start : start + step] = (stacked @ features).reshape(
                len(weights), -1
            )
        return outputs

    def describe(self, weights: Floats) -> dict[str, Any]:
        """Return the intercept and each parent's coefficients, in the parents' units.

        `weights` has the features on its last axis. A discrete parent's coefficients
        are relative to its first state. A nonlinear function is described by its
        secants, one scale to each side of the parents' centers.
        """
        pairs = list(zip(self.parent_sizes, self.encodings, strict=True))
        origin = [0.0 if size else encoding[0] for size, encoding in pairs]

        def compute_outputs(parent: int, values: Floats) -> Floats:
            parents = [np.full(len(values), value) for value in origin]
            parents[parent] = values
            return (weights @ self.transform(parents, len(values))).T

        at_origin = weights @ self.transform(list(np.c_[origin]), 1)[:, 0]
        intercept, coefficients = at_origin, []
        for i, (size, encoding) in enumerate(pairs):
            if size == CONTINUOUS:
                center, scale = encoding
                lower, upper = compute_outputs(
                    i, np.array([center - scale, center + scale])
                )
                coefficients.append((upper - lower) / (2 * scale))
                intercept = intercept - center * coefficients[-1]
            else:
                coefficients.append(
                    compute_outputs(i, np.arange(float(size))) - at_origin
                )
        return {"intercept": intercept, "coefficients": coefficients}

    def validate(self) -> None:
        """Raise `ValueError` unless the arrays match the parents."""
        for size, encoding in zip(self.parent_sizes, self.encodings, strict=True):
            shape = (2,) if size == CONTINUOUS else (len(encoding), size)
            check_loaded_array(encoding, shape, "encodings")
        continuous, _, scales = self._standardization
        check_loaded(
            {*self.knots, *self.logarithms} <= {*continuous},
            f"The keys of knots and logarithms must be in {continuous}.",
        )
        positive = [scales.ravel()]
        for parameters in self.logarithms.values():
            check_loaded_array(parameters, (3,), "logarithms")
            positive.append(parameters[::2])
        for knots in self.knots.values():
            check_loaded_array(knots, (len(knots),), "knots")
            positive.append(np.diff(knots))
        check_loaded(
            (np.concatenate(positive) > 0).all(),
            "Scales and floors must be positive, and knots must be ascending.",
        )
        if self.hidden is not None:
            shape = len(self.hidden), self.n_features - len(self.hidden)
            check_loaded_array(self.hidden, shape, "hidden")

    @cached_property
    def _standardization(self) -> tuple[list[int], Floats, Floats]:
        """The continuous parents, and columns of their centers and scales."""
        continuous = self.layout[1, self.layout[0] == LINEAR].tolist()
        centers, scales = np.reshape([self.encodings[i] for i in continuous], (-1, 2)).T
        return continuous, centers[:, None], scales[:, None]

    @cached_property
    def _splines(self) -> tuple[Integers, Floats, Floats]:
        """Each spline's index among the continuous parents, slope and offset."""
        types, parents = self.layout
        indices = parents[types == LINEAR].searchsorted(parents[types == SPLINE])
        intervals = [
            pair for i in sorted(self.knots) for pair in pairwise(self.knots[i])
        ]
        lower, upper = np.reshape(intervals, (-1, 2)).T[..., None]
        return indices, 2 / (upper - lower), (upper + lower) / (lower - upper)


@stored("LinearHead", "weights", "penalties", "precision")
@dataclass(frozen=True, eq=False)
class LinearHead:
    """Weights on the leading features, with a ridge prior and a normal posterior."""

    #: Shaped (outputs, features).
    weights: Floats
    #: The prior precision of each weight.
    penalties: Floats
    #: The diagonal blocks of the posterior precision of the flattened weights: one in
    #: all, or one for each output. None if the weights were not fitted.
    precision: Floats | None = None

    def compute_outputs(self, features: Floats) -> Floats:
        """Return the outputs for a feature matrix, shaped (outputs, rows)."""
        return self.weights @ features[: self.weights.shape[1]]

    def pad_weights(self, n_features: int) -> Floats:
        """Return the weights, with zeros for the features that the head omits."""
        weights = np.zeros((len(self.weights), n_features))
        weights[:, : self.weights.shape[1]] = self.weights
        return weights

    def scale_precision(self, factor: float) -> Self:
        """Multiply the prior and the posterior precision by `factor`."""
        precision = None if self.precision is None else self.precision * factor
        return replace(self, penalties=self.penalties * factor, precision=precision)

    def sample_posterior(self, rng: np.random.Generator) -> Self:
        """Return the head with weights drawn from their posterior, if it has one."""
        if self.precision is None:
            return self
        noise = rng.standard_normal((*self.precision.shape[:2], 1))
        deviations = np.linalg.solve(self._cholesky.mT, noise)
        weights = self.weights + deviations.reshape(self.weights.shape)
        return replace(self, weights=weights)

    def validate(self) -> None:
        """Raise `ValueError` unless the arrays are finite and of matching shapes."""
        shape = len(self.weights), self.weights.shape[-1]
        check_loaded_array(self.weights, shape, "weights")
        check_loaded_array(self.penalties, shape, "penalties", 0)
        if self.precision is not None:
            n_blocks = 1 if len(self.precision) == 1 else len(self.weights)
            size = self.weights.size // n_blocks
            check_loaded_array(self.precision, (n_blocks, size, size), "precision")

    @cached_property
    def _cholesky(self) -> Floats:
        assert self.precision is not None
        return np.asarray(np.linalg.cholesky(self.precision), np.float64)


def make_linear_terms(
    intercepts: Floats, coefficients: Sequence[Any], parent_sizes: Sequence[int]
) -> tuple[FeatureMap, LinearHead]:
    """Return the linear function with these parameters, shaped like `intercepts`."""
    if len(coefficients) != len(parent_sizes):
        raise ValueError(
            f"coefficients must have one entry for each of the {len(parent_sizes)} "
            f"parents; got {len(coefficients)}."
        )
    discrete, continuous = [intercepts.reshape(1, -1)], []
    for i, (size, entry) in enumerate(zip(parent_sizes, coefficients, strict=True)):
        shape = intercepts.shape if size == CONTINUOUS else (size, *intercepts.shape)
        if np.shape(entry) != shape:
            raise ValueError(
                f"coefficients[{i}] must have shape {shape}; got {np.shape(entry)}."
            )
        block = np.asarray(entry, float).reshape(-1, intercepts.size)
        continuous.append(block) if size == CONTINUOUS else discrete.append(block)
    weights = np.concatenate(discrete + continuous).T
    if not np.isfinite(weights).all():
        raise ValueError(
            "The intercept and coefficients must be finite; got "
            f"{weights[~np.isfinite(weights)][0]}."
        )
    encodings = [np.eye(size) if size else np.array([0.0, 1]) for size in parent_sizes]
    features = FeatureMap(tuple(parent_sizes), tuple(encodings), {}, {})
    return features, LinearHead(weights, np.zeros(weights.shape))
