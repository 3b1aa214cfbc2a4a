"""Splitting a transformer's output into feature blocks, each with one ridge penalty.

- "dense": the columns that are rarely zero, such as an embedding or a continuous value.
- "fourier": random Fourier features of the dense columns, for nonlinear effects.
- "sparse": the other columns, such as word counts.
- "indicator": whether each sparse column is nonzero. Unlike a word's TF-IDF weight,
  this does not depend on the length of the text.
"""

from typing import Any, NamedTuple, Self

import numpy as np
from scipy import sparse
from scipy.special import ndtri
from sklearn.utils.extmath import randomized_svd

from .._model.serialization import check_loaded, check_loaded_array, stored
from .._model.types import Floats, Integers, Mask

#: Matrices, dense or sparse, by the name of their block.
Blocks = dict[str, Any]

# A dense column is nonzero in more than this fraction of the rows.
MIN_DENSE_FRACTION = 0.9
# Up to this many columns are continuous variables, and dense even if mostly zero. More
# dense columns are treated as an embedding.
MAX_CONTINUOUS_FEATURES = 8
# The kernel uses the leading principal components, with `N_FREQUENCIES` features for
# each. The normal-score transform interpolates between `N_KNOTS` quantiles.
MAX_COMPONENTS, N_FREQUENCIES, N_KNOTS = 32, 32, 17


@stored("FourierFeatures", "frequencies", "phases", "knots")
class FourierFeatures(NamedTuple):
    r"""The features :math:`\cos(z \cdot \omega + \phi)`, for a Gaussian kernel on z.

    See Rahimi and Recht (2007). Unlike the Nyström method, this stores no training row
    in the model.
    """

    frequencies: Floats
    phases: Floats
    #: Quantiles and their normal scores, shaped (columns, 2, knots), which map values
    #: to z; cosines would oscillate in a long tail. If None, z is the values.
    knots: Floats | None

    @classmethod
    def fit(cls, matrix: Floats, seed: int) -> Self:
        """Sample the features of a kernel whose bandwidth is the RMS deviation of z."""
        is_continuous = matrix.shape[1] <= MAX_CONTINUOUS_FEATURES
        knots = (
            np.array([_compute_knots(column) for column in matrix.T])
            if is_continuous
            else None
        )
        z, rng = _to_normal_scores(matrix, knots), np.random.default_rng(seed)
        _, singular_values, axes = randomized_svd(
            z - z.mean(0), MAX_COMPONENTS, random_state=seed
        )
        bandwidth = np.linalg.norm(singular_values) / len(z) ** 0.5 or 1
        draws = rng.normal(0, 1 / bandwidth, (len(axes), N_FREQUENCIES * len(axes)))
        return cls(axes.T @ draws, 2 * np.pi * rng.random(draws.shape[1:]), knots)

    def transform(self, matrix: Floats) -> Floats:
        """Return the features, shaped (rows, frequencies)."""
        angles = _to_normal_scores(matrix, self.knots) @ self.frequencies
        return np.cos(np.add(angles, self.phases, out=angles), out=angles)


@stored("Basis", "dense", "sparse", "fourier")
class Basis(NamedTuple):
    """The column indices of each block. Columns that were always zero are dropped."""

    dense: Integers
    sparse: Integers
    fourier: FourierFeatures | None

    @classmethod
    def fit(cls, matrix: Any, seed: int) -> Self:
        """Classify each column as dense or sparse; a feature union may have both."""
        nonzero_fractions = (matrix != 0).sum(0) / matrix.shape[0]
        if len(nonzero_fractions) <= MAX_CONTINUOUS_FEATURES:
            is_dense = nonzero_fractions > 0
        else:
            is_dense = nonzero_fractions > MIN_DENSE_FRACTION
            # Columns of constant sign within [-1, 1] are taken for TF-IDF weights of
            # words in every text. Those vary only with the other words: not dense.
            columns = _to_dense(matrix[:, is_dense])
            is_dense &= not ((abs(columns) <= 1) & (columns * columns[0] >= 0)).all()
        dense = _to_dense(matrix[:, is_dense])
        fourier = FourierFeatures.fit(dense, seed) if dense.size else None
        return cls(
            np.flatnonzero(is_dense),
            np.flatnonzero(~is_dense & (nonzero_fractions > 0)),
            fourier,
        )

    def make_blocks(self, matrix: Any, *, with_fourier: bool = True) -> Blocks:
        """Return the blocks; the Fourier features are slow, and so optional."""
        dense = _to_dense(matrix[:, self.dense])
        sparse_block = sparse.csr_array(matrix[:, self.sparse])
        blocks = {
            "dense": dense,
            "sparse": sparse_block,
            "indicator": (sparse_block != 0) * 1.0,
        }
        if self.fourier and with_fourier:
            blocks["fourier"] = self.fourier.transform(dense)
        return blocks

    @property
    def is_continuous(self) -> bool:
        """Whether the features are a few numbers, rather than words or an embedding."""
        return len(self.dense) <= MAX_CONTINUOUS_FEATURES and not len(self.sparse)

    @property
    def widths(self) -> dict[str, int]:
        """Each block's number of columns."""
        widths = dict.fromkeys(["sparse", "indicator"], len(self.sparse))
        widths["dense"] = len(self.dense)
        return widths | ({"fourier": len(self.fourier.phases)} if self.fourier else {})

    def has_known_features(self, matrix: Any) -> Mask:
        """Return a mask of the rows that are nonzero in a column of some block."""
        return (matrix[:, np.r_[self.dense, self.sparse]] != 0).sum(1) > 0

    def validate(self) -> None:
        """Raise `ValueError` if the loaded arrays are inconsistent."""
        for columns in self.dense, self.sparse:
            is_index = columns.ndim == 1 and columns.dtype.kind == "i"
            check_loaded(
                is_index and (columns >= 0).all(),
                f"Feature indices must be a 1-D array of integers >= 0; got {columns}.",
            )
        if self.fourier:
            frequencies, phases, knots = self.fourier
            check_loaded_array(phases, [len(phases)], "Fourier phases")
            check_loaded_array(
                frequencies, [len(self.dense), len(phases)], "Fourier frequencies"
            )
            if knots is not None:
                check_loaded_array(
                    knots, [len(self.dense), 2, knots.shape[-1]], "Fourier knots"
                )


def _compute_knots(column: Floats) -> Floats:
    """Return quantiles and their normal scores; tied values get their midrank."""
    sorted_values = np.sort(column)
    quantiles = np.quantile(sorted_values, np.linspace(0, 1, N_KNOTS))
    ranks = sorted_values.searchsorted(quantiles) + sorted_values.searchsorted(
        quantiles, "right"
    )
    return np.array([quantiles, ndtri(ranks / (2 * len(column)))])


def _to_normal_scores(matrix: Floats, knots: Floats | None) -> Floats:
    if knots is None:
        return matrix
    pairs = zip(matrix.T, knots, strict=True)
    return np.column_stack(
        [np.interp(column, *column_knots) for column, column_knots in pairs]
    )


def _to_dense(matrix: Any) -> Floats:
    return matrix.toarray() if sparse.issparse(matrix) else matrix
