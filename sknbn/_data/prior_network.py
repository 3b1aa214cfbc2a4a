"""Aligns training data with the states, variables and graph of a prior."""

from collections.abc import Collection, Mapping
from typing import Any

import networkx as nx
import pandas as pd
from pandas.api.types import is_numeric_dtype
from sklearn.base import BaseEstimator

from .._model.messages import format_items, suggest_name
from .._model.types import MISSING, Label, Name
from .graphs import as_digraph
from .labels import factorize, get_unique_labels, sort_labels
from .schema import Schema
from .tables import EncodedTable


def resolve_prior_graph(prior_dag: nx.DiGraph, dag: Any) -> nx.DiGraph:
    """Return `prior_dag`, or `dag` if the prior's variables have the same parents."""
    if dag is None:
        return prior_dag
    if isinstance(dag, BaseEstimator):
        raise ValueError(
            f"A prior network fixes the graph, so dag cannot be a search; got {dag!r}. "
            "Leave dag out."
        )
    graph = as_digraph(dag)
    for name, parents in prior_dag.pred.items():
        if set(actual := graph.pred.get(name, ())) != set(parents):
            raise ValueError(
                f"{name!r} has the parents [{format_items(parents)}] in the prior "
                f"network, but [{format_items(actual)}] in dag. Leave dag out, or give "
                "the prior that graph with from_tables."
            )
    return graph


def check_prior_columns(
    columns: Collection[Name], prior: Schema, other_names: Collection[Name]
) -> None:
    """Raise `ValueError` if a column may be a misspelled variable of the prior."""
    absent = [name for name in prior.names if name not in columns]
    unknown = [x for x in columns if x not in prior.states and x not in other_names]
    if absent and unknown:
        raise ValueError(
            f"The prior network has no variable {format_items(unknown)}, and X has "
            f"no column {format_items(absent)}. {suggest_name(unknown[0], absent)} "
            "Rename or drop such a column, or make it a node of dag if it is a new "
            "variable."
        )
    if len(absent) == len(prior.names):
        raise ValueError(
            f"X has none of the prior's variables, {format_items(absent)}."
        )


def add_prior_variables(frame: pd.DataFrame, prior: Schema) -> pd.DataFrame:
    """Put the prior's variables first, as categoricals; an absent one is latent."""
    new_columns = [name for name in frame if name not in prior.states]
    return declare_prior_states(
        frame.reindex(columns=[*prior.names, *new_columns]), prior, is_binding=True
    )


def declare_prior_states(
    frame: pd.DataFrame, prior: Schema, is_binding: bool
) -> pd.DataFrame:
    """Declare the prior's states in its columns, beside any declared already.

    If `is_binding`, as for a network, they keep their order, and only a declared label
    may join them.
    """
    columns = {
        name: _declare_column(column, prior, is_binding)
        if name in prior.states
        else column.array
        for name, column in frame.items()
    }
    return pd.DataFrame(columns, frame.index, frame.columns, copy=False)


def read_pseudocount_states(counts: Mapping[Name, Any]) -> Schema | None:
    """Return the states that a dict of pseudocounts names, sorted as a column's are."""
    labels: dict[Name, list[Label]] = {}
    for name, pseudocounts in counts.items():
        if isinstance(pseudocounts, Mapping | pd.Series | pd.DataFrame):
            labels.setdefault(name, []).extend(pseudocounts.keys())
        if isinstance(pseudocounts, pd.DataFrame):
            for level, parent in enumerate(pseudocounts.index.names):
                if parent is not None:
                    labels.setdefault(parent, []).extend(
                        pseudocounts.index.unique(level)
                    )
    states = {
        name: sort_labels(get_unique_labels(x)) for name, x in labels.items() if x
    }
    return Schema(states) if states else None


def decode_for_prior(table: EncodedTable, binned: Collection[Name]) -> pd.DataFrame:
    """Return the rows, with raw values for the variables that a prior has binned."""
    frame = table.to_frame()
    for v, values in table.numbers.items():
        if table.schema.names[v] in binned:
            frame.isetitem(
                v, table.schema.decode_numbers(table.schema.names[v], values)
            )
    return frame


def restore_prior_bins(schema: Schema, prior: Schema) -> Schema:
    """Restore the prior's continuous variables, which were read as intervals."""
    binned = {
        name: variable
        for name, variable in prior.measurements.items()
        if schema.states[name] == prior.states[name]
    }
    numeric = {x for x in prior.numeric if schema.states[x] == prior.states[x]}
    return Schema(
        schema.states,
        schema.ordered,
        schema.measurements | binned,
        schema.numeric | numeric,
    )


def _declare_column(
    column: pd.Series, prior: Schema, is_binding: bool
) -> pd.Categorical:
    name = column.name
    is_time = prior.get_origin(name) is not None
    if is_time or (name in prior.binned and is_numeric_dtype(column)):
        schema = prior.select([name])
    else:
        schema = _merge_states(column, prior, is_binding)
    codes = schema.encode_column(name, column, strict=True)
    return schema.decode(codes[None])[name].array


def _merge_states(column: pd.Series, prior: Schema, is_binding: bool) -> Schema:
    """Merge a column's labels with the prior's states, using the prior's labels."""
    name, (_, values) = column.name, factorize(column)
    states = prior_states = prior.states[name]

    def get_prior_label(label: Label) -> Label:
        code = prior.encode_label(name, label, strict=False)
        return label if code == MISSING else prior_states[code]

    labels = list(dict.fromkeys(map(get_prior_label, get_unique_labels(values))))
    new_labels = [
        label for label in labels if prior.encode_label(name, label, False) == MISSING
    ]
    is_declared = isinstance(column.dtype, pd.CategoricalDtype)
    if is_binding and new_labels and (new_labels == labels or not is_declared):
        raise ValueError(
            f"Column {name!r} has the labels {format_items(new_labels)}, but the "
            f"prior's states are {format_items(prior_states)}. "
            f"{suggest_name(new_labels[0], prior_states)} Recode the column. To add "
            "states, declare it categorical with the old ones and the new."
        )
    if is_binding and len(labels) - len(new_labels) < len(prior_states):
        states = prior_states + new_labels
    elif new_labels or (is_declared and not is_binding):
        states = list(dict.fromkeys(labels + prior_states))
    is_ordered = name in prior.ordered or (
        is_declared and column.cat.ordered and states == labels
    )
    return Schema({name: states}, [name] if is_ordered else [])
