"""Approximates a network with regression nodes by CPTs over its bins."""

import math

import networkx as nx
import numpy as np

from .._data.graphs import read_graph
from .._data.priors import read_prior
from .._data.schema import Schema
from .._data.tables import EncodedTable
from .._distributions.base import ConditionalDistribution
from .._distributions.hybrid import HybridNetwork
from .._distributions.network import Network
from .._inference.hybrid.engine import HybridInference
from .._learning.em import ParameterEstimator
from .._model.configurations import get_table_shapes
from .._model.evidence import Evidence
from ..structure import ScoreSearch
from .network import fit_search

N_SAMPLES = 2**17


class RegressionNodesError(ValueError, AttributeError):
    """CPTs are needed. It is an `AttributeError` so that `dir` skips `cpts_`."""


def discretize_network(schema: Schema, network: HybridNetwork) -> Network:
    """Fit CPTs to samples of `network`, and keep its count-based distributions.

    If a CPT would have more cells than there are samples, a structure search selects a
    subset of the edges.
    """
    empty, rng = Evidence.make_empty(network.sizes), np.random.default_rng(0)
    codes = HybridInference(network).sample(empty, N_SAMPLES, rng)
    rows, graph = (
        EncodedTable.from_codes(schema, codes, np.ones(N_SAMPLES)),
        network.graph,
    )
    shapes = get_table_shapes(graph, network.sizes)
    if any(math.prod(shapes[v]) > N_SAMPLES for v in network.regressions):
        dag = graph.to_networkx(schema.names)
        kept = [
            (u, v)
            for u, v in dag.edges
            if schema.get_index(v) not in network.regressions
        ]
        search = ScoreSearch(required=kept, forbidden=list(nx.non_edges(dag)))
        graph = read_graph(fit_search(search, rows).dag_, schema.names)
    prior = read_prior("pooled", schema, graph, 0)
    template = Network.make_uniform(graph, network.sizes)
    fitted = ParameterEstimator(prior, random_state=0).fit(template, rows).network
    distributions = [
        d if isinstance(d, ConditionalDistribution) else fitted.distributions[v]
        for v, d in enumerate(network.distributions)
    ]
    return Network(graph, distributions)
