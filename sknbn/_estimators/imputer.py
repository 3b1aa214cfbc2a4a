"""A transformer that imputes missing values with a network."""

import zlib
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from pandas.util import hash_pandas_object
from sklearn.base import BaseEstimator, OneToOneFeatureMixin, TransformerMixin

from .._data.interpolation import interpolate_unseen_numbers
from .._data.labels import factorize, normalize_label
from .._data.likelihoods import find_soft_evidence_cells, is_range
from .._data.numbers import are_numbers
from .._data.tables import is_table
from .._model.random import make_numpy_generator
from .._model.serialization import stored
from .._model.types import MISSING, Mask, Seed
from .averaged import AveragedNetworks
from .bayesian_network import BayesianNetworkEstimator
from .tabular import check_has_posterior, check_no_context
from .wrapper import Wrapper


@stored("NetworkImputer")
class NetworkImputer(OneToOneFeatureMixin, TransformerMixin, Wrapper):
    """Impute each row's missing values with their most probable explanation (MPE).

    A continuous variable gets its posterior mean given those labels. Observed values
    are unchanged, and numeric columns keep their dtype. A label that `fit` did not see
    is not used as evidence, but an unseen number of an undeclared numeric column is
    interpolated between its states.

    Parameters
    ----------
    estimator : estimator, optional
        The network to clone and fit; by default, a `BayesianNetworkEstimator`. Wrap a
        fitted one in `sklearn.frozen.FrozenEstimator` to use it as it is.
    sample_posterior : bool, default=False
        Whether to draw one imputation of a multiple imputation instead: sample a
        network from the posterior, then the missing values from that network. It must
        be exact, with a given graph, or `AveragedNetworks`, which is the default.
    random_state : int, RandomState or Generator, optional
        The seed of that draw. Use a different one for each imputation.

    Attributes
    ----------
    estimator_ : estimator
        The fitted network.

    Examples
    --------
    >>> import pandas as pd
    >>> from sknbn import BayesianNetworkEstimator, NetworkImputer
    >>> X = pd.DataFrame({"sky": ["grey", "blue", "grey"], "rain": ["yes", "no", None]})
    >>> NetworkImputer(BayesianNetworkEstimator([("sky", "rain")])).fit_transform(X)
        sky rain
    0  grey  yes
    1  blue   no
    2  grey  yes
    """

    __metadata_request__fit: ClassVar = {"dag": True}

    def __init__(
        self,
        estimator: Any = None,
        *,
        sample_posterior: bool = False,
        random_state: Seed = None,
    ) -> None:
        self.estimator = estimator
        self.sample_posterior = sample_posterior
        self.random_state = random_state

    def fit(
        self, X: Any, y: None = None, dag: Any = None, sample_weight: Any = None
    ) -> Self:
        """Fit the network.

        Parameters
        ----------
        X : DataFrame or array-like of shape (n_rows, n_features)
            The data, with missing values.
        y : None
            Ignored.
        dag : edge list, graph or search, optional
            Passed to the network's `fit`.
        sample_weight : array-like of shape (n_rows,), optional
            The frequency weight of each row.

        Returns
        -------
        self
        """
        with self._rollback_on_error():
            self._fit_network(self._read_training_frame(X, dag), dag, sample_weight)
            if self.sample_posterior:
                check_has_posterior(self.estimator_).check_posterior()
        return self

    def transform(self, X: Any) -> Any:
        """Return X with its missing values imputed.

        Parameters
        ----------
        X : DataFrame or array-like of shape (n_rows, n_features)
            The data, with missing values.

        Returns
        -------
        DataFrame or ndarray
            The columns of `fit` as `predict` gives them, or an array for an array.
        """
        frame = self._read_evidence_frame(X)
        schema = self.estimator_.schema_
        impute = (
            self._sample_imputation
            if self.sample_posterior
            else self.estimator_.predict
        )
        imputed = impute(interpolate_unseen_numbers(schema, frame))[self.columns_]
        for name, column in frame.items():
            if name not in schema.states:
                continue
            is_discrete = name not in schema.measurements
            if (cells := self._fill_numeric_column(column, imputed[name])) is not None:
                imputed[name] = cells
            elif is_discrete and (rows := self._find_unknown_labels(column)).any():
                imputed[name] = _restore_cells(imputed[name], column, rows)
        if is_table(X):
            return imputed
        is_float_array = isinstance(X, np.ndarray) and X.dtype.kind == "f"
        return imputed.to_numpy(X.dtype if is_float_array else None)

    def _make_default_network(self, dag: Any) -> Any:
        seed = int(make_numpy_generator(self.random_state).integers(2**31))
        if self.sample_posterior and (dag is None or isinstance(dag, BaseEstimator)):
            return AveragedNetworks(random_state=seed)
        return BayesianNetworkEstimator(random_state=seed)

    def _sample_imputation(self, frame: pd.DataFrame) -> pd.DataFrame:
        """Sample the missing values from one network drawn from the posterior."""
        model = check_has_posterior(self.estimator_)
        rng = make_numpy_generator(self.random_state)
        check_no_context(parsed := model.reader_.read(frame))
        (network,) = model.sample_networks(1, random_state=rng)
        # With one seed, batches use the same network but independent random numbers.
        codes, index = parsed.observed.codes, hash_pandas_object(frame.index)
        salt = zlib.crc32(codes.tobytes() + index.to_numpy().tobytes())
        rng = np.random.default_rng([int(rng.integers(2**63)), salt])
        sampled = network.sample(1, frame, random_state=rng).set_axis(frame.index)
        return network.match_input_columns(sampled, frame)

    def _fill_numeric_column(self, column: pd.Series, imputed: pd.Series) -> Any:
        """Return `column` filled from `imputed` in its own dtype, or else None.

        Whether the dtype suffices depends only on the model, not on the batch.
        """
        schema, kind = self.estimator_.schema_, column.dtype.kind
        if variable := schema.measurements.get(column.name):
            is_integer = variable.is_integer
            kinds = "iuf" if variable.origin is None else "mM"
            if kind not in kinds:
                return None
        elif kind in "iuf" and are_numbers(states := schema.states[column.name]):
            is_integer = all(state % 1 == 0 for state in states)
        else:
            return None
        if kind in "iu" and not (is_integer or isinstance(column.dtype, np.dtype)):
            column, kind = column.astype(np.float64), "f"
        cells, is_missing = column.array.copy(), column.isna().to_numpy()
        if is_missing.any():
            values = imputed[is_missing]
            values = values.round() if variable and kind in "iu" else values
            cells[is_missing] = values.astype(column.dtype).array
        return cells

    def _find_unknown_labels(self, column: pd.Series) -> Mask:
        """Return a mask of the cells whose label is not a state of the variable."""
        schema, cells = self.estimator_.schema_, column
        if (
            soft_rows := find_soft_evidence_cells(column, schema.states[column.name])
        ).size:
            cells = column.astype(object).mask(np.isin(range(len(column)), soft_rows))
        indices, values = factorize(cells)
        is_unknown = [
            normalize_label(x) is not None
            and not is_range(schema, column.name, x)
            and schema.encode_label(column.name, x, False) == MISSING
            for x in values
        ]
        return np.array([*is_unknown, False])[indices]


def _restore_cells(imputed: pd.Series, original: pd.Series, rows: Mask) -> Any:
    """Restore `rows` from `original`, adding their labels to any categories."""
    if not isinstance(imputed.dtype, pd.CategoricalDtype):
        return np.where(rows, original.to_numpy(na_value=0), imputed)
    labels = original.to_numpy(object)[rows]
    cells = imputed.array.add_categories(pd.unique(labels))
    cells[rows] = labels
    return cells
