"""Error metrics against a known network, and scorers for model selection."""

import math
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
from sklearn.utils import check_scalar
from sklearn.utils.metadata_routing import MetadataRequest

from ._data.evidence import EvidenceReader
from ._data.graphs import read_graph
from ._data.likelihoods import split_by_variable
from ._data.numbers import are_intervals
from ._data.schema import Schema
from ._data.tables import as_frame
from ._estimators.scoring import CELL_SCORES, compute_masked_score
from ._estimators.unwrap import copy_with_lenient_evidence, unwrap_model
from ._model.configurations import enumerate_states
from ._model.messages import check_option, format_items
from ._model.random import make_numpy_generator
from ._model.separation import sample_contrasts
from ._model.types import MISSING, Seed

__all__ = [
    "all_queries",
    "independence_violation",
    "make_mae_scorer",
    "make_masked_scorer",
    "mean_absolute_error",
    "sample_mae",
    "sample_queries",
    "total_mae",
]

MAX_QUERIES = 2_000_000


def all_queries(model: Any) -> pd.DataFrame:
    """Return every assignment of evidence that leaves at least one target.

    Parameters
    ----------
    model : fitted estimator
        Defines the variables and their states.

    Returns
    -------
    DataFrame
        One query per row; the missing values are its targets.

    Examples
    --------
    >>> from sknbn.datasets import load_asia
    >>> from sknbn.metrics import all_queries
    >>> len(all_queries(load_asia()))
    2059
    """
    schema = unwrap_model(model).model.schema_
    if math.prod(size + 1 for size in schema.sizes) > MAX_QUERIES:
        raise ValueError(
            f"The model's {len(schema.names)} variables have more than the limit of "
            f"{MAX_QUERIES:,} queries. Use sample_queries or sample_mae."
        )
    codes = enumerate_states(size + 1 for size in schema.sizes) + MISSING
    return schema.decode(codes[:, codes.min(0) == MISSING])


def sample_queries(
    model: Any, n_queries: int = 1000, *, random_state: Seed = None
) -> pd.DataFrame:
    """Return rows drawn from a model, each variable a target with probability 1/2.

    Parameters
    ----------
    model : fitted estimator
        The rows are sampled from it, so probable evidence is queried most often.
    n_queries : int, default=1000
        The number of rows.
    random_state : int, RandomState or Generator, optional
        Seeds the rows and the targets.

    Returns
    -------
    DataFrame
        One query per row; the missing values, at least one, are its targets.

    Examples
    --------
    >>> from sknbn.datasets import load_asia
    >>> from sknbn.metrics import sample_queries
    >>> sample_queries(load_asia(), 100, random_state=0).shape
    (100, 7)
    """
    model = unwrap_model(model).model
    rng, schema = make_numpy_generator(random_state), model.schema_
    codes = schema.encode(model.sample(n_queries, random_state=rng))
    is_masked = np.zeros(codes.shape, bool)
    while (unmasked_rows := np.flatnonzero(~is_masked.any(0))).size:
        is_masked[:, unmasked_rows] = rng.random((len(codes), len(unmasked_rows))) < 0.5
    return schema.decode(np.where(is_masked, MISSING, codes))


