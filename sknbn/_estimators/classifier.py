"""A scikit-learn classifier for one variable of a network."""

import math
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from sklearn.base import ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets

from .._data.evidence import EvidenceReader
from .._data.labels import (
    check_spellings,
    factorize,
    get_unique_labels,
    normalize_label,
    sort_labels,
)
from .._data.numbers import parse_number
from .._data.schema import Schema
from .._data.tables import as_weights
from .._model.errors import ImpossibleEvidenceError
from .._model.messages import format_items
from .._model.serialization import check_loaded, declare_fields, stored
from .._model.types import Floats, Label, Name, Seed
from .class_states import format_label_mismatch, match_class_states
from .supervised import SupervisedWrapper, find_fixed_network, is_frozen
from .tabular import check_has_posterior


@stored("NetworkClassifier")
class NetworkClassifier(ClassifierMixin, SupervisedWrapper):
    """Predict one variable from the observed values of the others.

    `y` is added to X as a column, and the network is fitted to both. A label of X that
    `fit` did not see is read as unobserved, so that cross-validation always finishes.
    An unseen number of an undeclared numeric column is interpolated between its states.

    A frozen or prior network fixes the target's states. `y` must then hold those
    states, or their integer codes in sorted order, as scikit-learn's meta-estimators
    pass them. Codes are tested against the rows: `fit` raises `ValueError` if the rows
    contradict that order, and warns if they cannot confirm it.

    Parameters
    ----------
    estimator : estimator, optional
        The network to clone and fit; by default, a `BayesianNetworkEstimator`. Wrap a
        fitted one in `sklearn.frozen.FrozenEstimator` to use it as it is. A
        `BayesianNetworkEstimator` without a graph gets ``ScoreSearch(target=...)``,
        and a `NeuralBNUnderstudy` gets its `target`.
    target : name, optional
        The name of `y` in the graph. By default the name of `y`, or else the only
        variable of a frozen or prior network that X lacks, or else "target". Set it if
        `dag` names it, because some meta-estimators drop the name of `y`.

    Attributes
    ----------
    estimator_ : estimator
        The fitted network.
    target_ : name
        The name of `y` in it.
    classes_ : ndarray of shape (n_classes,)
        The sorted labels of `y`, and any other states of the target.
    class_states_ : list of length n_classes
        The state of the target that each of `classes_` denotes.

    Examples
    --------
    >>> from sknbn import BayesianNetworkEstimator, NetworkClassifier
    >>> from sknbn.datasets import load_titanic
    >>> X = load_titanic()
    >>> y = X.pop("Survived")
    >>> network = BayesianNetworkEstimator([(name, "Survived") for name in X])
    >>> classifier = NetworkClassifier(network, target="Survived").fit(X, y)
    >>> round(classifier.score(X, y), 2)
    0.79
    """

    _saved_attributes: ClassVar = declare_fields("classes_", "class_states_")

    __metadata_request__fit: ClassVar = {"dag": True}

    def fit(self, X: Any, y: Any, dag: Any = None, sample_weight: Any = None) -> Self:
        """Fit the network to X and y together.

        Parameters
        ----------
        X : DataFrame or array-like of shape (n_rows, n_features)
            The other variables.
        y : array-like of shape (n_rows,)
            The classes. A row without one is still used to fit the other variables.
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
            column = _read_classes(y, self.target_)
            states = {label: label for label in column.categories}
            if fixed_network is not None and self.target_ in fixed_network.states_:
                self._check_discrete_target(fixed_network)
                weights = as_weights(sample_weight, len(frame))
                can_add_states = not is_frozen(self.estimator)
                states = match_class_states(
                    fixed_network, self.target_, frame, column, weights, can_add_states
                )
            column = column.rename_categories(states)
            self._fit_with_target(frame, column, dag, sample_weight)
            self._check_discrete_target(self.estimator_)
            self._set_classes(y, states)
        return self

    def predict_proba(self, X: Any) -> Floats:
        """Return each class's probability, given each row's observed values.

        Parameters
        ----------
        X : DataFrame or array-like of shape (n_rows, n_features)
            The evidence.

        Returns
        -------
        ndarray of shape (n_rows, n_classes)
            In the order of `classes_`.
        """
        frame = self._read_features(X)
        probabilities = self.estimator_.predict_proba(frame, targets=[self.target_])
        return probabilities.to_numpy()[:, self._get_class_codes()]

    def predict_interval(
        self,
        X: Any,
        *,
        coverage: float = 0.95,
        n_networks: int | None = None,
        random_state: Seed = 0,
    ) -> tuple[Floats, Floats]:
        """Return a credible interval for each probability of `predict_proba`.

        The network must be exact, with a given graph, or `AveragedNetworks`.

        Parameters
        ----------
        X : DataFrame or array-like of shape (n_rows, n_features)
            The evidence.
        coverage, n_networks, random_state : optional
            As for `BayesianNetworkEstimator.predict_interval`.

        Returns
        -------
        lower, upper : ndarray of shape (n_rows, n_classes)
            In the order of `classes_`.
        """
        frame = self._read_features(X)
        lower, upper = check_has_posterior(self.estimator_).predict_interval(
            frame,
            targets=[self.target_],
            coverage=coverage,
            n_networks=n_networks,
            random_state=random_state,
        )
        codes = self._get_class_codes()
        return lower.to_numpy()[:, codes], upper.to_numpy()[:, codes]

    def predict(self, X: Any) -> Any:
        """Return each row's most probable class.

        Parameters
        ----------
        X : DataFrame or array-like of shape (n_rows, n_features)
            The evidence.

        Returns
        -------
        ndarray of shape (n_rows,)
        """
        probabilities = self.predict_proba(X)
        if (impossible := np.flatnonzero(np.isnan(probabilities[:, 0]))).size:
            raise ImpossibleEvidenceError(
                "The evidence is impossible, so no class is most probable, in the "
                f"rows at positions {format_items(impossible.tolist())}. Fit with a "
                "prior."
            )
        return self.classes_[probabilities.argmax(1)]

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the accuracy over the rows that have a class.

        Parameters
        ----------
        X : DataFrame or array-like of shape (n_rows, n_features)
            The evidence.
        y : array-like of shape (n_rows,)
            The true classes, read as in `fit`.
        sample_weight : array-like of shape (n_rows,), optional
            The frequency weight of each row.

        Returns
        -------
        float
        """
        predicted = pd.DataFrame({"y": self.predict(X)})
        classes = _read_classes(self._read_y(y, len(predicted)), self.target_)
        expected = pd.DataFrame({"y": classes})
        weights = as_weights(sample_weight, len(predicted)) * expected["y"].notna()
        schema = Schema({"y": map(normalize_label, self.classes_.tolist())})
        EvidenceReader(schema, ["y"]).check_label_coding(expected)
        is_correct = schema.encode(expected, strict=False) == schema.encode(predicted)
        return float(np.average(is_correct[0], weights=weights))

    def _set_classes(self, y: pd.Series, states: dict[Label, Label]) -> None:
        """Set `classes_` and `class_states_`, given the state of each label of `y`."""
        schema, labels = self.estimator_.schema_, list(states)
        all_states = schema.states[self.target_]
        # Metrics compare classes_ with y, so they keep its spelling and whitespace.
        spellings = {
            normalize_label(value): value
            for value in reversed(factorize(y)[1])
            if isinstance(value, str)
        }
        classes = {
            schema.encode_label(self.target_, state): spellings.get(label, label)
            for label, state in states.items()
        }
        # The states that y lacks are classes too, converted to the type of its labels.
        for code, state in enumerate(all_states):
            classes.setdefault(code, _convert_label(state, labels[0]))
        has_mixed_types = len({isinstance(x, str) for x in classes.values()}) > 1
        if has_mixed_types and len(classes) > len(labels):
            raise ValueError(format_label_mismatch(self.target_, labels, all_states))
        self.classes_ = _make_class_array(list(classes.values()))
        class_states = {label: all_states[code] for code, label in classes.items()}
        self.class_states_ = [class_states[x] for x in sort_labels(class_states)]

    def _get_class_codes(self) -> list[int]:
        """Return the network's code for each of `classes_`."""
        schema = self.estimator_.schema_
        return [schema.encode_label(self.target_, x) for x in self.class_states_]

    def _finish_loading(self) -> None:
        super()._finish_loading()
        if not hasattr(self, "class_states_"):  # file formats 1 to 3
            self.class_states_ = self.classes_.tolist()
        states = self.estimator_.states_[self.target_]
        check_loaded(
            len(self.classes_) == len(states)
            and sorted(self._get_class_codes()) == list(range(len(states))),
            f"classes_ must denote each of the states {format_items(states)} once; "
            f"got {format_items(self.classes_.tolist())}.",
        )

    def _check_discrete_target(self, network: Any) -> None:
        if network.schema_.get_index(self.target_) in network.schema_.continuous:
            raise ValueError(
                f"The target {self.target_!r} is a continuous variable, so it has no "
                "classes. Use NetworkRegressor, or declare it categorical."
            )


def _convert_label(label: Label, example: Label) -> Label:
    """Convert `label` to text or to a number, whichever `example` is, if possible."""
    if isinstance(example, str):
        return str(label)
    if isinstance(label, str) and math.isfinite(number := parse_number(label)):
        return int(number) if number.is_integer() else number
    return label


def _make_class_array(labels: list[Label]) -> Any:
    labels = sort_labels(labels)
    return np.array(labels, dtype=object if isinstance(labels[0], str) else None)


def _read_classes(y: pd.Series, name: Name) -> pd.Categorical:
    """Return y as a categorical of its sorted labels."""
    indices, values = y.array.factorize()
    labels = sort_labels(get_unique_labels(values.tolist()))
    if not labels or np.inf in labels:
        raise ValueError("Input y contains NaN or infinity instead of classes.")
    if not isinstance(y.dtype, pd.CategoricalDtype):
        check_spellings(name, labels)
    classes = _make_class_array(labels)
    check_classification_targets(
        classes[:2] if classes.dtype == object else classes.repeat(3)
    )
    normalized = pd.Categorical(
        [*map(normalize_label, values), None], categories=labels
    )
    return normalized[indices]
