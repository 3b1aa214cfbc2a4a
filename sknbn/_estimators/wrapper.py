"""The base class of the estimators that wrap a network."""

import copy
from dataclasses import replace
from typing import Any, ClassVar

import pandas as pd
from sklearn.base import MetaEstimatorMixin, clone
from sklearn.frozen import FrozenEstimator
from sklearn.utils.validation import check_is_fitted

from .._base import DiscreteEstimator
from .._data.graphs import check_not_sliced
from .._data.tables import as_frame
from .._model.serialization import check_loaded, declare_fields
from .bayesian_network import BayesianNetworkEstimator


class Wrapper(MetaEstimatorMixin, DiscreteEstimator):
    """Fits a clone of `estimator` that reads unknown labels as unobserved."""

    _saved_attributes: ClassVar = declare_fields("estimator_")

    estimator: Any

    def _read_training_frame(self, X: Any, dag: Any) -> pd.DataFrame:
        check_not_sliced(dag, X)
        frame = as_frame(X)
        self.columns_ = frame.columns.tolist()
        return frame

    def _fit_network(self, frame: pd.DataFrame, dag: Any, sample_weight: Any) -> None:
        estimator = (
            self._make_default_network(dag)
            if self.estimator is None
            else self.estimator
        )
        if isinstance(estimator, FrozenEstimator):
            network = copy.copy(estimator.estimator)
        else:
            network = self._clone_network(estimator)
            network.fit(frame, dag=dag, sample_weight=sample_weight)
        self.estimator_ = network.set_params(handle_unknown="ignore")

    def _make_default_network(self, dag: Any) -> Any:
        """Return the network to fit when `estimator` is None."""
        return BayesianNetworkEstimator()

    def _clone_network(self, network: Any) -> Any:
        return clone(network)

    def _read_evidence_frame(self, X: Any) -> pd.DataFrame:
        check_is_fitted(self)
        reader = self.estimator_.reader_
        name = type(self).__name__
        frame = replace(reader, columns=self.columns_, owner=name).read_frame(X)
        reader.check_label_coding(frame)
        return frame

    def _finish_loading(self) -> None:
        check_loaded(
            self.columns_ and hasattr(self.estimator_, "states_"),
            f"{type(self).__name__} must have columns_ and a fitted estimator_; got "
            f"{self.columns_!r} and {type(self.estimator_).__name__}.",
        )