def mean_absolute_error(
    true: pd.DataFrame, predicted: pd.DataFrame, evidence: Any
) -> float:
    """Return the absolute error, averaged over states, then targets, then queries.

    This is the MAE of Rabaey, De Boom and Demeester (2022), section 4.1.

    Parameters
    ----------
    true, predicted : DataFrame
        Results of `predict_proba`, with the same rows in the same order. Columns are
        matched by label, and a state that `predicted` lacks has probability zero.
    evidence : DataFrame or dict
        The evidence for both results. Its observed variables are not targets.

    Returns
    -------
    float

    Examples
    --------
    >>> from sknbn.datasets import load_asia
    >>> from sknbn.metrics import mean_absolute_error
    >>> asia, evidence = load_asia(), {"smoke": "yes"}
    >>> true = asia.predict_proba(evidence, targets="lung")
    >>> predicted = asia.predict_proba({}, targets="lung")
    >>> round(mean_absolute_error(true, predicted, evidence), 3)
    0.045
    """
    true, predicted = as_frame(true), as_frame(predicted)
    names = true.columns.unique(0).tolist()
    true_blocks, predicted_blocks = (
        split_by_variable(true),
        split_by_variable(predicted),
    )
    schema = Schema(
        {name: block.columns.tolist() for name, block in true_blocks.items()}
    )
    reader = EvidenceReader(schema, names)
    frame = reader.read_frame(evidence)
    if not len(true) == len(predicted) == len(frame):
        raise ValueError(
            "true, predicted and evidence must have the same rows; got "
            f"{len(true)}, {len(predicted)} and {len(frame)}."
        )
    if missing_targets := [name for name in names if name not in predicted_blocks]:
        raise ValueError(
            f"predicted has no columns for {format_items(missing_targets)}. Query both "
            "models with the same targets."
        )
    observed = reader.read(frame.loc[:, frame.columns.isin(names)]).observed
    is_target = observed.codes == MISSING
    errors = np.empty(is_target.shape)
    for v, name in enumerate(names):
        block, differences = (
            predicted_blocks[name],
            true_blocks[name].to_numpy(copy=True),
        )
        codes = np.array([schema.encode_label(name, label, False) for label in block])
        if name in schema.binned and MISSING in codes and are_intervals([*block]):
            raise ValueError(
                f"true and predicted discretize {name!r} at different points, so their "
                "bins cannot be compared. Compare the models by score, or fit both to "
                "the same pandas.cut bins."
            )
        if (codes == MISSING).all():
            raise ValueError(
                f"true and predicted share no state of {name!r}; got "
                f"{schema.states[name]} and {block.columns.tolist()}. Fit the model "
                "with the labels of the true network."
            )
        differences[:, codes[codes != MISSING]] -= block.to_numpy()[:, codes != MISSING]
        errors[v] = np.abs(differences).mean(1)
    has_target = is_target.any(0)
    if not has_target.any():
        raise ValueError(
            "evidence observes every variable in every row, so none is a target. Set "
            "the targets to missing values."
        )
    return float(errors[:, has_target].mean(0, where=is_target[:, has_target]).mean())


def total_mae(model: Any, truth: Any) -> float:
    """Return the mean absolute error over all possible queries, equally weighted.

    Parameters
    ----------
    model : fitted estimator
        The model to evaluate. As in the paper, an unknown label is treated as missing,
        and evidence that is impossible under the model gets the prior marginals.
    truth : fitted estimator
        The true network.

    Returns
    -------
    float

    Examples
    --------
    >>> from sknbn import BayesianNetworkEstimator
    >>> from sknbn.datasets import load_asia
    >>> from sknbn.metrics import total_mae
    >>> truth = load_asia()
    >>> X = truth.sample(10_000, random_state=0)
    >>> total_mae(BayesianNetworkEstimator(truth.dag_).fit(X), truth) < 0.05
    True
    """
    return -make_mae_scorer(truth, "all")(model)


def sample_mae(
    model: Any, truth: Any, n_queries: int = 1000, *, random_state: Seed = 0
) -> float:
    """Return the mean absolute error over queries sampled from the true network.

    Parameters
    ----------
    model, truth : fitted estimator
        As for `total_mae`.
    n_queries : int, default=1000
        The number of queries.
    random_state : int, RandomState or Generator, default=0
        Seeds the queries; with the default, all models get the same ones.

    Returns
    -------
    float

    Examples
    --------
    >>> from sknbn.datasets import load_asia
    >>> from sknbn.metrics import sample_mae
    >>> sample_mae(load_asia(), load_asia())
    0.0
    """
    queries = sample_queries(truth, n_queries, random_state=random_state)
    return -make_mae_scorer(truth, queries)(model)


def independence_violation(
    model: Any, dag: Any, n_relations: int = 2000, *, random_state: Seed = 0
) -> float:
    """Measure how much a model violates the conditional independences of a graph.

    For relations X ⊥ Y | A drawn from the graph, with random labels a, y and y', this
    is the mean absolute difference between P(X | a, y) and P(X | a, y').

    Parameters
    ----------
    model : fitted estimator
        The model to evaluate. Evidence that is impossible under it is skipped.
    dag : edge list, networkx.DiGraph or pgmpy DAG
        The graph that implies the conditional independences.
    n_relations : int, default=2000
        The number of relations to draw.
    random_state : int, RandomState or Generator, default=0
        Seeds the relations; with the default, all models get the same ones.

    Returns
    -------
    float
        Zero for a Bayesian network on this graph, and for a complete graph.

    Examples
    --------
    >>> from sknbn.datasets import load_asia
    >>> from sknbn.metrics import independence_violation
    >>> asia = load_asia()
    >>> round(independence_violation(asia, asia.dag_), 9)
    0.0
    >>> independence_violation(asia, []) > 0.05
    True
    """
    check_scalar(n_relations, "n_relations", Integral, min_val=1)
    model = copy_with_lenient_evidence(unwrap_model(model).model, on_impossible="nan")
    schema, rng = model.schema_, make_numpy_generator(random_state)
    conditioning = rng.random((len(schema.names), n_relations)) < 0.5
    contrasts = sample_contrasts(
        read_graph(dag, schema.names), schema.sizes, conditioning, rng
    )
    if contrasts is None:
        return 0.0
    x, *pair = contrasts
    first, second = (model.predict_proba(schema.decode(c)).to_numpy() for c in pair)
    column_variables = np.arange(len(schema.names)).repeat(schema.sizes)
    differences = np.abs(first - second).mean(1, where=column_variables == x[:, None])
    return float(np.nanmean(differences))


