"""A scikit-learn regressor for one variable of a network."""

from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import RegressorMixin
from sklearn.metrics import r2_score

from .._data.numbers import read_continuous_column, read_continuous_names
from .._data.tables import as_weights
from .._model.serialization import check_loaded, stored
from .supervised import SupervisedWrapper, find_fixed_network


@stored("NetworkRegressor")
class NetworkRegressor(RegressorMixin, SupervisedWrapper):
    """Predict one continuous variable from the observed values of the others.

    `y` is added to X as a column, and the network is fitted to both. It is continuous
    however few distinct values it has. X is read as by `NetworkClassifier`.

    Parameters
    ----------
    estimator : estimator, optional
        The network to clone and fit; by default, a `BayesianNetworkEstimator`. Wrap a
        fitted one in `sklearn.frozen.FrozenEstimator` to use it as it is. A
        `BayesianNetworkEstimator` without a graph gets ``ScoreSearch(target=...)``,
        and a `NeuralBNUnderstudy` gets its `target`.
    target : name, optional
        The name of `y` in the graph, as for `NetworkClassifier`.

    Attributes
    ----------
    estimator_ : estimator
        The fitted network.
    target_ : name
        The name of `y` in it.

    Examples
    --------
    >>> from sknbn import NetworkRegressor
    >>> from sknbn.datasets import load_penguins
    >>> X = load_penguins()
    >>> y = X.pop("body_mass_g")
    >>> regressor = NetworkRegressor().fit(X, y)
    >>> regressor.score(X, y) > 0.8
    True
    >>> regressor.predict_quantiles(X[:2], [0.05, 0.5, 0.95]).shape
    (2, 3)
    """

    __metadata_request__fit: ClassVar = {"dag": True}

    def fit(self, X: Any, y: Any, dag: Any = None, sample_weight: Any = None) -> Self:
        """Fit the network to X and y together.

        Parameters
        ----------
        X : DataFrame or array-like of shape (n_rows, n_features)
            The other variables.
        y : array-like of shape (n_rows,)
            The target. A row without one is still used to fit the other variables.
        dag : edge list, graph or search, optional
            Passed to the network's `fit`.
        sample_weight : array-like of shape (n_rows,), optional
            The frequency weight of each row.

        Returns
        -------
        self
        """
        with self._rollback_on_error():
            fixed_network = find_fixed_network(self.estimator)
            frame, y = self._read_training_data(X, y, dag, fixed_network)
            if y.isna().all() or y.isin([np.inf, -np.inf]).any():
                raise ValueError("Input y contains NaN in every row, or infinity.")
            if fixed_network is not None and self.target_ in fixed_network.states_:
                self._check_continuous_target(fixed_network)
            self._fit_with_target(frame, y.array, dag, sample_weight)
            self._check_continuous_target(self.estimator_)
        return self

    def predict(self, X: Any) -> Any:
        """Return the target's posterior mean, given each row's observed values.

        Parameters
        ----------
        X : DataFrame or array-like of shape (n_rows, n_features)
            The evidence.

        Returns
        -------
        ndarray of shape (n_rows,)
        """
        frame = self._read_features(X)
        means = self.estimator_.predict_mean(frame, self.target_)
        return np.asarray(self.estimator_.schema_.decode_numbers(self.target_, means))

    def predict_quantiles(self, X: Any, quantiles: Any = (0.05, 0.5, 0.95)) -> Any:
        """Return quantiles of the target, given each row's observed values.

        Parameters
        ----------
        X : DataFrame or array-like of shape (n_rows, n_features)
            The evidence.
        quantiles : float or list of float, default=(0.05, 0.5, 0.95)
            The levels, strictly between 0 and 1.

        Returns
        -------
        ndarray of shape (n_rows, n_quantiles)
        """
        frame = self._read_features(X)
        result = self.estimator_.predict_quantiles(
            frame, quantiles, targets=[self.target_]
        )
        return result.to_numpy()

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the coefficient of determination, R², over the rows with a target.

        Parameters
        ----------
        X : DataFrame or array-like of shape (n_rows, n_features)
            The evidence.
        y : array-like of shape (n_rows,)
            The true values, read as in `fit`.
        sample_weight : array-like of shape (n_rows,), optional
            The frequency weight of each row.

        Returns
        -------
        float
        """
        frame = self._read_features(X)
        predicted = self.estimator_.predict_mean(frame, self.target_)
        expected = read_continuous_column(self.target_, self._read_y(y, len(frame)))
        rows, weights = ~np.isnan(expected), as_weights(sample_weight, len(frame))
        return float(
            r2_score(expected[rows], predicted[rows], sample_weight=weights[rows])
        )

    def _clone_network(self, network: Any) -> Any:
        """Clone `network`, and add the target to its `measurements`."""
        network, columns = (
            super()._clone_network(network),
            [*self.columns_, self.target_],
        )
        names = {*read_continuous_names(network.measurements, columns), self.target_}
        return network.set_params(measurements=[x for x in columns if x in names])

    def _finish_loading(self) -> None:
        super()._finish_loading()
        check_loaded(
            self.target_ in self.estimator_.schema_.measurements,
            f"target_ must be a continuous variable; got {self.target_!r}.",
        )

    def _check_continuous_target(self, network: Any) -> None:
        if network.schema_.get_index(self.target_) not in network.schema_.continuous:
            raise ValueError(
                f"The target {self.target_!r} is a discrete variable of the network. "
                "Use NetworkClassifier, or fit the network with "
                f"measurements=[{self.target_!r}]."
            )
