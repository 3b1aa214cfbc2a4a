"""Bayesian model averaging over graphs."""

from collections.abc import Mapping, Sequence
from itertools import compress
from numbers import Integral
from typing import Any, ClassVar, Self, TypeAlias

import networkx as nx
import numpy as np
import pandas as pd
import torch
from scipy.special import log_softmax
from sklearn.base import BaseEstimator
from sklearn.utils import check_scalar
from tqdm import tqdm

from .._data.graphs import as_digraph, read_graph
from .._data.priors import PriorSettings, read_prior
from .._data.tables import EncodedTable
from .._inference.base import Inference
from .._inference.exact.engine import MEMORY_LIMIT, TIME_LIMIT
from .._inference.mixture import Mixture
from .._learning.counts import count_observed
from .._learning.shared_families import fit_shared_families
from .._model.graph import Graph
from .._model.random import make_numpy_generator
from .._model.serialization import (
    check_loaded,
    check_loaded_array,
    declare_fields,
    stored,
)
from .._model.types import Floats, Name, Seed
from ..structure import ScoreSearch
from ..structure._base import BaseSearch
from ..structure._marginal import compute_graph_score
from ..structure._posterior import sample_graph_posterior
from .bayesian_network import BayesianNetworkEstimator
from .learner import LearningResult
from .network import fit_search
from .tabular import TabularNetwork

#: Networks, the logarithms of their weights, and the probability of each edge.
_MixtureFit: TypeAlias = tuple[list[BayesianNetworkEstimator], Floats, Floats]


