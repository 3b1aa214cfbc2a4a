"""Parses the CPTs that users pass to `from_tables`."""

from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from .._distributions.hybrid import HybridNetwork
from .._distributions.network import Network
from .._model.messages import format_items, suggest_name
from .._model.types import Floats, Integers, Label, Name
from .builder import NetworkBuilder, format_row_name
from .distributions import CPT, NoisyMax
from .labels import match_label, normalize_label
from .regressions import LinearModel, attach_regressions
from .schema import Schema


class ParsedTable(NamedTuple):
    """One CPT, with its rows in the order given."""

    parents: list[Name]
    states: list[Label]
    #: The parents' labels in each row, with a level for each parent.
    keys: pd.MultiIndex | None
    rows: Floats
    #: The row of every parent configuration that is not listed.
    default: Floats | None = None


def read_tables(tables: Any) -> tuple[Schema, Network | HybridNetwork]:
    """Validate a dict of tables, and return their network."""
    if not isinstance(tables, Mapping):
        raise TypeError(
            f"Expected a dict of tables by variable; got {type(tables).__name__}."
        )
    builder = NetworkBuilder()
    # dict() leaves the noisy-MAX distributions in cpts_ unexpanded.
    tables = dict(tables)
    models = {name: m for name, m in tables.items() if isinstance(m, LinearModel)}
    for name, model in models.items():
        states = model.states or [0]  # a placeholder, until the regression is attached
        tables[name] = dict.fromkeys(states, 1 / len(states))
    parsed = {name: _parse_table(name, table) for name, table in tables.items()}
    for name, table in parsed.items():
        builder.add_variable(name, map(normalize_label, table.states))
    for name, table in parsed.items():
        if isinstance(table, NoisyMax):
            _define_noisy_max(builder, name, table)
        else:
            builder.add_table(name, table.parents, _sort_rows(builder, name, table))
    schema, network = builder.build()
    return attach_regressions(models, schema, network) if models else (schema, network)


def _define_noisy_max(builder: NetworkBuilder, name: Name, table: NoisyMax) -> None:
    """Add a noisy-MAX, with each parent's states matched by label."""
    order = np.array([table.states.index(label) for label in table.order])
    builder.get_parent_sizes(name, table.parents)
    effects = []
    for parent, (labels, rows) in table.get_effects().items():
        keys = pd.MultiIndex.from_arrays([np.fromiter(labels, object)])
        effect = ParsedTable([parent], table.states, keys, rows)
        effects.append(_sort_rows(builder, name, effect))
    builder.add_noisy_max(name, table.parents, table.leak.to_numpy(), effects, order)


def _parse_table(name: Name, table: Any) -> ParsedTable | NoisyMax:
    if isinstance(table, NoisyMax):
        return table
    if isinstance(table, CPT):
        table = table.to_frame()
    if isinstance(table, pd.Series) and table.index.nlevels == 1:
        table = table.to_frame().T.reset_index(drop=True)
    if isinstance(table, pd.DataFrame):
        return _parse_frame(name, table)
    if isinstance(table, Mapping) and table:
        if not any(isinstance(value, Mapping) for value in table.values()):
            return _parse_rows(name, [], {(): table})
        (key, rows), *other_items = table.items()
        if (
            not other_items
            and rows
            and all(isinstance(x, Mapping) for x in rows.values())
        ):
            return _parse_rows(
                name, list(key) if isinstance(key, tuple) else [key], rows
            )
    raise TypeError(
        f"The table of {name!r} must be a DataFrame as in cpts_, a dict of {{state: "
        "probability}, or such a dict for each row, under the parents' names: "
        "{'a': {label: row, ...}} or {('a', 'b'): {(label, label): row, ...}}. "
        f"Got {table!r:.200}."
    )


