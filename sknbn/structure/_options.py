"""Validation of the searches' parameters: constraints, scores and positive numbers."""

import math
from collections.abc import Iterator, Set
from functools import partial
from numbers import Integral, Real
from typing import Any

import networkx as nx
import numpy as np
import pandas as pd
from sklearn.utils import check_scalar

from .._data.graphs import read_graph
from .._data.schema import Schema
from .._data.tables import EncodedTable
from .._learning.counts import count_states
from .._learning.proportional_fitting import compute_pooled_scores
from .._model.configurations import check_table_sizes
from .._model.graph import Graph
from .._model.messages import check_option
from .._model.types import Mask
from .._search.constraints import StructureConstraints
from .._search.scores import (
    ScoreFunction,
    compute_bdeu_scores,
    compute_bic_scores,
    compute_k2_scores,
)


def read_constraints(
    records: EncodedTable,
    required: Any,
    forbidden: Any,
    tiers: Any,
    max_parents: int | None,
    requires_tables: bool = True,
) -> StructureConstraints:
    """Parse a search's constraints, and check that they are consistent."""
    schema = records.schema
    if max_parents is not None:
        check_scalar(max_parents, "max_parents", Integral, min_val=0)
    constant_variables = frozenset(
        v
        for v in range(len(schema.names))
        if np.count_nonzero(count_states(records, [v])) < 2
    )
    backward_edges = _read_tiers(() if tiers is None else tiers, schema)
    constraints = StructureConstraints(
        schema.sizes,
        read_graph(() if required is None else required, schema.names),
        _read_forbidden(() if forbidden is None else forbidden, schema)
        | backward_edges,
        math.inf if max_parents is None else max_parents,
        constant_variables,
        requires_tables=requires_tables,
    )
    check_constraints("required", constraints.required, constraints, schema)
    return constraints


def check_constraints(
    parameter: str, graph: Graph, constraints: StructureConstraints, schema: Schema
) -> None:
    """Raise an error if `graph`, the value of `parameter`, violates `constraints`."""
    names = schema.names
    for u, v in graph.edges:
        if constraints.forbidden[u, v]:
            raise ValueError(
                f"The edge {names[u]!r} -> {names[v]!r} is in both {parameter} and "
                "forbidden, or it runs against tiers. Remove it from one of them."
            )
    for name, parents in zip(names, graph.parents, strict=True):
        if len(parents) > constraints.max_parents:
            raise ValueError(
                f"{parameter} gives {name!r} {len(parents)} parents, but max_parents="
                f"{constraints.max_parents}. Raise max_parents, or remove some edges."
            )
    if constraints.requires_tables:
        check_table_sizes(graph, schema.sizes, names)


def read_score(scoring: str, equivalent_sample_size: float) -> ScoreFunction:
    """Return the score function that `scoring` names."""
    sample_size = read_sample_size(equivalent_sample_size)
    scores: dict[str, ScoreFunction] = {
        "pooled": compute_pooled_scores,
        "k2": compute_k2_scores,
        "bdeu": partial(compute_bdeu_scores, equivalent_sample_size=sample_size),
        "bic": compute_bic_scores,
    }
    check_option("scoring", scoring, (*scores, "regression"))
    # The regression score uses the pooled score for CPTs.
    return scores.get(scoring, compute_pooled_scores)


def read_marginal_score(prior: Any, equivalent_sample_size: float) -> ScoreFunction:
    """Return the score function that is the log marginal likelihood under `prior`."""
    if isinstance(prior, Real) and float(prior) > 0:
        return partial(compute_k2_scores, pseudocount=float(prior))
    if not (isinstance(prior, str) and prior in ("pooled", "k2", "bdeu")):
        raise ValueError(
            "A marginal likelihood needs 'pooled', 'k2', 'bdeu' or counts above zero; "
            f"got prior={prior!r:.80}."
        )
    return read_score(prior, equivalent_sample_size)


def read_edge_penalty(edge_penalty: float | str) -> float | None:
    """Validate `edge_penalty`, and return it if it is a number."""
    if isinstance(edge_penalty, str):
        check_option("edge_penalty", edge_penalty, ("auto",))
        return None
    return check_scalar(edge_penalty, "edge_penalty", Real, min_val=0)


def read_max_factor_size(max_factor_size: int | str | None) -> int | None:
    """Validate `max_factor_size`, and return it if it is a number."""
    if isinstance(max_factor_size, str):
        check_option("max_factor_size", max_factor_size, ("auto", "soft"))
    elif max_factor_size is not None:
        return check_scalar(max_factor_size, "max_factor_size", Integral, min_val=1)
    return None


def read_sample_size(equivalent_sample_size: float) -> float:
    """Validate and return the equivalent sample size of the BDeu prior."""
    return read_positive(equivalent_sample_size, "equivalent_sample_size")


def read_positive(number: float, parameter: str, below: float = math.inf) -> float:
    """Validate and return a number in the open interval (0, `below`)."""
    if not 0 < check_scalar(number, parameter, Real) < below:
        raise ValueError(
            f"{parameter} must be above 0 and below {below}; got {number!r}."
        )
    return number


def _read_forbidden(pairs: Any, schema: Schema) -> Mask:
    """Return a mask of forbidden edges, which may form cycles."""
    if isinstance(pairs, pd.DataFrame):
        pairs = pairs.to_numpy().tolist()
    mask = np.zeros([len(schema.names)] * 2, bool)
    for pair in pairs.edges if isinstance(pairs, nx.DiGraph) else pairs:
        if not isinstance(pair, tuple | list | np.ndarray) or len(pair) != 2:
            raise TypeError(f"forbidden must list (parent, child) pairs; got {pair!r}.")
        mask[schema.get_index(pair[0]), schema.get_index(pair[1])] = True
    if isinstance(pairs, Iterator) and not mask.any():
        raise ValueError("forbidden is an iterator that is used up. Pass a list.")
    return mask


def _read_tiers(tiers: Any, schema: Schema) -> Mask:
    """Return a mask of the edges from a later tier to an earlier one."""
    if not _is_sequence(tiers):
        raise TypeError(f"tiers must be a list of lists of columns; got {tiers!r}.")
    levels = np.full(len(schema.names), np.nan)
    for level, tier in enumerate(tiers):
        if not (_is_sequence(tier) or isinstance(tier, Set)):
            raise TypeError(
                f"Each tier must be a list of columns; got {tier!r}. Write [{tier!r}] "
                "for a tier of one."
            )
        for name in tier:
            if levels[v := schema.get_index(name)] < level:
                raise ValueError(f"{name!r} is in two tiers. Keep it in one of them.")
            levels[v] = level
    return np.greater.outer(levels, levels)


def _is_sequence(items: Any) -> bool:
    return isinstance(items, list | tuple | range | np.ndarray | pd.Index | pd.Series)
