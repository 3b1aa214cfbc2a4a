"""The Bayesian network estimator."""

import copy
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from numbers import Integral, Real
from os import PathLike
from typing import Any, ClassVar, Self

import networkx as nx
import numpy as np
import pandas as pd
import torch
from sklearn.base import BaseEstimator
from sklearn.frozen import FrozenEstimator
from sklearn.utils import check_scalar

from .._data.batch_weights import (
    WeightTotals,
    accumulate_weights,
    sum_fractional_weights,
)
from .._data.distributions import (
    LazyTables,
    ReadOnlyDict,
    label_distributions,
)
from .._data.families import (
    convert_prior_families,
    has_regressions,
    read_families,
)
from .._data.graphs import as_digraph, check_not_sliced, read_graph
from .._data.prior_network import (
    add_prior_variables,
    check_prior_columns,
    declare_prior_states,
    decode_for_prior,
    read_pseudocount_states,
    resolve_prior_graph,
    restore_prior_bins,
)
from .._data.priors import PriorSettings
from .._data.schema import Schema
from .._data.tables import EncodedTable, as_frame, check_not_dask, is_dask, read_weights
from .._data.user_tables import read_tables
from .._distributions.hybrid import HybridNetwork
from .._distributions.network import Network
from .._inference.base import Inference
from .._inference.batched import BatchedNetworks
from .._inference.exact.engine import MEMORY_LIMIT, TIME_LIMIT
from .._inference.hybrid.draws import HybridDraws
from .._inference.policy import InferencePolicy
from .._io import formats, pgmpy_models
from .._learning.em import MAX_ITER, N_INIT, TOL
from .._learning.estimate import ParameterEstimate
from .._learning.hybrid import HybridEstimate
from .._model.evidence import Evidence
from .._model.graph import Graph
from .._model.messages import check_option
from .._model.records import Rows
from .._model.serialization import check_loaded, declare_fields, stored
from .._model.types import Floats, Name, Seed
from ..structure import ScoreSearch
from ..structure._options import read_sample_size
from .discretization import RegressionNodesError, discretize_network
from .learner import Learner, LearningResult
from .positivity import check_within_training_range
from .tabular import TabularNetwork


