"""The base class of the estimators that predict one variable of a network."""

from typing import Any, ClassVar

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, clone
from sklearn.frozen import FrozenEstimator
from sklearn.utils import column_or_1d
from sklearn.utils.validation import check_is_fitted

from .._data.interpolation import interpolate_unseen_numbers
from .._data.tables import check_not_dask, fill_masked
from .._model.serialization import declare_fields
from .._model.types import Name
from ..structure import ScoreSearch
from .bayesian_network import BayesianNetworkEstimator
from .understudy import NeuralBNUnderstudy
from .wrapper import Wrapper


class SupervisedWrapper(Wrapper):
    """Fits a network to the columns of X and to `y`, which it names `target_`."""

    _saved_attributes: ClassVar = declare_fields("target_")

    def __init__(self, estimator: Any = None, *, target: Name = None) -> None:
        self.estimator = estimator
        self.target = target

    def _read_training_data(
        self, X: Any, y: Any, dag: Any, fixed_network: Any
    ) -> tuple[pd.DataFrame, pd.Series]:
        """Validate X and y, and set `columns_` and `target_`."""
        frame = self._read_training_frame(X, dag)
        self.target_ = self._resolve_target(frame, y, dag, fixed_network)
        self._check_no_target(frame)
        return frame, self._read_y(y, len(frame))

    def _read_y(self, y: Any, n_rows: int) -> pd.Series:
        if y is None:
            raise ValueError(
                f"{type(self).__name__} requires y to be passed, but the target y is "
                "None."
            )
        check_not_dask(y, "y")
        if not isinstance(y, pd.Series):
            y = np.asarray(
                fill_masked(y), dtype=object if isinstance(y, list) else None
            )
            y = pd.Series(column_or_1d(y, warn=True))
        if len(y) != n_rows:
            raise ValueError(f"X has {n_rows} rows, but y has {len(y)}.")
        return y

    def _fit_with_target(
        self, frame: pd.DataFrame, column: Any, dag: Any, sample_weight: Any
    ) -> None:
        frame = frame.copy(deep=False)
        frame[self.target_] = column
        dag = self._make_default_search() if dag is None else dag
        self._fit_network(frame, dag, sample_weight)

    def _read_features(self, X: Any) -> pd.DataFrame:
        """Return X as evidence for the network."""
        frame = self._read_evidence_frame(X)
        self._check_no_target(frame)
        return interpolate_unseen_numbers(self.estimator_.schema_, frame)

    def _clone_network(self, network: Any) -> Any:
        """Clone `network`, and set the `target` of an understudy that has none."""
        network = clone(network)
        if isinstance(network, NeuralBNUnderstudy) and network.target is None:
            network.set_params(target=self.target_)
        return network

    def _make_default_search(self) -> ScoreSearch | None:
        """Return a search for the target, if the network would use its default one."""
        network = (
            BayesianNetworkEstimator() if self.estimator is None else self.estimator
        )
        if not isinstance(network, BayesianNetworkEstimator):
            return None
        if network.dag is not None or isinstance(network.prior, BaseEstimator):
            return None
        return network.make_default_search().set_params(target=self.target_)

    def _resolve_target(
        self, frame: pd.DataFrame, y: Any, dag: Any, fixed_network: Any
    ) -> Name:
        """Return the name of `y` in the network."""
        for name in self.target, getattr(y, "name", None):
            if name not in (None, ""):
                return name
        if fixed_network is None:
            return "target"
        # With a dag, y may be a new variable that the dag calls "target".
        has_dag = dag is not None or self.estimator.dag is not None
        absent = [name for name in fixed_network.states_ if name not in frame]
        is_unambiguous = len(absent) == 1 and (is_frozen(self.estimator) or not has_dag)
        return absent[0] if is_unambiguous else "target"

    def _check_no_target(self, frame: pd.DataFrame) -> None:
        if self.target_ in frame.columns:
            raise ValueError(
                f"X has a column {self.target_!r}, which is the target and would leak "
                "it into the prediction. Drop it from X."
            )


def find_fixed_network(estimator: Any) -> Any:
    """Return the frozen or prior network that fixes the states, or None."""
    if isinstance(estimator, FrozenEstimator):
        check_is_fitted(estimator.estimator)
        return estimator.estimator
    if isinstance(estimator, NeuralBNUnderstudy):
        return find_fixed_network(estimator.teacher)
    prior = getattr(estimator, "prior", None)
    prior = prior.estimator if isinstance(prior, FrozenEstimator) else prior
    return prior if hasattr(prior, "states_") else None


def is_frozen(estimator: Any) -> bool:
    """Return whether `estimator` or its teacher is frozen."""
    candidates = estimator, getattr(estimator, "teacher", None)
    return any(isinstance(candidate, FrozenEstimator) for candidate in candidates)