@stored("AveragedNetworks")
class AveragedNetworks(TabularNetwork):
    """Bayesian model averaging: a mixture of networks, weighted by their posteriors.

    A row's evidence also updates the weights, in favour of the networks under which it
    is more probable. Intervals include the uncertainty of the graph.

    Given a search, or nothing, it samples the posterior over all graphs by MCMC. Under
    the prior the variable order is uniform, and each edge consistent with it has odds
    of min(1, 8 / (n_variables - 1)). Given a list of graphs, it computes their exact
    posterior under a uniform prior.

    Parameters
    ----------
    dags : search, or list of graphs, optional
        A search initializes the sampler. Its `required`, `forbidden`, `tiers` and
        `max_parents` constrain every graph. A `ScoreSearch`, the default, also sets
        `edge_penalty`, `max_factor_size` and `patience`. In a list with other graphs,
        a search contributes the graph that it finds.
    dag : edge list, networkx.DiGraph, pgmpy DAG or search, optional
        One more graph or search.
    n_graphs : int, default=20
        The maximum number of sampled graphs that are kept for inference.
    prior : {"pooled", "k2", "bdeu"}, float or dict, default="pooled"
        As for `BayesianNetworkEstimator`. Its marginal likelihood weights the graphs.
        That of "k2" is used instead for a dict when graphs are sampled, and for
        "pooled" when they are listed.
    equivalent_sample_size : float, default=5
        The weight of the "bdeu" prior, in rows.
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
        As for `BayesianNetworkEstimator`.
    memory_limit : int, default=2**31
        The bytes that inference may use, for all the networks together.
    time_limit : float, default=10
        The seconds that one row may take in each network.
    device : str or torch.device, default="cpu"
        Where inference and sampling run.
    random_state : int, RandomState or Generator, optional
        Seeds the starts of EM, `sample` and the graph sampler. With None, the graph
        sampler has a fixed seed.
    verbose : bool, default=False
        Whether a progress bar counts the listed networks.

    Attributes
    ----------
    estimators_ : list of BayesianNetworkEstimator
        A fitted network for each distinct graph, in descending order of weight.
    weights_ : ndarray
        Their posterior probabilities.
    edge_probabilities_ : DataFrame
        The posterior probability of each edge, with a row for each parent and a column
        for each child. Add its transpose for that of an edge in either direction. It
        comes from all the sampled graphs, not just those that are kept.
    dag_ : networkx.DiGraph
        The maximum a posteriori (MAP) graph among those listed, or the search's result.
    search_ : estimator
        The fitted search, if graphs were sampled.
    states_ : dict
        Each variable's labels.

    Examples
    --------
    >>> from sknbn import AveragedNetworks
    >>> from sknbn.datasets import load_death_penalty
    >>> victim = [("Victim", "Defendant"), ("Victim", "Death")]
    >>> both = [*victim, ("Defendant", "Death")]
    >>> model = AveragedNetworks([victim, both]).fit(load_death_penalty())
    >>> round(float(model.edge_probabilities_.loc["Defendant", "Death"]), 2)
    0.04
    """

    _saved_attributes: ClassVar = declare_fields(
        "estimators_", "weights_", "log_weights_", "edge_probabilities_"
    )

    def __init__(
        self,
        dags: Any = None,
        *,
        dag: Any = None,
        n_graphs: int = 20,
        prior: Any = "pooled",
        equivalent_sample_size: float = 5,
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
        self.dags = dags
        self.dag = dag
        self.n_graphs = n_graphs
        self.prior = prior
        self.equivalent_sample_size = equivalent_sample_size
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
    def members_(self) -> tuple[Sequence[BayesianNetworkEstimator], Floats]:
        """`estimators_` and `weights_`.

        :meta private:
        """
        return self.estimators_, self.weights_

    def _list_sources(self, dag: Any) -> list[Any]:
        """List every graph and search that the user gave."""
        dags = [] if self.dags is None else self.dags
        dags = [dags] if isinstance(dags, BaseEstimator | nx.DiGraph) else list(dags)
        if any(
            isinstance(g, tuple) and any(isinstance(x, str) for x in g) for g in dags
        ):
            raise TypeError(
                "dags must be a list of graphs, but it contains an edge. Pass one "
                "graph as dags=[edges], or as dag=edges."
            )
        if self.dags is not None and not dags:
            raise ValueError("dags is empty. List some graphs, or pass None.")
        return (dags if dag is None else [*dags, dag]) or [ScoreSearch()]

    def _list_given_graphs(self, dag: Any) -> list[nx.DiGraph]:
        sources = self._list_sources(dag)
        return [as_digraph(g) for g in sources if not isinstance(g, BaseEstimator)]

    def _fit(self, table: EncodedTable, dag: Any) -> None:
        check_scalar(self.n_graphs, "n_graphs", Integral, min_val=1)
        sources, names = self._list_sources(dag), table.schema.names
        # The edge directions that a search chose need not be causal.
        self.dag_is_given_ = not any(isinstance(s, BaseEstimator) for s in sources)
        self.__dict__.pop("search_", None)
        if len(sources) == 1 and isinstance(sources[0], BaseSearch):
            self.search_ = fit_search(sources[0], table)
            members, log_weights, edges = self._fit_sampled_graphs(table)
        else:
            dags = [
                fit_search(s, table).dag_ if isinstance(s, BaseEstimator) else s
                for s in sources
            ]
            graphs = dict.fromkeys(read_graph(dag, names) for dag in dags)
            members, log_weights, edges = self._fit_listed_graphs(table, list(graphs))

        order = np.argsort(-log_weights, kind="stable")
        self.log_weights_ = log_weights[order]
        self.weights_ = np.exp(self.log_weights_)
        self.estimators_ = [members[i] for i in order]
        best = getattr(self, "search_", self.estimators_[0])
        self.dag_ = read_graph(best.dag_, names).to_networkx(names)
        index = pd.Index(names, tupleize_cols=False)
        self.edge_probabilities_ = pd.DataFrame(
            edges.clip(max=1), index.rename("parent"), index.rename("child")
        )

    def _fit_listed_graphs(
        self, table: EncodedTable, graphs: Sequence[Graph]
    ) -> _MixtureFit:
        """Fit each graph, and weight it by its marginal likelihood."""
        prior = "k2" if self.prior == "pooled" else self.prior
        merged, names = table.merge_duplicates(), table.schema.names
        scores, members = [], []
        for graph in tqdm(graphs, unit="network", disable=not self.verbose):
            scores.append(
                compute_graph_score(merged, graph, prior, self.equivalent_sample_size)
            )
            edges = list(graph.to_networkx(names).edges)
            member = BayesianNetworkEstimator(edges, **self._get_member_params())
            members.append(
                member.fit_encoded(
                    table,
                    edges,
                    dag_is_given=self.dag_is_given_,
                    em_method="exact",
                )
            )
        log_weights, probabilities = log_softmax(scores), np.zeros([len(names)] * 2)
        for graph, weight in zip(graphs, np.exp(log_weights), strict=True):
            for edge in graph.edges:
                probabilities[edge] += weight
        return members, log_weights, probabilities

    def _fit_sampled_graphs(self, table: EncodedTable) -> _MixtureFit:
        """Sample graphs, starting from the fitted search's, and fit their families."""
        seed = 0 if self.random_state is None else self.random_state
        schema, sample_size = table.schema, self.equivalent_sample_size
        graphs, weights, edges, imputations = sample_graph_posterior(
            self.search_,
            table,
            self.prior,
            sample_size,
            self.n_graphs,
            make_numpy_generator(seed),
        )
        priors = [
            read_prior(self.prior, schema, graph, sample_size) for graph in graphs
        ]
        settings, params = (
            PriorSettings(self.prior, sample_size),
            self._get_member_params(),
        )
        (n_observed,) = count_observed(table)
        latent = list(compress(schema.names, n_observed == 0))
        members = [
            BayesianNetworkEstimator.from_result(
                schema,
                LearningResult(estimate, settings, latent),
                params,
                dag_is_given=False,
            )
            for estimate in fit_shared_families(
                table, imputations, graphs, weights, priors
            )
        ]
        return members, np.log(weights), edges

    def _get_member_params(self) -> dict[str, Any]:
        names = "prior", "equivalent_sample_size", "memory_limit", "time_limit"
        return {
            name: getattr(self, name) for name in (*names, "device", "random_state")
        }

    def _intervene(self, states: Mapping[int, int]) -> Self:
        members = [member._intervene(states) for member in self.estimators_]
        return self._copy_with(estimators_=members)

    def _includes_structure_uncertainty(self) -> bool:
        return self.dag_is_given_ or hasattr(self, "search_")

    def _make_inference(self) -> Inference:
        policy, n_members = self.policy_, len(self.estimators_)
        members = [policy.make_exact(m.network_, n_members) for m in self.estimators_]
        return Mixture(members, self.log_weights_)

    def _finish_loading(self) -> None:
        super()._finish_loading()
        check_loaded_array(self.log_weights_, [len(self.estimators_)], "log_weights_")
        check_loaded_array(self.weights_, [len(self.estimators_)], "weights_", 0)
        total = np.exp(self.log_weights_.clip(max=1)).sum()
        check_loaded(np.isclose(total, 1), f"The weights must sum to 1; got {total}.")
        edges, shape = self.edge_probabilities_.to_numpy(), [len(self.states_)] * 2
        check_loaded_array(edges, shape, "edge_probabilities_", 0)
        check_loaded(
            all(member.states_ == self.states_ for member in self.estimators_),
            "Each of estimators_ must have the same states_ as the mixture.",
        )
