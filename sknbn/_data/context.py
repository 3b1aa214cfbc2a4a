"""Runs the user's transformers on context columns, and returns soft evidence."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import pandas as pd
from pandas.api.types import is_numeric_dtype
from scipy import sparse
from sklearn.base import clone
from sklearn.utils import check_array, gen_batches
from tqdm import tqdm

from .._context.covariance import MAX_BATCH_CELLS, TermCovariance
from .._context.features import Basis
from .._context.fitting import ColumnFeatures, combine_terms, fit_terms, to_likelihoods
from .._context.terms import Term
from .._inference.base import Inference
from .._model.serialization import check_loaded, check_loaded_array, stored
from .._model.types import MISSING, Codes, Floats, Integers, Name
from .labels import factorize, normalize_label

# Logits are clipped to this, so that an outlier stays finite in float32.
MAX_LOGIT = 1e3


@stored(
    "ContextColumn",
    "name",
    "transformer",
    "basis",
    "terms",
    is_numeric="numeric",
    takes_series="flat",
    zeros_are_informative="reads_zeros",
)
@dataclass
class ContextColumn:
    """A fitted transformer, and the term that its features add for each variable."""

    name: Name
    transformer: Any
    is_numeric: bool
    #: Whether the transformer takes a Series, as vectorizers do, or a DataFrame.
    takes_series: bool
    #: Whether an all-zero feature vector is evidence. If no training text had one, it
    #: marks a text without any known word, which is treated as missing.
    zeros_are_informative: bool
    basis: Basis
    terms: dict[int, Term]

    @classmethod
    def fit(
        cls,
        column: pd.Series,
        transformer: Any,
        verbose: bool,
        seed: int,
    ) -> tuple[Self, ColumnFeatures]:
        """Fit a clone of `transformer`: to all numbers, or to the distinct texts."""
        indices, values = _factorize_values(column)
        if values.empty:
            raise ValueError(
                f"The context column {column.name!r} has no value. "
                "Remove it from context."
            )
        cloned, is_numeric = (
            _clone_transformer(transformer, verbose),
            is_numeric_dtype(values),
        )
        if is_numeric:
            present = indices != MISSING
            values = values.take(present_indices := indices[present])
            _, first, inverse = np.unique(
                present_indices, return_index=True, return_inverse=True
            )
            indices[present] = first[inverse]
        matrix, takes_series = _fit_transform(cloned, values, is_numeric)
        basis = Basis.fit(matrix, seed)
        zeros_are_informative = is_numeric or not basis.has_known_features(matrix).all()
        fitted = cls(
            column.name,
            cloned,
            is_numeric,
            takes_series,
            zeros_are_informative,
            basis,
            {},
        )
        return fitted, ColumnFeatures(basis, matrix, indices)

    def compute_logits(self, column: pd.Series) -> Floats:
        """Return the terms' logits, shaped (all their states, rows); 0 if missing."""
        indices, values = _factorize_values(column)
        logits = self._compute_distinct_logits(
            self._parse_numbers(values) if self.is_numeric else values
        )
        return logits[:, indices]

    def split_by_variable(
        self, logits: Floats | None, n_rows: int
    ) -> dict[int, Floats]:
        """Split the result of `compute_logits` by term; None means all missing."""
        ends = np.cumsum([0, *(len(term.intercept) for term in self.terms.values())])
        logits = np.zeros((ends[-1], n_rows)) if logits is None else logits
        return dict(zip(self.terms, np.split(logits, ends)[1:-1], strict=True))

    def validate(self) -> None:
        """Raise `ValueError` if the loaded terms do not match the feature blocks."""
        flags = self.is_numeric, self.takes_series, self.zeros_are_informative
        check_loaded(
            {*map(type, flags)} == {bool},
            f"The flags of context column {self.name!r} must be bools; got {flags}.",
        )
        for term in self.terms.values():
            for name, slopes in term.coefficients.items():
                shape = self.basis.widths[name], len(term.intercept)
                check_loaded_array(slopes, shape, "Context coefficients")

    def _compute_distinct_logits(self, values: pd.Series) -> Floats:
        """Return stacked logits for `values`, and a last column of 0 for `MISSING`."""
        terms = self.terms.values()
        result = np.zeros((sum(len(term.intercept) for term in terms), len(values) + 1))
        if len(values) and terms:
            matrix = _call_transformer(
                self.transformer.transform, values, self.takes_series
            )
            with_fourier = any("fourier" in term.coefficients for term in terms)
            n_fourier = self.basis.widths.get("fourier", 1)
            for rows in gen_batches(len(values), MAX_BATCH_CELLS // n_fourier):
                blocks = self.basis.make_blocks(matrix[rows], with_fourier=with_fourier)
                result[:, rows] = np.vstack(
                    [term.compute_logits(blocks) for term in terms]
                )
            if not self.zeros_are_informative:
                result[:, :-1] *= self.basis.has_known_features(matrix)
        return result.clip(-MAX_LOGIT, MAX_LOGIT)

    def _parse_numbers(self, values: pd.Series) -> pd.Series:
        numbers = pd.to_numeric(values, errors="coerce")
        if numbers.isna().any():
            raise ValueError(
                f"The context column {self.name!r} was fitted to numbers, but holds "
                f"{values[numbers.isna()].iloc[0]!r}. Correct it, or leave it blank."
            )
        return numbers


@stored("Context", "columns", covariances="overlaps")
@dataclass(frozen=True)
class Context:
    """A fitted model that maps context columns to soft evidence on variables."""

    columns: Sequence[ContextColumn] = ()
    covariances: Mapping[int, TermCovariance] = field(default_factory=dict)

    @property
    def transformers(self) -> dict[Name, Any]:
        """The fitted transformer of each column."""
        return {column.name: column.transformer for column in self.columns}

    def compute_logits(self, frame: pd.DataFrame) -> dict[Name, Floats]:
        """Return the logits of each context column in `frame`; 0 where missing.

        Each is shaped (states of its terms, rows). This is the slow step, because it
        runs the transformers.
        """
        return {
            c.name: c.compute_logits(frame[c.name])
            for c in self.columns
            if c.name in frame
        }

    def compute_likelihoods(self, scores: Mapping[Name, Floats]) -> dict[int, Floats]:
        """Combine the `scores` of one or more columns into `Evidence.likelihoods`."""
        n_rows = next(iter(scores.values())).shape[1]
        columns = [
            c.split_by_variable(scores.get(c.name), n_rows) for c in self.columns
        ]
        likelihoods = {}
        for v in sorted(set().union(*columns)):
            if (
                logits := np.array([column[v] for column in columns if v in column])
            ).any():
                likelihoods[v] = to_likelihoods(
                    combine_terms(logits, self.covariances.get(v))
                )
        return likelihoods

    def check_shapes(self, sizes: Sequence[int]) -> None:
        """Raise `ValueError` unless the loaded terms match variables of `sizes`."""
        for column in self.columns:
            for v, term in column.terms.items():
                check_loaded(
                    v in range(len(sizes)),
                    f"A context term's variable must be in range({len(sizes)}); "
                    f"got {v!r}.",
                )
                check_loaded_array(term.intercept, [sizes[v]], "A context intercept")
        for v, covariance in self.covariances.items():
            covariance.check_shapes(sum(v in c.terms for c in self.columns), sizes[v])


@dataclass(frozen=True)
class ContextFeatures:
    """The transformed context columns of the training rows, before terms are fitted."""

    columns: Sequence[ContextColumn]
    features: Sequence[ColumnFeatures]
    seed: int

    @classmethod
    def fit(
        cls,
        frame: pd.DataFrame,
        transformers: Mapping[Name, Any],
        verbose: bool,
        seed: int,
    ) -> Self:
        """Fit each column's transformer."""
        pairs = tqdm(
            transformers.items(), "Encoding", unit="column", disable=not verbose
        )
        fitted = [
            ContextColumn.fit(frame[c], transformer, verbose, seed)
            for c, transformer in pairs
        ]
        return cls([c for c, _ in fitted], [features for _, features in fitted], seed)

    def fit_context(
        self, inference: Inference, order: Sequence[int], codes: Codes, weights: Floats
    ) -> Context:
        """Fit the terms on top of `inference`; `order` is a topological order."""
        terms, covariances = fit_terms(
            inference, order, codes, weights, self.features, self.seed
        )
        columns = [
            replace(c, terms=t) for c, t in zip(self.columns, terms, strict=True)
        ]
        return Context(columns, covariances)


def _fit_transform(
    transformer: Any, values: pd.Series, is_numeric: bool
) -> tuple[Any, bool]:
    """Return the features, and whether the transformer accepted a Series."""
    errors = []
    # A Series is tried first: given a DataFrame, a vectorizer reads its column names.
    for takes_series in [False] if is_numeric else [True, False]:
        try:
            return _call_transformer(
                transformer.fit_transform, values, takes_series
            ), takes_series
        except ValueError as error:
            errors.append(error)
    first, *others = errors
    details = "".join(
        f"\nGiven a DataFrame instead: {error.__cause__}" for error in others
    )
    raise ValueError(f"{first}{details}") from first.__cause__


def _call_transformer(
    method: Callable[[Any], Any], values: pd.Series, takes_series: bool
) -> Any:
    """Call a transformer's `method` on `values`, and return a finite 2-D matrix."""
    values = values.reset_index(drop=True)
    try:
        matrix = check_array(
            method(values if takes_series else values.to_frame()),
            accept_sparse="csr",
            dtype=np.float64,
            ensure_2d=False,
        )
        if matrix.shape[0] != len(values):
            raise ValueError(f"Expected {len(values)} rows; got {matrix.shape[0]}.")
    except (AttributeError, TypeError, ValueError) as error:
        raise ValueError(
            f"The transformer of the context column {values.name!r} failed: {error}"
        ) from error
    if sparse.issparse(matrix):
        return sparse.csr_array(matrix)
    return matrix.reshape(len(values), -1)


def _factorize_values(column: pd.Series) -> tuple[Integers, pd.Series]:
    """Return each row's index (`MISSING` if blank), and the distinct values."""
    indices, values = factorize(
        column.astype(object) if column.dtype == "category" else column
    )
    if is_numeric_dtype(column):
        return indices, pd.Series(values, name=column.name)
    normalized = np.fromiter(map(normalize_label, [*values, None]), object)
    merged, distinct = pd.factorize(normalized)
    return merged[indices], pd.Series(distinct.tolist(), name=column.name)


def _clone_transformer(transformer: Any, verbose: bool) -> Any:
    if not all(hasattr(transformer, m) for m in ("fit_transform", "transform")):
        raise TypeError(
            "context must map each column to a scikit-learn transformer, such as "
            f"TfidfVectorizer() or StandardScaler(); got {transformer!r}."
        )
    cloned = clone(transformer)
    if verbose:  # a sentence encoder then shows a progress bar
        names = [n for n in cloned.get_params() if n.split("__")[-1] == "verbose"]
        cloned.set_params(**dict.fromkeys(names, True))
    return cloned