@stored("BayesianNetworkEstimator")
class BayesianNetworkEstimator(TabularNetwork):
    """A Bayesian network with batched inference, which is exact by default.

    Parameters
    ----------
    dag : edge list, networkx.DiGraph, pgmpy DAG or search, optional
        The graph; by default it is learned. A column that it does not name is a node
        without edges.
    prior : {"pooled", "k2", "bdeu", "mle"}, float, dict or network, default="pooled"
        The prior over the parameters.

        - "pooled": a hierarchical prior. A rare parent configuration is shrunk towards
          similar ones, and a bin or an ordinal state towards its neighbours.
        - "k2", "mle" or a number: a pseudocount of 1, 0 or that number in every cell.
        - "bdeu": `equivalent_sample_size` spread evenly over each CPT.
        - dict: Dirichlet pseudocounts by variable, each a number, one for each state,
          or a table laid out like `cpts_`. A variable that is left out gets 1.
        - network: a fitted `BayesianNetworkEstimator` to update, weighted by
          `equivalent_sample_size`. It gives the graph, the states and the distribution
          families. Its variables that X lacks are latent.
    equivalent_sample_size : float or "auto", default="auto"
        The weight of a prior network, or of the "bdeu" prior, in rows. "auto" is 5 for
        "bdeu". For a network it gives every row of every CPT one weight, which is
        learned from how well the network predicts X.
    distributions : dict or {"regression", "additive", "linear"}, optional
        The family of some variables' conditional distributions. By default each is a
        CPT, and continuous variables are binned.

        - "table": a CPT.
        - "noisy_max": its size is linear in the number of parents. It needs two states,
          numbers or an ordered categorical; with two it is a noisy-OR.
        - "linear", "additive" or "regression": a regression node, which may be up to
          linear, smooth or interacting. Then no variable is binned: continuous
          variables, their children and variables with too large a CPT are regression
          nodes too, of the family that a string names or else "regression". Inference
          over their missing values uses Monte Carlo where it has no closed form.
    inference : {"exact", "approximate"}, default="exact"
        "exact" raises `IntractableError` beyond `time_limit` and `memory_limit`.
        "approximate" is still exact if that takes up to about a second a row.
        Otherwise it runs loopy belief propagation and a particle filter, until no
        probability is likely to be off by 0.1. It also lets EM be stochastic where
        exact EM would be slow. It may be set after `fit`.
    max_particles : int, optional
        The number of particles at which approximate inference stops, and names the row
        in a `ConvergenceWarning`. By default, as many as take a second or two.
    max_iter : int, default=2000
        The maximum number of EM steps from one start. EM runs only for missing values
        and for noisy-MAX distributions.
    tol : float, default=1e-6
        EM stops when no expected count changes by more than this fraction of the rows.
    n_init : int, default=5
        The number of random starts of EM, when there is a latent variable.
    measurements : list of names, optional
        Numeric columns to treat as continuous variables, however few values they have.
        An undeclared numeric column with over 20 distinct values is one without this.
    context : dict, optional
        Columns that are evidence but not variables, such as notes or images, each with
        the scikit-learn transformer that turns it into features. A value may be
        missing. Grid searches reach a transformer as ``context__<column>``.
    handle_unknown : {"error", "ignore"}, default="error"
        Whether an unknown label in the evidence raises, or is read as missing.
    on_impossible : {"error", "nan", "marginal"}, default="error"
        What a row of impossible evidence gives: an error, NaN, or the marginals
        without evidence. Only parameters of 0 make evidence impossible.
    memory_limit : int, default=2**31
        The bytes that inference may use, on its device. Rows are chunked to fit,
        and a row that is too large by itself is solved by cutset conditioning.
    time_limit : float, default=10
        The seconds that one row may take, as predicted for one core. A costlier
        query raises `IntractableError` at once.
    device : str or torch.device, default="cpu"
        Where inference and sampling run.
    random_state : int, RandomState or Generator, optional
        Seeds EM and `sample`, and approximate inference if it is an int.
    verbose : bool, default=False
        Whether the default search and EM show progress bars.

    Attributes
    ----------
    states_ : dict
        Each variable's labels.
    dag_ : networkx.DiGraph
        The graph, with every variable as a node.
    search_ : estimator
        The fitted search, if the graph was learned.
    hidden_ : list
        The latent variables: those that neither X nor a prior network observed.

    See Also
    --------
    NeuralBNUnderstudy : The same interface, and usually more accurate on real data.

    Examples
    --------
    >>> from sknbn import BayesianNetworkEstimator
    >>> from sknbn.datasets import load_titanic
    >>> dag = [("Class", "Survived"), ("Sex", "Survived")]
    >>> model = BayesianNetworkEstimator(dag, prior="k2").fit(load_titanic())
    >>> model.query("Survived", {"Class": "1st", "Sex": "Female"}).round(3)
    Survived
    No     0.034
    Yes    0.966
    Name: probability, dtype: float64
    """

    _saved_attributes: ClassVar = declare_fields(
        "estimate_", "prior_", "hidden_", "weight_totals_"
    )
    __metadata_request__partial_fit: ClassVar = {"dag": True}

    estimate_: ParameterEstimate | HybridEstimate
    #: None if the network was given.
    prior_: PriorSettings | None
    hidden_: list[Name]
    #: As `accumulate_weights` returns them.
    weight_totals_: WeightTotals | None

    def __init__(
        self,
        dag: Any = None,
        *,
        prior: Any = "pooled",
        equivalent_sample_size: float | str = "auto",
        distributions: Mapping[Name, str] | str | None = None,
        inference: str = "exact",
        max_particles: int | None = None,
        max_iter: int = MAX_ITER,
        tol: float = TOL,
        n_init: int = N_INIT,
        measurements: Any = None,
        context: Mapping[Name, Any] | None = None,
        handle_unknown: str = "error",
        on_impossible: str = "error",
        memory_limit: int = MEMORY_LIMIT,
        time_limit: float = TIME_LIMIT,
        device: str | torch.device = "cpu",
        random_state: Seed = None,
        verbose: bool = False,
    ) -> None:
        self.dag = dag
        self.prior = prior
        self.equivalent_sample_size = equivalent_sample_size
        self.distributions = distributions
        self.inference = inference
        self.max_particles = max_particles
        self.max_iter = max_iter
        self.tol = tol
        self.n_init = n_init
        self.measurements = measurements
        self.context = context
        self.handle_unknown = handle_unknown
        self.on_impossible = on_impossible
        self.memory_limit = memory_limit
        self.time_limit = time_limit
        self.device = device
        self.random_state = random_state
        self.verbose = verbose

    @property
    def distributions_(self) -> dict[Name, Any]:
        """Each variable's conditional distribution, with `parameters` as a DataFrame.

        A value is a :class:`~sknbn.tables.CPT`, a :class:`~sknbn.tables.NoisyMax` or a
        :class:`~sknbn.tables.Regression`.
        """
        self._check_fitted()
        return ReadOnlyDict(label_distributions(self.schema_, self.estimate_.network))

    @property
    def cpts_(self) -> dict[Name, pd.DataFrame]:
        """Each variable's conditional probability table (CPT), whose rows sum to 1.

        These are copies, made at each access, so keep the dict to read many. To edit a
        network, pass its changed tables to `from_tables`. A noisy-MAX is expanded when
        it is read, which raises `IntractableError` beyond 2**25 cells. A network
        with regression nodes has CPTs only after `discretize`.
        """
        self._check_fitted()
        return LazyTables(label_distributions(self.schema_, self.network_))

    @property
    def n_iter_(self) -> int:
        """The number of EM steps, at most `max_iter`; 1 without exact EM."""
        if self.estimate_.n_iter is None:
            raise AttributeError("n_iter_ needs a network that was fitted to rows.")
        return self.estimate_.n_iter

    @property
    def expert_weight_(self) -> float:
        """The learned weight of each row of a prior network's CPTs, in rows."""
        if self.prior_ is None or self.prior_.learned_weight is None:
            raise AttributeError(
                "expert_weight_ needs prior=network and equivalent_sample_size='auto'."
            )
        return self.prior_.learned_weight

    @property
    def policy_(self) -> InferencePolicy:
        """The inference options.

        :meta private:
        """
        seed = self.random_state if isinstance(self.random_state, Integral) else 0
        return self._make_policy(
            allows_approximation=self.inference == "approximate",
            seed=int(seed),
            max_particles=self.max_particles,
        )

    @property
    def network_(self) -> Network:
        """The fitted network, on codes; it raises if there are regression nodes.

        :meta private:
        """
        if isinstance(self.estimate_, HybridEstimate):
            raise RegressionNodesError(
                "This needs a network of CPTs, but the model has regression nodes. Use "
                "model.discretize(), which approximates them, or fit without them."
            )
        return self.estimate_.network

    @property
    def members_(self) -> tuple[Sequence[Self], Floats]:
        """``[self]``, with weight 1.

        :meta private:
        """
        return [self], np.ones(1)

    @property
    def support_(self) -> list[Floats] | None:
        """The complete-case counts, with a prior network's; None if any are unknown.

        :meta private:
        """
        support = self.estimate_.count_support()
        if support is None or self.prior_ is None:
            return support
        return self.prior_.add_support(self.schema_, support)

    def fit(
        self, X: Any, y: None = None, dag: Any = None, sample_weight: Any = None
    ) -> Self:
        """Learn the parameters, and the graph unless it is given.

        Parameters
        ----------
        X : DataFrame, Dask DataFrame or array-like of shape (n_rows, n_variables)
            Each column is a variable, and may have missing values. The rows of a Dask
            DataFrame are counted on its workers, and need a given graph.
        y : None
            Ignored.
        dag : edge list, graph or search, optional
            Overrides the constructor's `dag`.
        sample_weight : array-like of shape (n_rows,), optional
            Frequency weights: the number of rows that each row represents. With a Dask
            DataFrame, a Dask Series with the same partitions.

        Returns
        -------
        self
        """
        check_not_sliced(dag, X)
        dag = self.dag if dag is None else dag
        prior_network = self._get_prior_estimator()
        if has_regressions(self.distributions) and (
            prior_network or self.context or is_dask(X)
        ):
            raise ValueError(
                f"distributions={self.distributions!r} has regression nodes, which "
                "support neither a prior network, context nor a Dask DataFrame."
            )
        if prior_network and not is_dask(X):
            X = as_frame(X, prior_network.schema_.names, "the prior network")
        rows, graph = self._align_with_prior(X, dag)
        with self._rollback_on_error():
            if is_dask(X):
                self._fit_partitions(rows, graph, sample_weight)
            else:
                super().fit(rows, y, graph, sample_weight)
            if sample_weight is not None:
                self.weight_totals_ = _compute_weight_totals(sample_weight)
            if prior_network:
                self.schema_ = restore_prior_bins(self.schema_, prior_network.schema_)
                columns = [*X.columns, *prior_network.schema_.names]
                self.columns_ = list(dict.fromkeys(columns))
                self.dag_is_given_ = dag is not None or prior_network.dag_is_given_
        return self

    def partial_fit(
        self, X: Any, y: None = None, dag: Any = None, sample_weight: Any = None
    ) -> Self:
        """Learn from one more batch of rows, which may have new states.

        For complete rows and CPTs the result equals one `fit` on all the batches.
        Otherwise EM is incremental: each batch's expected counts are computed once.
        The first batch fixes the graph, the prior, the distribution families and the
        bin edges; later calls to `set_params` do not change them.

        Parameters
        ----------
        X : DataFrame or array-like of shape (n_rows, n_variables)
            The batch.
        y : None
            Ignored.
        dag : edge list, graph or search, optional
            Later batches may repeat the first batch's.
        sample_weight : array-like of shape (n_rows,), optional
            Frequency weights, on the same scale for all batches.

        Returns
        -------
        self
        """
        check_not_dask(X)
        if not self.__sklearn_is_fitted__():
            return self.fit(X, dag=dag, sample_weight=sample_weight)
        prior, columns = self._check_can_update(dag), self.columns_
        frame = as_frame(X, columns, type(self).__name__)
        if prior.expert:
            prior_schema = self.schema_.select(prior.expert.schema.names)
            frame = declare_prior_states(frame, prior_schema, is_binding=True)
        table = EncodedTable.read(frame, sample_weight, self.schema_)
        totals, previous_scale, batch_scale = accumulate_weights(
            self.weight_totals_, read_weights(sample_weight, len(frame))
        )
        table = replace(table, weights=batch_scale * table.weights)
        previous = LearningResult(self.estimate_, prior, self.hidden_)
        result = self._make_learner().update(
            table, previous, self.schema_, previous_scale
        )
        self._set_schema(table.schema)
        self._store_result(result)
        self.columns_, self.weight_totals_ = columns, totals
        return self

    @classmethod
    def from_tables(cls, tables: Mapping[Any, Any], **params: Any) -> Self:
        """Return a fitted estimator with given CPTs, whose parents define the graph.

        Parameters
        ----------
        tables : dict
            Each variable's conditional probability table (CPT), in one of these forms.

            - A DataFrame as in `cpts_`. Its columns are the states, and its index is
              named after the parents.
            - A result of :mod:`sknbn.tables`, or a value of `distributions_`.
            - ``{state: probability}``, for a variable without parents.
            - ``{parent: {label: row}}`` or ``{(parent, parent): {(label, label):
              row}}``, where each row is such a dict. The key ``...`` stands for all
              the rows that are not listed.
        **params
            Passed to the constructor.

        Returns
        -------
        BayesianNetworkEstimator

        Examples
        --------
        >>> from sknbn import BayesianNetworkEstimator
        >>> tables = {
        ...     "flu": {"yes": 0.1, "no": 0.9},
        ...     "test": {
        ...         "flu": {"yes": {"+": 0.9, "-": 0.1}, "no": {"+": 0.2, "-": 0.8}}
        ...     },
        ... }
        >>> model = BayesianNetworkEstimator.from_tables(tables)
        >>> model.query("flu", {"test": "+"}).round(3).to_dict()
        {'yes': 0.333, 'no': 0.667}
        """
        return cls.from_network(*read_tables(tables), **params)

    @classmethod
    def from_pgmpy(cls, network: Any, **params: Any) -> Self:
        """Return a fitted estimator with the CPTs of a pgmpy network.

        Parameters
        ----------
        network : pgmpy.models.DiscreteBayesianNetwork
            With a `TabularCPD` for every node.
        **params
            Passed to the constructor.

        Returns
        -------
        BayesianNetworkEstimator
        """
        return cls.from_network(*pgmpy_models.from_pgmpy(network), **params)

    def discretize(self) -> Self:
        """Return a network of CPTs over the bins, for export and for exact inference.

        The CPTs of regression nodes are fitted to 131,072 samples. If one would have
        more cells than that, a structure search keeps a subset of the edges into
        regression nodes. A model without regression nodes is returned as it is.

        Returns
        -------
        BayesianNetworkEstimator

        Examples
        --------
        >>> from sknbn import BayesianNetworkEstimator
        >>> from sknbn.tables import linear_gaussian
        >>> tables = {"x": linear_gaussian(), "y": linear_gaussian({"x": 1})}
        >>> BayesianNetworkEstimator.from_tables(tables).discretize().cpts_["y"].shape
        (16, 16)
        """
        self._check_fitted()
        if not isinstance(self.estimate_, HybridEstimate):
            return self
        network = discretize_network(self.schema_, self.estimate_.network)
        params = self.get_params(deep=False) | {"distributions": None}
        del params["dag"]
        # A graph that has lost edges is no longer the user's causal graph.
        is_given = self.dag_is_given_ and network.graph == self.estimate_.network.graph
        result = LearningResult(ParameterEstimate(network))
        return self.from_result(self.schema_, result, params, is_given)

    def to_pgmpy(self) -> Any:
        """Return the network as a pgmpy model, after `discretize`.

        Returns
        -------
        pgmpy.models.DiscreteBayesianNetwork
        """
        self._check_fitted()
        return pgmpy_models.to_pgmpy(self.schema_, self.discretize().network_)

    @classmethod
    def read(
        cls,
        path: str | PathLike[str],
        *,
        encoding: str = "utf-8",
        max_bytes: int = formats.MAX_BYTES,
        **params: Any,
    ) -> Self:
        """Read a fitted estimator from a BIF, NET, XDSL or XMLBIF file.

        Parameters
        ----------
        path : path
            Ending in .bif, .net, .xdsl, .xmlbif, .bifxml or .xml, and then .gz if it is
            compressed.
        encoding : str, default="utf-8"
            Of a BIF or NET file. XML declares its own.
        max_bytes : int, default=2**26
            The maximum size of the decompressed file, and also of its CPTs.
        **params
            Passed to the constructor.

        Returns
        -------
        BayesianNetworkEstimator
        """
        return cls.from_network(*formats.read(path, encoding, max_bytes), **params)

    def write(self, path: str | PathLike[str]) -> None:
        """Write the network for other programs, with names and labels as text.

        Probabilities keep full precision. A name or label that the format cannot
        represent raises `ValueError`; XMLBIF represents nearly all. Regression nodes
        are written as `discretize` approximates them.

        Parameters
        ----------
        path : path
            Ending in .bif, .net, .xdsl or, for XMLBIF, .xmlbif, .bifxml or .xml; and
            then .gz to compress it.
        """
        self._check_fitted()
        formats.write(self.schema_, self.discretize().network_, path)

    @classmethod
    def from_network(
        cls, schema: Schema, network: Network | HybridNetwork, **params: Any
    ) -> Self:
        """Return a fitted estimator for a network on codes.

        :meta private:
        """
        result = LearningResult(_make_given_estimate(network))
        return cls.from_result(schema, result, params, dag_is_given=True)

    @classmethod
    def from_result(
        cls,
        schema: Schema,
        result: LearningResult,
        params: Mapping[str, Any],
        dag_is_given: bool,
    ) -> Self:
        """Return a fitted estimator with constructor `params`, for a result on codes.

        :meta private:
        """
        edges = result.estimate.network.graph.to_networkx(schema.names).edges
        model = cls(list(edges), **params)
        model._adopt_result(schema, result, dag_is_given)
        return model

    def fit_encoded(
        self,
        table: EncodedTable,
        dag: Any,
        *,
        dag_is_given: bool,
        em_method: str = "auto",
    ) -> Self:
        """Fit a graph to rows that another estimator has encoded.

        `dag_is_given` says whether the user gave the graph. `em_method` is "exact",
        "stochastic", or "auto" to let the inference policy choose.

        :meta private:
        """
        self._check_options()
        with self._rollback_on_error():
            prior_network = self._get_prior_estimator()
            if prior_network or isinstance(self.prior, Mapping):  # it may add states
                prior_schema = prior_network.schema_ if prior_network else table.schema
                frame = decode_for_prior(
                    table, prior_schema.binned if prior_network else ()
                )
                frame, dag = self._align_with_prior(frame, dag)
                aligned = EncodedTable.read(frame, table.weights)
                schema = restore_prior_bins(aligned.schema, table.schema)
                table = replace(
                    aligned, schema=restore_prior_bins(schema, prior_schema)
                )
            self._set_schema(table.schema)
            graph = self._resolve_graph(dag)
            self.dag_is_given_ = dag_is_given
            self._fit_parameters(table, graph, em_method)
        return self

    def sample_posterior(
        self,
        policy: InferencePolicy,
        n_cached: int,
        batch_sizes: Sequence[int],
        rng: np.random.Generator,
    ) -> Iterator[BatchedNetworks | HybridDraws]:
        """Yield batches of networks from the posterior given the graph.

        `n_cached` batches share the memory for cached passes of exact inference.

        :meta private:
        """
        if self.prior_ is None or not batch_sizes:
            return
        if isinstance(estimate := self.estimate_, HybridEstimate):
            prior = self.prior_.make_prior(self.schema_, estimate.count_based.network)
            for n in batch_sizes:
                networks = list(estimate.sample_networks(prior, n, rng))
                yield HybridDraws(networks, policy.make_inference)
            return
        exact = policy.make_exact(estimate.network, n_cached)
        counts = estimate.get_observed_counts()
        prior = self.prior_.make_prior(self.schema_, self.network_, counts)
        yield from estimate.sample_posterior(prior, exact, batch_sizes, rng)

    def copy_with_network(
        self, network: Network | HybridNetwork, owner: TabularNetwork
    ) -> Self:
        """Return a copy with a sampled network, which reads evidence as `owner` does.

        :meta private:
        """
        return self._copy_with(
            estimate_=_make_given_estimate(network),
            prior_=None,
            hidden_=[],
            columns_=owner.columns_,
            context_model_=owner.context_model_,
            context=owner.context,
            handle_unknown=owner.handle_unknown,
            on_impossible=owner.on_impossible,
        )

    def make_default_search(self) -> ScoreSearch:
        """Return the structure search that suits `distributions`.

        :meta private:
        """
        search = ScoreSearch(verbose=bool(self.verbose))
        if has_regressions(self.distributions):
            search.set_params(scoring="regression")
        return search

    def __sklearn_clone__(self) -> Self:
        """Return an unfitted clone, whose prior network stays fitted."""
        unfitted = super().__sklearn_clone__()
        if isinstance(self.prior, BayesianNetworkEstimator):
            unfitted.prior = copy.copy(self.prior)
        return unfitted

    def _fit(self, table: EncodedTable, dag: Any) -> None:
        read_families(self.distributions, table.schema)  # fail before a long search
        dag = self.make_default_search() if dag is None else dag
        graph = self._resolve_graph(dag, table)
        is_exact = self.inference == "exact"
        em_method = "exact" if is_exact and self.dag_is_given_ else "auto"
        if (
            self._fit_parameters(table, graph, em_method).used_stochastic_em
            and is_exact
        ):
            warnings.warn(
                "The learned graph is too dense for fast exact EM, so its parameters "
                "come from stochastic EM, which samples the missing values and ignores "
                "max_iter and tol. For exact EM, however long it takes, pass "
                "model.dag_ back as dag.",
                stacklevel=2,
            )

    def _fit_partitions(self, X: Any, dag: Any, sample_weight: Any) -> None:
        from .._data.partitions import Partitions

        self._check_options()
        if dag is None or isinstance(dag, BaseEstimator):
            raise ValueError(
                "A structure search needs its rows in memory, so a Dask DataFrame "
                "needs a given dag. Learn one from a sample, and pass it: "
                "dag=ScoreSearch().fit(X.sample(frac=0.01).compute()).dag_."
            )
        if self.context:
            raise ValueError(
                "Context is learned from rows in memory. Fit to a sample of the Dask "
                "DataFrame, or drop the context columns."
            )
        dag = as_digraph(dag)  # so that a cycle raises before the rows are read
        rows = Partitions.read(X, sample_weight, self.measurements, dag)
        self._set_schema(rows.schema)
        self._fit_parameters(rows, self._resolve_graph(dag), "exact")

    def _fit_parameters(
        self, rows: Rows, graph: Graph, em_method: str
    ) -> LearningResult:
        result = self._make_learner().fit(
            rows, self.schema_, graph, self._read_prior(), em_method, self.dag_is_given_
        )
        self._store_result(result)
        return result

    def _store_result(self, result: LearningResult) -> None:
        self.estimate_, self.prior_ = result.estimate, result.prior
        self.hidden_, self.weight_totals_ = list(result.latent), None

    def _adopt_result(
        self, schema: Schema, result: LearningResult, dag_is_given: bool
    ) -> None:
        self._check_options()
        self._set_schema(schema)
        self._resolve_graph(self.dag)
        self._store_result(result)
        self.dag_is_given_ = dag_is_given

    def _make_learner(self) -> Learner:
        return Learner(
            distributions=self.distributions,
            policy=self.policy_,
            random_state=self.random_state,
            max_iter=check_scalar(self.max_iter, "max_iter", Integral, min_val=1),
            tol=check_scalar(self.tol, "tol", Real, min_val=0),
            n_init=check_scalar(self.n_init, "n_init", Integral, min_val=1),
            verbose=self.verbose,
        )

    def _get_prior_estimator(self) -> "BayesianNetworkEstimator | None":
        """Return the parameter `prior` if it is a network."""
        is_frozen = isinstance(self.prior, FrozenEstimator)
        prior = self.prior.estimator if is_frozen else self.prior
        if not isinstance(prior, BaseEstimator):
            return None
        if not (
            isinstance(prior, BayesianNetworkEstimator) and hasattr(prior, "states_")
        ):
            raise ValueError(
                "A prior network must be a fitted BayesianNetworkEstimator; got "
                f"{prior!r:.80}. A parameter grid clones its values, so wrap each "
                "network there in sklearn.frozen.FrozenEstimator."
            )
        return prior

    def _read_prior(self) -> PriorSettings:
        """Return a snapshot of the prior, which later changes to it do not affect."""
        sample_size = None
        if isinstance(self.equivalent_sample_size, str):
            check_option(
                "equivalent_sample_size", self.equivalent_sample_size, ["auto"]
            )
        else:
            sample_size = read_sample_size(self.equivalent_sample_size)
        if (prior_network := self._get_prior_estimator()) is None:
            return PriorSettings(self.prior, sample_size)
        network, support = convert_prior_families(
            self.distributions,
            prior_network.schema_,
            prior_network.network_,
            prior_network.support_,
        )
        exact = self.policy_.make_exact(network)
        return PriorSettings.from_network(
            prior_network.schema_, exact, support, prior_network.hidden_, sample_size
        )

    def _align_with_prior(self, X: Any, dag: Any) -> tuple[Any, Any]:
        """Return the rows and the graph, with the prior's states and variables."""
        if prior_network := self._get_prior_estimator():
            graph = resolve_prior_graph(prior_network.dag_, dag)
            check_prior_columns(
                X.columns, prior_network.schema_, {*graph, *(self.context or ())}
            )
            return _map_frames(
                partial(add_prior_variables, prior=prior_network.schema_), X
            ), graph
        if isinstance(self.prior, Mapping) and (
            states := read_pseudocount_states(self.prior)
        ):
            X = _map_frames(
                partial(declare_prior_states, prior=states, is_binding=False), X
            )
        return X, dag

    def _check_can_update(self, dag: Any) -> PriorSettings:
        """Return the fitted prior, or raise if `partial_fit` cannot continue."""
        if self.prior_ is None:
            raise ValueError(
                "This network was given with parameters but no counts, so new rows "
                "cannot be weighed against them. Use it as a prior with a sample size: "
                "BayesianNetworkEstimator(prior=network, equivalent_sample_size=n_rows)"
                ".partial_fit(X)."
            )
        if self.context_model_.columns:
            raise ValueError(
                "Context is learned from all the rows at once, so partial_fit cannot "
                "add to it. Call fit on all the batches together."
            )
        is_graph = dag is not None and not isinstance(dag, BaseEstimator)
        if (
            is_graph
            and read_graph(dag, self.schema_.names) != self.estimate_.network.graph
        ):
            raise ValueError(
                "dag differs from the first batch's; call fit to change it."
            )
        return self.prior_

    def _check_options(self) -> None:
        super()._check_options()
        check_option("inference", self.inference, ("exact", "approximate"))
        if self.max_particles is not None:
            check_scalar(self.max_particles, "max_particles", Integral, min_val=1)

    @property
    def _fixed_values(self) -> Mapping[int, Any]:
        if not isinstance(self.estimate_, HybridEstimate):
            return self._interventions
        schema, numbers = self.schema_, self._intervention_values
        for v in self._interventions.keys() & schema.continuous.keys() - numbers.keys():
            raise ValueError(
                f"do[{schema.names[v]!r}] must be a number; got an interval."
            )
        return {**self._interventions, **numbers}

    def _intervene(self, states: Mapping[int, Any]) -> Self:
        estimate: Any = self.estimate_
        network = estimate.network.intervene(states)
        return self._copy_with(estimate_=replace(estimate, network=network))

    def _check_positivity(self, evidence: Evidence, targets: Sequence[int]) -> None:
        is_fitted_hybrid = isinstance(self.estimate_, HybridEstimate) and self.prior_
        if is_fitted_hybrid and not self._allows_extrapolation:
            check_within_training_range(self.schema_, self._intervention_values)
        super()._check_positivity(evidence, targets)

    def _list_given_graphs(self, dag: Any) -> list[nx.DiGraph]:
        # The bins of regression nodes only report, so no CPT limits their number.
        is_hybrid = has_regressions(self.distributions)
        return [] if is_hybrid else super()._list_given_graphs(dag)

    def _includes_structure_uncertainty(self) -> bool:
        return self.dag_is_given_

    def _make_inference(self) -> Inference:
        return self.policy_.make_inference(self.estimate_.network)

    def _finish_loading(self) -> None:
        super()._finish_loading()
        schema, network = self.schema_, self.estimate_.network
        check_loaded(
            network.sizes == schema.sizes,
            f"The network's sizes must be {schema.sizes}; got {network.sizes}.",
        )
        check_loaded(
            network.graph == read_graph(self.dag_, schema.names),
            "The network's graph must equal dag_.",
        )
        check_loaded(
            set(self.hidden_) <= set(schema.names),
            f"hidden_ must list variables; got {self.hidden_}.",
        )
        check_loaded(
            (self.prior_ is None) == (self.estimate_.counts is None),
            "prior_ must be present if and only if there are counts.",
        )


def _make_given_estimate(
    network: Network | HybridNetwork,
) -> ParameterEstimate | HybridEstimate:
    """Return the estimate of a network that has no counts."""
    if isinstance(network, Network):
        return ParameterEstimate(network)
    edgeless = Graph(((),) * len(network.graph))
    placeholders = Network.make_uniform(edgeless, network.sizes)
    return HybridEstimate(network, ParameterEstimate(placeholders))


def _compute_weight_totals(sample_weight: Any) -> WeightTotals | None:
    """Return the totals of validated weights; a Dask Series stays on its workers."""
    if not is_dask(sample_weight):
        return sum_fractional_weights(np.asarray(sample_weight, np.float64))
    from dask.base import compute

    total, n_rows = compute(sample_weight.sum(), (sample_weight > 0).sum())
    return sum_fractional_weights(np.empty(0), (float(total), int(n_rows)))


def _map_frames(function: Callable[[pd.DataFrame], pd.DataFrame], X: Any) -> Any:
    """Apply `function` to a DataFrame, or lazily to each partition of a Dask one."""
    if not is_dask(X):
        return function(as_frame(X))
    columns = function(pd.DataFrame(columns=X.columns))
    return X.map_partitions(function, meta=columns.astype(object))
