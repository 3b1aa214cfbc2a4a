"""Conversion to and from pgmpy, which is imported lazily because it loads slowly."""

from typing import Any

import networkx as nx
import numpy as np

from .._data.builder import FILE_TOLERANCE, NetworkBuilder
from .._data.schema import Schema
from .._distributions.network import Network


def from_pgmpy(model: Any) -> tuple[Schema, Network]:
    """Return the states and CPTs of a pgmpy network."""
    from pgmpy.models import DiscreteBayesianNetwork

    if not isinstance(model, DiscreteBayesianNetwork) or not len(model):
        raise TypeError(
            f"Expected a pgmpy DiscreteBayesianNetwork with nodes; got {model!r}."
        )
    model.check_model()
    builder = NetworkBuilder(FILE_TOLERANCE)
    cpds = {cpd.variable: cpd for cpd in model.get_cpds()}
    for name in model:
        builder.add_variable(name, cpds[name].state_names[name])
    for name, cpd in cpds.items():
        builder.add_table(
            name, cpd.variables[1:], np.asarray(cpd.get_values(), np.float64).T
        )
    return builder.build()


def to_pgmpy(schema: Schema, network: Network) -> Any:
    """Build a pgmpy network."""
    from pgmpy.factors.discrete import TabularCPD
    from pgmpy.models import DiscreteBayesianNetwork

    graph, model = network.graph.to_networkx(schema.names), DiscreteBayesianNetwork()
    # pgmpy's XDSL writer needs a topological order. An existing one is preserved.
    model.add_nodes_from(nx.lexicographical_topological_sort(graph, schema.get_index))
    model.add_edges_from(graph.edges)
    for v, name in enumerate(schema.names):
        parents = [schema.names[p] for p in network.graph.parents[v]]
        cpd = TabularCPD(
            name,
            schema.sizes[v],
            network.tables[v].T.copy(),
            evidence=parents,
            evidence_card=[len(schema.states[parent]) for parent in parents],
            state_names={n: list(schema.states[n]) for n in (name, *parents)},
        )
        model.add_cpds(cpd)
    return model