def _parse_frame(name: Name, frame: pd.DataFrame) -> ParsedTable:
    parents = list(frame.index.names)
    if parents == [None] and len(frame) == 1:
        parents = []
    if None in parents:
        raise ValueError(
            f"The table of {name!r} has {len(frame)} rows, so its index must be named "
            "after the parents: table.rename_axis([...]), or table.set_index([...])."
        )
    try:
        rows = frame.to_numpy(np.float64, na_value=np.nan)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"The table of {name!r} must hold numbers only ({error}). Its columns are "
            "the states, and its index is the parents: table.set_index([...])."
        ) from error
    keys = frame.index
    if not isinstance(keys, pd.MultiIndex):
        keys = pd.MultiIndex.from_arrays([keys])
    return ParsedTable(parents, frame.columns.tolist(), keys if parents else None, rows)


def _parse_rows(
    name: Name, parents: list[Name], rows_by_key: Mapping[Any, Any]
) -> ParsedTable:
    states, keys, rows, default = list(next(iter(rows_by_key.values()))), [], [], None
    for key, row in rows_by_key.items():
        # Under one parent, a longer tuple is itself a label.
        is_list = isinstance(key, tuple) and (len(parents) != 1 or len(key) == 1)
        labels = key if is_list else (key,)
        if key is ...:
            row_name = f"The default row of {name!r}"
        elif len(labels) == len(parents):
            row_name = format_row_name(name, parents, labels)
        else:
            raise ValueError(
                f"Each row of {name!r} needs a tuple with a label for each of the "
                f"parents {format_items(parents)}; got {key!r}."
            )
        if row.keys() != set(states) or not all(
            isinstance(p, Real) for p in row.values()
        ):
            raise ValueError(
                f"{row_name} needs a number for each of the states "
                f"{format_items(states)}, and for no other; got {dict(row)}."
            )
        probabilities = np.array([row[state] for state in states], np.float64)
        if key is ...:
            default = probabilities
        else:
            keys.append(labels)
            rows.append(probabilities)
    columns = [
        np.fromiter((key[i] for key in keys), object) for i in range(len(parents))
    ]
    index = pd.MultiIndex.from_arrays(columns) if parents else None
    return ParsedTable(
        parents, states, index, np.reshape(rows, (len(rows), len(states))), default
    )


def _sort_rows(builder: NetworkBuilder, name: Name, table: ParsedTable) -> Floats:
    """Return a row for each parent configuration; the last parent varies fastest."""
    shape = builder.get_table_shape(name, table.parents)
    indices = np.zeros(len(table.rows), np.intp)
    for level, parent in enumerate(table.parents):
        states = builder.states[parent]
        indices = indices * len(states) + _encode_level(
            name, parent, states, table.keys, level
        )
    row_counts = np.bincount(indices, minlength=shape[0])
    if row_counts.max() > 1:
        row_name = builder.format_row_name(
            name, table.parents, int(row_counts.argmax())
        )
        raise ValueError(f"{row_name} is given twice. Remove one of the rows.")
    if row_counts.min() == 0 and table.default is None:
        row_name = builder.format_row_name(
            name, table.parents, int(row_counts.argmin())
        )
        raise ValueError(
            f"{row_name} is not given. Each of the {shape[0]:,} parent configurations "
            "needs a row. In a dict, the key ... gives the default row."
        )
    rows = np.full(shape, np.nan if table.default is None else table.default)
    rows[indices] = table.rows
    return rows


def _encode_level(
    name: Name, parent: Name, states: Sequence[Label], keys: Any, level: int
) -> Integers:
    """Return the code of one parent in each row."""
    state_codes = {state: code for code, state in enumerate(states)}
    labels, indices = [*keys.levels[level], None], keys.codes[level]
    codes = np.zeros(len(labels), np.intp)
    for index in np.unique(indices):
        label = normalize_label(labels[index])
        code = (
            state_codes[label] if label in state_codes else match_label(label, states)
        )
        if code is None:
            raise ValueError(
                f"The table of {name!r} has a row for {parent}={label!r}, but the "
                f"states of {parent!r} are {format_items(states)}. "
                + suggest_name(label, states)
            )
        codes[index] = code
    return codes[indices]