def make_mae_scorer(truth: Any, queries: Any = "all") -> "_MAEScorer":
    """Return a scorer of the negated mean absolute error against a true network.

    Parameters
    ----------
    truth : fitted estimator
        The true network.
    queries : {"all", "sample"} or DataFrame, default="all"
        Those of `total_mae`, those of `sample_mae`, or custom queries. Those that are
        impossible under `truth` are skipped.

    Returns
    -------
    callable
        ``scorer(estimator, X, y=None)``. It ignores X, and evaluates `queries` on the
        estimator, or on the last step of a pipeline.

    Examples
    --------
    >>> from sklearn.model_selection import GridSearchCV
    >>> from sknbn import BayesianNetworkEstimator
    >>> from sknbn.datasets import load_asia
    >>> from sknbn.metrics import make_mae_scorer
    >>> truth = load_asia()
    >>> search = GridSearchCV(
    ...     BayesianNetworkEstimator(truth.dag_),
    ...     {"prior": [1, 1000]},
    ...     scoring=make_mae_scorer(truth),
    ... )
    >>> search.fit(truth.sample(500, random_state=0)).best_params_
    {'prior': 1}
    """
    truth = unwrap_model(truth).model
    if isinstance(queries, str):
        check_option("queries", queries, ("all", "sample"))
        queries = (
            all_queries(truth)
            if queries == "all"
            else sample_queries(truth, random_state=0)
        )
    queries = as_frame(queries, list(truth.states_))
    truth = copy_with_lenient_evidence(truth, on_impossible="nan")
    expected = truth.predict_proba(queries)
    possible = expected.iloc[:, 0].notna().to_numpy()
    return _MAEScorer(queries[possible], expected[possible])


def make_masked_scorer(metric: str = "log_loss") -> "_MaskedScorer":
    """Return a scorer that masks values of X at random, and scores their prediction.

    It needs no true network. The mask is the same as in the estimators' `score`.

    Parameters
    ----------
    metric : {"log_loss", "accuracy", "brier"}, default="log_loss"
        Averaged over the masked values. The two losses are negated, so that higher is
        better.

    Returns
    -------
    callable
        ``scorer(estimator, X, y=None, sample_weight=None)``. In a pipeline, the last
        step's input is masked. For a classifier, y is one more column.

    Examples
    --------
    >>> from sknbn.datasets import load_asia
    >>> from sknbn.metrics import make_masked_scorer
    >>> asia = load_asia()
    >>> make_masked_scorer("accuracy")(asia, asia.sample(1000, random_state=0)) > 0.8
    True
    """
    check_option("metric", metric, CELL_SCORES)
    return _MaskedScorer(metric)


@dataclass(frozen=True, repr=False, eq=False)
class _MAEScorer:
    queries: pd.DataFrame
    expected: pd.DataFrame

    def __call__(
        self, estimator: Any, X: Any = None, y: Any = None, sample_weight: Any = None
    ) -> float:
        model = copy_with_lenient_evidence(unwrap_model(estimator).model)
        predicted = model.predict_proba(self.queries)
        return -mean_absolute_error(self.expected, predicted, self.queries)


@dataclass(frozen=True)
class _MaskedScorer:
    metric: str

    def get_metadata_routing(self) -> MetadataRequest:
        """Request `sample_weight`, which scikit-learn does not route by default."""
        request = MetadataRequest(owner=type(self).__name__)
        request.score.add_request(param="sample_weight", alias=True)
        return request

    def __call__(
        self, estimator: Any, X: Any, y: Any = None, sample_weight: Any = None
    ) -> float:
        unwrapped = unwrap_model(estimator)
        model, X = copy_with_lenient_evidence(unwrapped.model), unwrapped.transform(X)
        if unwrapped.target is not None and y is not None:
            features = [name for name in model.columns_ if name != unwrapped.target]
            X = as_frame(X, features).copy(deep=False)
            labels = np.asarray(y, dtype=object).ravel()
            X[unwrapped.target] = [unwrapped.class_states.get(x, x) for x in labels]
        return compute_masked_score(
            model.reader_, model.inference_, X, self.metric, sample_weight
        )
