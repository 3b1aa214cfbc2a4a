"""Identification: expressing a causal effect in observational probabilities."""

import math
from dataclasses import dataclass
from typing import Any, Self

import networkx as nx
import numpy as np

from .._data.labels import match_label
from .._data.schema import Schema
from .._estimators.network import MAX_JOINT_STATES
from .._estimators.tabular import get_bayesian_network
from .._model.messages import format_items
from .._model.types import Floats, Name
from ._back_door import find_min_cost_adjustment_set
from ._front_door import find_mediators
from ._graph import check_treatment_and_outcome, copy_graph, find_ancestors, read_nodes


@dataclass(frozen=True)
class Estimand:
    """An adjustment formula, and the variables that it sums over.

    A stratum is one joint state of `variables`. A joint distribution has shape
    (..., strata, treatment states, outcome states).
    """

    #: "back door", "front door" or "no path".
    method: str
    variables: list[Name]
    #: The indices of `variables`, the treatment and the outcome.
    axes: list[int]
    shape: tuple[int, int, int]

    @classmethod
    def from_model(
        cls, model: Any, treatment: Name, outcome: Name, dag: Any, hidden: Any
    ) -> Self:
        """Identify the effect in `dag`, or in the model's graph if `dag` is None."""
        schema = model.schema_
        graph, latent = _read_causal_graph(model, dag, hidden, treatment, outcome)
        method, variables = _identify_effect(graph, treatment, outcome, latent, schema)
        axes = schema.get_indices([*variables, treatment, outcome])
        *sizes, x, y = (schema.sizes[v] for v in axes)
        if (n_terms := math.prod(sizes) * x * y) > MAX_JOINT_STATES:
            raise ValueError(
                f"Summing over {format_items(variables)} takes {n_terms:,} terms; the "
                f"limit is {MAX_JOINT_STATES:,}. Merge some of their states, or use "
                "do= on a BayesianNetworkEstimator of the causal graph, which does not "
                "enumerate strata."
            )
        if method != "no path" and dag is not None and model.dag_is_given_:
            _check_model_dependences(
                model.dag_, graph, method, variables, treatment, outcome
            )
        return cls(method, variables, axes, (math.prod(sizes), x, y))

    def compute_weights(self, joint: Floats) -> Floats:
        """Return the weight of each P(y | stratum, x'), shaped (..., x, strata, x').

        For back-door adjustment it is P(z) if x' = x, and otherwise 0. For front-door
        adjustment it is P(m | x) P(x'). Without a directed path it is P(x').
        """
        p_zx = joint.sum(-1)
        p_x = p_zx.sum(-2, keepdims=True)
        if self.method == "back door":
            return p_zx.sum(-1)[..., None, :, None] * np.eye(self.shape[1])[:, None]
        weights = p_zx / p_x if self.method == "front door" else np.ones_like(p_zx)
        return weights.swapaxes(-1, -2)[..., None] * p_x[..., None, :]

    def compute_effect(self, joint: Floats) -> Floats:
        """Return P(outcome | do(treatment)), shaped (..., x, y)."""
        weights, p_zx = self.compute_weights(joint), joint.sum(-1, keepdims=True)
        conditional = np.divide(joint, p_zx, out=np.zeros_like(joint), where=p_zx > 0)
        return np.einsum("...xzw,...zwy->...xy", weights, conditional)


def _read_causal_graph(
    model: Any, dag: Any, hidden: Any, treatment: Name, outcome: Name
) -> tuple[nx.DiGraph, set[Name]]:
    """Return the causal graph and the set of its latent nodes."""
    if dag is None and not model.dag_is_given_:
        raise ValueError(
            "causal_effect needs a causal graph, but dag is None and the model was not "
            "given one; the edges of a learned graph need not be causal. Pass a causal "
            "graph as dag. If you accept model.dag_ as causal, pass it back as dag."
        )
    graph, names = copy_graph(model.dag_ if dag is None else dag), list(model.states_)
    absent_from_dag = [name for name in (treatment, outcome) if name not in graph]
    graph.add_nodes_from(names)
    check_treatment_and_outcome(graph, treatment, outcome)
    latent = read_nodes(graph, "hidden", hidden)
    if network := get_bayesian_network(model):
        latent.update(network.members_[0][0].hidden_)
    if treatment in latent or outcome in latent:
        raise ValueError(
            f"The treatment {treatment!r} and the outcome {outcome!r} must both be "
            "observed. Remove them from hidden, or fit on rows that observe them."
        )
    absent_from_model = [n for n in graph if n not in model.states_ and n not in latent]
    # A misspelled node would be treated as latent, and silently change the result.
    for node in absent_from_model:
        match = match_label(node, names)
        if suggestions := absent_from_dag if match is None else [names[match]]:
            raise ValueError(
                f"The dag names {node!r}, which is not a variable of the model. Did "
                f"you mean {suggestions[0]!r}? If it is latent, list it in hidden."
            )
    return graph, latent.union(absent_from_model)


def _identify_effect(
    graph: nx.DiGraph,
    treatment: Name,
    outcome: Name,
    latent: set[Name],
    schema: Schema,
) -> tuple[str, list[Name]]:
    """Return the method and its variables, in the order of `schema`."""
    ancestors = find_ancestors(graph, [outcome])
    if treatment not in ancestors:
        return "no path", []
    # With logarithmic costs, the minimum-cost set has the fewest strata.
    costs = {
        name: 1 + round(1000 * math.log(len(states)))
        for name, states in schema.states.items()
        if name not in latent
    }
    method = "back door"
    variables = find_min_cost_adjustment_set(graph, treatment, outcome, costs)
    if variables is None:
        method = "front door"
        variables = find_mediators(graph, treatment, outcome, costs)
    if variables is None:
        latent_ancestors = [v for v in graph if v in latent and v in ancestors]
        raise ValueError(
            f"The effect of {treatment!r} on {outcome!r} cannot be identified by "
            "back-door or front-door adjustment, with "
            f"{format_items(latent_ancestors)} unobserved. Observe a variable on each "
            "back-door path, or an unconfounded mediator on each directed path."
        )
    return method, sorted(variables, key=schema.get_index)


def _check_model_dependences(
    model_dag: nx.DiGraph,
    causal_dag: nx.DiGraph,
    method: str,
    variables: list[Name],
    treatment: Name,
    outcome: Name,
) -> None:
    """Raise `ValueError` if `model_dag` reduces the adjustment to plain conditioning.

    Deleting the latent nodes from a causal graph often gives such a graph.
    """
    x, y, z = {treatment}, {outcome}, set(variables)
    independences = [(x, z, set()), (z, y, x)] if method == "back door" else [(x, y, z)]
    for sets in independences:
        holds_in_model = nx.is_d_separator(model_dag, *sets)
        if holds_in_model and not nx.is_d_separator(causal_dag, *sets):
            first, second = (format_items(sorted(nodes, key=str)) for nodes in sets[:2])
            raise ValueError(
                f"The model's graph lacks a dependence between {first} and {second} "
                "that dag implies, so adjusting would not remove the confounding. "
                "Fit the model with edges between them."
            )
