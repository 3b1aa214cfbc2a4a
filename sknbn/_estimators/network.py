"""The base class of every network model, which implements the query methods."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from numbers import Integral
from types import MappingProxyType
from typing import Any, ClassVar, Self

import networkx as nx
import numpy as np
import pandas as pd
import torch
from pandas.api.types import is_numeric_dtype
from sklearn.base import BaseEstimator, clone
from sklearn.exceptions import NotFittedError
from sklearn.utils import check_scalar
from sklearn.utils.metadata_routing import UNUSED

from .._base import DiscreteEstimator
from .._data.context import Context, ContextFeatures
from .._data.evidence import EvidenceReader, check_one_row, is_row
from .._data.graphs import as_digraph, check_not_a_graph, check_not_sliced, read_graph
from .._data.schema import Schema
from .._data.tables import (
    EncodedTable,
    as_frame,
    as_weights,
    drop_zero_weight_rows,
    is_dask,
)
from .._inference.base import Inference
from .._inference.fallback import MarginalFallback, find_impossible_rows
from .._model.binning import BinnedVariable, are_integers
from .._model.errors import ImpossibleEvidenceError
from .._model.evidence import Evidence
from .._model.graph import Graph
from .._model.messages import check_option, format_items
from .._model.random import make_numpy_generator
from .._model.serialization import check_loaded, declare_fields
from .._model.types import MISSING, Floats, Mask, Name, Seed
from ..structure._base import BaseSearch
from .context import ContextMixin
from .continuous import (
    compute_posterior_means,
    compute_posterior_quantiles,
    read_quantile_levels,
)
from .scoring import compute_masked_score

MAX_JOINT_STATES = 2**20


class BaseNetwork(ContextMixin, DiscreteEstimator, ABC):
    """A model of P(variable | evidence).

    This class converts between labels and integer codes. A subclass implements `_fit`
    and `_make_inference` on codes. The rest of the package uses `schema_`, `reader_`
    and `inference_`.
    """

    _saved_attributes: ClassVar = declare_fields(
        "schema_", "context_model_", "dag_", "dag_is_given_", "search_"
    )

    __metadata_request__fit: ClassVar = {"dag": True}
    __metadata_request__predict: ClassVar = {"evidence": UNUSED}
    __metadata_request__predict_proba: ClassVar = {"evidence": UNUSED, "targets": True}

    dag: Any
    handle_unknown: str
    on_impossible: str
    device: str | torch.device
    random_state: Seed
    verbose: bool
    #: The state that ``do=`` sets, by variable.
    _interventions: Mapping[int, int] = MappingProxyType({})
    #: The number that ``do=`` sets, by continuous variable.
    _intervention_values: Mapping[int, float] = MappingProxyType({})

    @abstractmethod
    def _fit(self, table: EncodedTable, dag: Any) -> None:
        """Learn from encoded rows, given a graph, a search or None."""

    @abstractmethod
    def _make_inference(self) -> Inference:
        """Return the fitted model's inference engine."""

    @property
    def context_(self) -> dict[Name, Any]:
        """The fitted transformer of each context column."""
        return self.reader_.context.transformers

    @property
    def reader_(self) -> EvidenceReader:
        """The parser of evidence into codes and likelihoods.

        :meta private:
        """
        self._check_fitted()
        check_option("handle_unknown", self.handle_unknown, ("error", "ignore"))
        is_strict, owner = self.handle_unknown == "error", type(self).__name__
        return EvidenceReader(
            self.schema_, self.columns_, self.context_model_, is_strict, owner
        )

    @property
    def inference_(self) -> Inference:
        """The inference engine, with the fallback that `on_impossible` selects.

        :meta private:
        """
        self._check_fitted()
        self._check_options()
        if self.on_impossible == "marginal":
            return MarginalFallback(self._make_inference(), self._interventions)
        return self._make_inference()

    def fit(
        self, X: Any, y: None = None, dag: Any = None, sample_weight: Any = None
    ) -> Self:
        """Fit the model to the rows of X.

        Parameters
        ----------
        X : DataFrame or array-like of shape (n_rows, n_variables)
            Each column is a variable, and may have missing values.
        y : None
            Ignored.
        dag : edge list, graph or search, optional
            Overrides the constructor's `dag`.
        sample_weight : array-like of shape (n_rows,), optional
            Frequency weights: the number of rows that each row represents.

        Returns
        -------
        self
        """
        check_not_sliced(dag, X)
        check_not_a_graph(y)
        self._check_options()
        frame, dag = as_frame(X), self.dag if dag is None else dag
        if not (dag is None or isinstance(dag, BaseEstimator)):
            dag = as_digraph(dag)
        variables = frame.drop(columns=self._get_context_names(frame, dag))
        with self._rollback_on_error():
            table = EncodedTable.read(
                variables,
                sample_weight,
                measurements=self.measurements,
                dags=self._list_given_graphs(dag),
            )
            if self.context:
                # First, so that a transformer that cannot read its column fails early.
                rows, weights = drop_zero_weight_rows(
                    frame, as_weights(sample_weight, len(frame))
                )
                seed = int(make_numpy_generator(self.random_state).integers(2**31))
                features = ContextFeatures.fit(rows, self.context, self.verbose, seed)
            # Context columns do not affect the network.
            self._set_schema(table.schema)
            self._fit(table, dag)
            self.columns_ = frame.columns.tolist()
            if self.context:
                order = read_graph(self.dag_, self.schema_.names).order
                codes = self.schema_.encode(rows[variables.columns])
                self.context_model_ = features.fit_context(
                    self._make_inference(), order, codes, weights
                )
        return self

    def predict_proba(
        self, evidence: Any, *, targets: Any = None, likelihoods: Any = None
    ) -> pd.DataFrame:
        """Compute the posterior marginals P(variable | evidence) for every row.

        Parameters
        ----------
        evidence : DataFrame, Dask DataFrame, array-like or dict
            One case in each row; a dict is one row. A value is a label or a number
            (hard evidence), a set or list of the possible ones, a `pandas.Interval`
            that contains the number, or a dict of each state's likelihood (soft
            evidence). A missing value or an absent column is unobserved.
        targets : name or list of names, optional
            The query variables; by default, all.
        likelihoods : DataFrame, optional
            Soft (virtual) evidence, with the index of `evidence` and (variable, state)
            columns. Only ratios matter, an omitted state has 0, and NaN for all of a
            variable's states is no evidence. A single row of `evidence` is broadcast.

        Returns
        -------
        DataFrame
            With the index of `evidence`, and a column for each (variable, state).
            An observed variable is one-hot. Dask evidence gives a lazy Dask DataFrame.
        """
        if is_dask(evidence) and likelihoods is None:
            from .._data.partitions import predict_proba_lazily

            return predict_proba_lazily(self, evidence, targets)
        reader = self.reader_
        encoded = reader.read(evidence, likelihoods).evidence
        variables = reader.get_target_indices(targets)
        self._check_positivity(encoded, variables)
        posteriors = self.inference_.compute_marginals(encoded, variables)
        self._raise_if_impossible(encoded, np.isnan(posteriors[0]))
        columns = self.schema_.make_state_index(variables)
        return pd.DataFrame(posteriors.T, encoded.index, columns, copy=False)

    def predict(self, evidence: Any, *, likelihoods: Any = None) -> pd.DataFrame:
        """Impute each row's missing values with the most probable explanation (MPE).

        That is the joint maximum a posteriori (MAP) state of the unobserved discrete
        variables. A continuous variable gets its posterior mean given those states, or
        keeps its observed value.

        Parameters
        ----------
        evidence, likelihoods
            As for `predict_proba`.

        Returns
        -------
        DataFrame
            With the index of `evidence`, and a column for each variable: numeric if it
            is continuous or numeric in `evidence`, and otherwise categorical. Context
            columns pass through.
        """
        reader, inference = self.reader_, self.inference_
        encoded = reader.read(evidence, likelihoods).evidence
        self._check_positivity(encoded, reader.get_target_indices(None))
        continuous, discrete = self.schema_.continuous, self._list_discrete_variables()
        is_legacy = any(variable.is_legacy for variable in continuous.values())
        codes = encoded.codes
        has_missing_labels = not continuous or (codes[discrete] == MISSING).any()
        if has_missing_labels and continuous and not is_legacy:
            codes = inference.compute_label_map(encoded, discrete)
        elif has_missing_labels:
            codes = inference.compute_map(encoded, reader.get_target_indices(None))
        if self.on_impossible == "error":
            self._raise_if_impossible(
                encoded, find_impossible_rows(inference, encoded, codes, discrete)
            )
        filled = self.schema_.decode(codes, encoded.index)
        if continuous and not is_legacy:
            encoded = encoded.with_codes(codes)
        for v, means in compute_posterior_means(inference, encoded, continuous).items():
            filled.isetitem(v, self._decode_values(v, means, encoded))
        return self.match_input_columns(filled, evidence)

    def predict_quantiles(
        self,
        evidence: Any,
        quantiles: Any = (0.05, 0.5, 0.95),
        *,
        targets: Any = None,
        likelihoods: Any = None,
    ) -> pd.DataFrame:
        """Compute posterior quantiles of continuous variables for every row.

        Parameters
        ----------
        evidence
            As for `predict_proba`, but in memory.
        quantiles : float or list of float, default=(0.05, 0.5, 0.95)
            The levels, strictly between 0 and 1.
        targets : name or list of names, optional
            The query variables; by default, all continuous ones.
        likelihoods : optional
            As for `predict_proba`.

        Returns
        -------
        DataFrame
            With the index of `evidence`, and a column for each (variable, quantile).
            All quantiles of an observed value equal it.
        """
        encoded = self.reader_.read(evidence, likelihoods).evidence
        levels, variables = (
            read_quantile_levels(quantiles),
            self._select_continuous(targets),
        )
        self._check_positivity(encoded, list(variables))
        values = compute_posterior_quantiles(
            self.inference_, encoded, variables, levels
        )
        self._raise_if_impossible(encoded, np.isnan([*values.values()]).sum((0, 1)) > 0)
        columns = [
            self._decode_values(v, x, encoded) for v in values for x in values[v]
        ]
        labels = pd.MultiIndex.from_product(
            [
                pd.Index([self.schema_.names[v] for v in values], tupleize_cols=False),
                levels,
            ],
            names=["variable", "quantile"],
        )
        return pd.DataFrame(dict(enumerate(columns)), encoded.index).set_axis(
            labels, axis=1
        )

    def predict_mean(self, evidence: Any, target: Name) -> Floats:
        """Return the posterior mean of `target`, with unobserved labels summed out.

        :meta private:
        """
        encoded, variables = (
            self.reader_.read(evidence).evidence,
            self._select_continuous([target]),
        )
        (means,) = compute_posterior_means(self.inference_, encoded, variables).values()
        self._raise_if_impossible(encoded, np.isnan(means))
        return means

    def query(self, target: Any, evidence: Any = None) -> pd.Series:
        """Compute the posterior distribution of `target`, for one case.

        Parameters
        ----------
        target : name or list of names
            A list gives the variables' joint distribution.
        evidence : dict, Series or DataFrame of one row, optional
            For some variables, a label, a set of labels or a dict of likelihoods.

        Returns
        -------
        Series
            The probability of each state, or of each combination of states.
        """
        reader = self.reader_
        encoded = check_one_row(reader.read(evidence).evidence)
        variables = reader.get_target_indices(self.schema_.as_list(target))
        size = math.prod(self.schema_.sizes[v] for v in variables)
        if size > MAX_JOINT_STATES:
            raise ValueError(
                f"The targets have {size:,} joint states, and the limit is "
                f"{MAX_JOINT_STATES:,}. Pass fewer, or use most_probable or sample."
            )
        self._check_positivity(encoded, variables)
        joint = self.inference_.compute_joint(encoded, variables)
        self._raise_if_impossible(encoded, np.isnan(joint[:1]))
        return pd.Series(
            joint, self.schema_.make_product_index(variables), name="probability"
        )

    def most_probable(
        self, evidence: Any = None, targets: Any = None, n: int = 1
    ) -> pd.Series:
        """Find the `n` most probable joint states of `targets` (marginal MAP).

        Parameters
        ----------
        evidence : dict, Series or DataFrame of one row, optional
            As for `query`.
        targets : name or list of names, optional
            The other variables are summed out. By default, all unobserved variables,
            which gives the most probable explanation (MPE).
        n : int, default=1
            The number of joint states. Those of probability 0 are omitted.

        Returns
        -------
        Series
            Their probabilities given the evidence, in descending order, indexed like
            the result of a joint `query`.

        Examples
        --------
        >>> from sknbn.datasets import load_asia
        >>> load_asia().most_probable({"xray": "yes"}, ["lung", "tub"], n=2).round(3)
        lung  tub
        yes   no     0.484
        no    no     0.424
        Name: probability, dtype: float64
        """
        check_scalar(n, "n", Integral, min_val=1, max_val=MAX_JOINT_STATES)
        encoded = check_one_row(self.reader_.read(evidence).evidence)
        unobserved = np.flatnonzero(encoded.codes == MISSING).tolist()
        variables = (
            unobserved if targets is None else self.reader_.get_target_indices(targets)
        )
        states, probabilities = self.inference_.compute_top_k_map(
            encoded, variables, int(n)
        )
        if not len(probabilities):
            self._raise_if_impossible(encoded, np.ones(1, bool))
            states, probabilities = encoded.codes[variables], np.full(1, np.nan)
        index = self.schema_.make_joint_index(variables, states)
        return pd.Series(probabilities, index, name="probability")

    def score(self, X: Any, y: None = None, sample_weight: Any = None) -> float:
        """Return the mean log-probability of randomly masked values.

        The mask depends only on X, so any two models are comparable. An unknown label
        is a missing value, but an unseen number is interpolated between the states. A
        continuous variable is scored by the probability of its decile in X, regardless
        of the model's bin edges.

        Parameters
        ----------
        X : DataFrame or array-like of shape (n_rows, n_variables)
            The rows to score.
        y : None
            Ignored.
        sample_weight : array-like of shape (n_rows,), optional
            Frequency weights: the number of rows that each row represents.

        Returns
        -------
        float
            At most zero; higher is better.
        """
        inference = MarginalFallback(self.inference_)
        return compute_masked_score(
            self.reader_, inference, X, "log_loss", sample_weight
        )

    def score_samples(self, X: Any, *, likelihoods: Any = None) -> Floats:
        """Return the log density of each row's evidence, given any context.

        A label, a set or a range contributes its probability, and a continuous value
        its density, in the column's units or per second. Soft evidence is scaled to a
        maximum of 1.

        Parameters
        ----------
        X, likelihoods
            The rows to score, as for `predict_proba`.

        Returns
        -------
        ndarray of shape (n_rows,)
            Minus infinity for an impossible row.
        """
        parsed = self.reader_.read(X, likelihoods)
        return self.inference_.compute_log_density(
            parsed.observed, parsed.context_only, self.schema_.continuous
        )

    def sample(
        self,
        n_samples: int = 1,
        evidence: Any = None,
        *,
        likelihoods: Any = None,
        random_state: Seed = None,
    ) -> pd.DataFrame:
        """Sample rows from the model, given any evidence.

        Parameters
        ----------
        n_samples : int, default=1
            The number of samples for each row of the evidence.
        evidence, likelihoods : optional
            As for `predict_proba`.
        random_state : int, RandomState or Generator, optional
            By default, the model's `random_state`.

        Returns
        -------
        DataFrame
            With a numeric column for each continuous variable, and a categorical one
            for each other variable. The samples of each evidence row are consecutive
            and repeat its index; for a single row they are numbered from 0.
        """
        check_scalar(n_samples, "n_samples", Integral, min_val=0)
        encoded, n = self.reader_.read(evidence, likelihoods).evidence, int(n_samples)
        self._check_options()
        self._check_positivity(encoded, self.reader_.get_target_indices(None))
        inference = self._make_inference()
        rng = make_numpy_generator(
            self.random_state if random_state is None else random_state
        )
        codes, values = inference.sample_values(
            encoded, n, self.schema_.continuous, rng
        )
        if n:
            is_impossible = find_impossible_rows(
                inference, encoded, codes[:, ::n], self._list_discrete_variables()
            )
            if is_impossible.any():
                raise self._make_impossible_error(
                    encoded, is_impossible, "change the evidence"
                )
        index = None if len(encoded) == 1 else encoded.index.repeat(n)
        samples = self.schema_.decode(codes, index)
        for v, numbers in values.items():
            column, variable = (
                self._decode_values(v, numbers),
                self.schema_.continuous[v],
            )
            is_integer = (
                variable.is_integer and variable.origin is None and are_integers(column)
            )
            samples.isetitem(v, column.astype(np.int64) if is_integer else column)
        return samples

    def predict_interval(
        self, evidence: Any, *, targets: Any = None, coverage: float = 0.95
    ) -> tuple[pd.DataFrame, pd.DataFrame]:
        """Raise `ValueError`: this model has no posterior over its parameters.

        Parameters
        ----------
        evidence, targets, coverage
            As for `BayesianNetworkEstimator.predict_interval`.

        Raises
        ------
        ValueError
            Always. The message names the estimators that quantify uncertainty.
        """
        raise make_no_posterior_error(self)

    def sample_networks(
        self, n_networks: int, *, random_state: Seed = None
    ) -> list[Any]:
        """Raise `ValueError`: this model has no posterior over its parameters.

        Parameters
        ----------
        n_networks, random_state
            As for `BayesianNetworkEstimator.sample_networks`.

        Raises
        ------
        ValueError
            Always. The message names the estimators that quantify uncertainty.
        """
        raise make_no_posterior_error(self)

    def match_input_columns(self, filled: pd.DataFrame, evidence: Any) -> pd.DataFrame:
        """Restore the numeric dtypes and context columns of `evidence` in `filled`.

        :meta private:
        """
        for name, column in self.reader_.read_frame(evidence).items():
            if name not in self.states_:
                filled[name] = column.item() if is_row(evidence) else column.array
            elif name in self.schema_.measurements:
                # Conversion to float64 would round large integers.
                if column.dtype.kind in "iu" and not column.hasnans:
                    filled[name] = column.item() if is_row(evidence) else column.array
            elif is_numeric_dtype(column) and is_numeric_dtype(
                filled[name].cat.categories
            ):
                filled[name] = np.asarray(filled[name])
        return filled[[name for name in self.columns_ if name in filled]]

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "states_")

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Fall back to the CPU if the pickled model's GPU is unavailable."""
        super().__setstate__(state)
        if self.__sklearn_is_fitted__():
            self.device = resolve_device(self.device)

    def _finish_loading(self) -> None:
        schema, context = self.schema_, self.context_model_
        self.states_, self.device = (
            copy.deepcopy(schema.states),
            resolve_device(self.device),
        )
        columns = {*schema.names, *context.transformers}
        check_loaded(
            set(self.columns_) == columns,
            f"columns_ must be the variables and context columns, "
            f"{format_items(columns)}; got {format_items(self.columns_)}.",
        )
        check_loaded(
            isinstance(self.dag_is_given_, bool),
            f"dag_is_given_ must be a bool; got {self.dag_is_given_!r}.",
        )
        read_graph(self.dag_, schema.names)
        context.check_shapes(schema.sizes)

    def _check_fitted(self) -> None:
        # check_is_fitted rebuilds the tags, which is slow relative to one query.
        if not self.__sklearn_is_fitted__():
            raise NotFittedError(
                f"This {type(self).__name__} instance is not fitted yet. Call 'fit'."
            )

    def _check_options(self) -> None:
        check_option("handle_unknown", self.handle_unknown, ("error", "ignore"))
        check_option("on_impossible", self.on_impossible, ("error", "nan", "marginal"))
        if resolve_device(self.device) != self.device:
            raise ValueError(f"device={self.device!r} is not available; use 'cpu'.")
        try:
            torch.empty(0, dtype=torch.float64, device=self.device)
        except (AssertionError, ImportError, RuntimeError, TypeError) as error:
            raise ValueError(
                f"device={self.device!r} cannot hold float64 tensors, which inference "
                "needs; use 'cpu' or 'cuda'."
            ) from error

    def _set_schema(self, schema: Schema) -> None:
        """Set the variables, and reset the context."""
        self.schema_, self.columns_ = schema, list(schema.names)
        self.context_model_ = Context()
        self.states_ = {name: list(labels) for name, labels in schema.states.items()}

    def _list_given_graphs(self, dag: Any) -> list[nx.DiGraph]:
        """Return the graphs that are known before the rows are read."""
        return [dag] if isinstance(dag, nx.DiGraph) else []

    def _resolve_graph(self, dag: Any, table: EncodedTable | None = None) -> Graph:
        """Set `dag_` to a given graph or a search's result; None gives no edges."""
        self.__dict__.pop("search_", None)
        self.dag_is_given_ = not (dag is None or isinstance(dag, BaseEstimator))
        if isinstance(dag, BaseEstimator) and table:
            self.search_ = fit_search(dag, table)
            dag = self.search_.dag_
        graph = read_graph(() if dag is None else dag, self.schema_.names)
        self.dag_: nx.DiGraph = graph.to_networkx(self.schema_.names)
        return graph

    def _list_discrete_variables(self) -> list[int]:
        schema = self.schema_
        return [v for v in range(len(schema.names)) if v not in schema.continuous]

    def _select_continuous(self, targets: Any) -> dict[int, BinnedVariable]:
        """Return the continuous variables `targets`, or all of them for None."""
        schema = self.schema_
        indices = (
            sorted(schema.continuous)
            if targets is None
            else self.reader_.get_target_indices(targets)
        )
        if not indices or not schema.continuous.keys() >= set(indices):
            raise ValueError(
                "targets must be among the continuous variables, "
                f"[{format_items(schema.measurements)}]; got {targets!r}. Use "
                "predict_proba for a discrete variable, or name it in measurements=."
            )
        return {v: schema.continuous[v] for v in indices}

    def _decode_values(
        self, v: int, numbers: Floats, evidence: Evidence | None = None
    ) -> Any:
        """Return the column of the continuous variable `v`, with any value of ``do=``.

        Given `evidence`, times that it lacks are rounded to the variable's resolution.
        """
        variable = self.schema_.continuous[v]
        if evidence is not None and variable.origin is not None:
            is_estimated = np.isnan(evidence.numbers.get(v, np.nan))
            rounded = variable.round_values(numbers, evidence.ranges.get(v))
            numbers = np.where(is_estimated, rounded, numbers)
        if v in self._intervention_values:
            numbers = np.where(np.isnan(numbers), np.nan, self._intervention_values[v])
        return self.schema_.decode_numbers(self.schema_.names[v], numbers)

    def _check_positivity(self, evidence: Evidence, targets: Sequence[int]) -> None:
        """Raise `ValueError` if an intervention depends on strata without rows."""

    def _raise_if_impossible(self, evidence: Evidence, rows: Mask) -> None:
        """Raise if `on_impossible` is "error" and `rows` marks any row."""
        if self.on_impossible == "error" and rows.any():
            raise self._make_impossible_error(
                evidence, rows, "set on_impossible to 'nan' or 'marginal'"
            )

    def _make_impossible_error(
        self, evidence: Evidence, rows: Mask, alternative: str
    ) -> ValueError:
        remedy = "Fit with a prior"
        if treatments := [self.schema_.names[v] for v in self._interventions]:
            remedy = (
                f"do= sets {format_items(treatments)}, so leave that out of the "
                "evidence. Otherwise fit with a prior"
            )
        return ImpossibleEvidenceError(
            "The evidence is impossible under this model in the rows with index "
            f"{evidence.format_rows(rows)}. {remedy}, or {alternative}."
        )


def make_no_posterior_error(model: BaseNetwork) -> ValueError:
    """Return the error for a model without a posterior over its parameters."""
    return ValueError(
        f"A {type(model).__name__} has no posterior to sample from: the uncertainty of "
        "its neural network's weights is not estimated. Use AveragedNetworks, or "
        "BayesianNetworkEstimator with a given graph."
    )


def fit_search(search: Any, table: EncodedTable) -> Any:
    """Fit a clone of `search` to `table`, keeping the table's bin edges."""
    # A subclass that overrides `fit` expects a DataFrame.
    X = table if type(search).fit is BaseSearch.fit else table.to_frame()
    return clone(search).fit(X, sample_weight=table.weights)


def resolve_device(device: str | torch.device) -> str | torch.device:
    """Return `device`, or the CPU if it is a GPU and CUDA is unavailable."""
    is_unavailable = str(device).startswith("cuda") and not torch.cuda.is_available()
    return "cpu" if is_unavailable else device
