"""Builds a network one variable at a time, from a user's tables or from a file."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from graphlib import CycleError
from typing import NamedTuple

import numpy as np

from .._distributions.base import ConditionalDistribution
from .._distributions.network import Network
from .._distributions.noisy_max import NoisyMaxDistribution
from .._distributions.tabular import TabularDistribution
from .._model.configurations import check_table_size
from .._model.graph import Graph
from .._model.messages import format_bytes, format_items, suggest_name
from .._model.types import Floats, Integers, Label, Name
from .labels import normalize_label
from .schema import Schema

#: How far from 1 a row may sum: typed with three decimals, or in a file with two.
TYPED_TOLERANCE, FILE_TOLERANCE = 0.0021, 0.0101
# Comparing spellings takes quadratic time, and a damaged file has long words.
MAX_SUGGESTED_LENGTH = 100


class _NoisyMax(NamedTuple):
    leak: Floats
    effects: Sequence[Floats]
    order: Integers


class NetworkBuilder:
    """Validates each part when it is added, so that an error can name it.

    Parameters
    ----------
    tolerance : float
        How far from 1 the sum of a row may be. It is then scaled to 1.
    max_bytes : float
        The limit on the total size of the tables.
    """

    def __init__(
        self, tolerance: float = TYPED_TOLERANCE, max_bytes: float = math.inf
    ) -> None:
        self.tolerance, self.max_bytes = tolerance, max_bytes
        self.states: dict[Name, list[Label]] = {}
        self._definitions: dict[Name, tuple[Sequence[Name], Floats | _NoisyMax]] = {}
        self._n_bytes = 0

    def add_variable(self, name: Name, labels: Iterable[Label]) -> None:
        """Add a variable."""
        if name in self.states:
            raise ValueError(f"The variable {name!r} is declared twice. Rename one.")
        self.states[name] = labels = list(labels)
        if not labels or any(normalize_label(label) is None for label in labels):
            raise ValueError(
                f"{name!r} needs states, each with a label that is not blank; got "
                f"[{format_items(labels)}]."
            )
        _check_unique(labels, f"The states of {name!r}")

    def get_parent_sizes(self, name: Name, parents: Sequence[Name]) -> list[int]:
        """Return each parent's number of states, after validating the family."""
        for variable in name, *parents:
            if variable not in self.states:
                raise ValueError(
                    f"The table of {name!r} names the unknown variable {variable!r}. "
                    + _suggest_variable(variable, self.states)
                )
        _check_unique([name, *parents], f"{name!r} and its parents")
        return [len(self.states[parent]) for parent in parents]

    def get_table_shape(self, name: Name, parents: Sequence[Name]) -> tuple[int, int]:
        """Return the shape of a CPT, after checking that it is within the limits."""
        parent_sizes = self.get_parent_sizes(name, parents)
        n_states = len(self.states[name])
        check_table_size(parent_sizes, n_states, f"The table of {name!r}")
        self._check_bytes(name, math.prod(parent_sizes) * n_states)
        return math.prod(parent_sizes), n_states

    def add_table(self, name: Name, parents: Sequence[Name], numbers: Floats) -> None:
        """Add a CPT, given row after row with the last parent fastest."""
        shape = self.get_table_shape(name, parents)
        self.check_count(name, parents, numbers.size, math.prod(shape))
        table = self.normalize_probabilities(name, parents, numbers.reshape(shape))
        self._add_definition(name, parents, table, table.size)

    def add_noisy_max(
        self,
        name: Name,
        parents: Sequence[Name],
        leak: Floats,
        effects: Sequence[Floats],
        order: Integers,
    ) -> None:
        """Add a noisy-MAX, as `NoisyMaxDistribution.from_effects` takes it."""
        # Inference factorizes it into one (states, states) matrix a parent state.
        n_cells = sum(self.get_parent_sizes(name, parents)) * len(order) ** 2
        self._check_bytes(name, n_cells)
        self._add_definition(name, parents, _NoisyMax(leak, effects, order), n_cells)

    def check_count(
        self, name: Name, parents: Sequence[Name], actual: int, expected: int
    ) -> None:
        """Raise `ValueError` if a table has the wrong number of entries."""
        if actual != expected:
            given = f" and the parents {format_items(parents)}" if parents else ""
            raise ValueError(
                f"The table of {name!r} has {actual:,} entries, but the states "
                f"{format_items(self.states[name])}{given} need {expected:,}."
            )

    def normalize_probabilities(
        self, name: Name, parents: Sequence[Name], rows: Floats
    ) -> Floats:
        """Return rows that sum to 1; those that already do are unchanged."""
        with np.errstate(all="ignore"):
            totals = np.einsum("ij->i", rows)
        errors = np.abs(totals - 1)
        is_valid = (errors <= self.tolerance) & (totals > 0) & (totals < np.inf)
        if rows.min() < 0 or not is_valid.all():
            row = int(np.argmin(is_valid & (rows >= 0).all(1)))
            raise ValueError(
                f"{self.format_row_name(name, parents, row)} is "
                f"[{format_items(rows[row].tolist())}], which sums to "
                f"{totals[row]:.6g}. Probabilities must be from 0 to 1, and sum to 1."
            )
        return rows / np.where(errors < 1e-14, 1, totals)[:, None]

    def format_row_name(self, name: Name, parents: Sequence[Name], row: int) -> str:
        """Name the row of a CPT that has this index."""
        labels = []
        for parent in reversed(parents):
            row, code = divmod(row, len(self.states[parent]))
            labels.append(self.states[parent][code])
        return format_row_name(name, parents, labels[::-1])

    def build(self) -> tuple[Schema, Network]:
        """Return the network, with the variables in the order of their declaration."""
        if not self.states:
            raise ValueError("A network needs at least one variable; there is none.")
        if undefined := [name for name in self.states if name not in self._definitions]:
            raise ValueError(f"There is no table for {format_items(undefined)}.")
        schema = Schema(self.states)
        names, definitions = zip(*map(self._definitions.get, schema.names), strict=True)
        parent_lists = [[*map(schema.get_index, parents)] for parents in names]
        graph = make_graph(parent_lists, schema.names)
        distributions = [
            _sort_parents(definition, parents, schema.sizes)
            for definition, parents in zip(definitions, parent_lists, strict=True)
        ]
        return schema, Network(graph, distributions)

    def _add_definition(
        self,
        name: Name,
        parents: Sequence[Name],
        definition: Floats | _NoisyMax,
        n_cells: int,
    ) -> None:
        if name in self._definitions:
            raise ValueError(f"{name!r} has two tables. Remove one.")
        self._definitions[name] = parents, definition
        self._n_bytes += 8 * n_cells

    def _check_bytes(self, name: Name, n_cells: int) -> None:
        if self._n_bytes + 8 * n_cells > self.max_bytes:
            raise ValueError(
                f"With that of {name!r} the tables would take over "
                f"{format_bytes(int(self.max_bytes))}. If you trust the file, raise "
                "max_bytes."
            )


def make_graph(parent_lists: Iterable[Iterable[int]], names: Sequence[Name]) -> Graph:
    """Return the graph, or raise `ValueError` with the names on a cycle."""
    graph = Graph(tuple(tuple(sorted(parents)) for parents in parent_lists))
    try:
        graph.validate()
    except CycleError as error:
        cycle = " -> ".join(str(names[v]) for v in error.args[1])
        raise ValueError(
            f"The tables' parents form a cycle: {cycle}. Remove one of its edges."
        ) from None
    return graph


def format_row_name(
    name: Name, parents: Sequence[Name], labels: Sequence[Label]
) -> str:
    """Name a row as P(wet | rain='yes', sprinkler='off')."""
    given = ", ".join(f"{p}={x!r}" for p, x in zip(parents, labels, strict=True))
    return f"P({name} | {given})" if given else f"P({name})"


def _sort_parents(
    definition: Floats | _NoisyMax, parents: Sequence[int], sizes: Sequence[int]
) -> ConditionalDistribution:
    """Return the distribution with its parents in ascending order, as `Graph` has."""
    if isinstance(definition, _NoisyMax):
        leak, effects, order = definition
        effects = [effects[i] for i in np.argsort(parents)]
        return NoisyMaxDistribution.from_effects(leak, effects, order)
    # Without the axes of length 1, any table is within NumPy's limit of 64.
    axes, n_states = [u for u in parents if sizes[u] > 1], definition.shape[1]
    array = definition.reshape(*(sizes[u] for u in axes), n_states)
    table = array.transpose(*np.argsort(axes), -1).reshape(-1, n_states)
    parent_sizes = tuple(sizes[u] for u in sorted(parents))
    return TabularDistribution(np.ascontiguousarray(table), parent_sizes)


def _suggest_variable(given: Name, names: Iterable[Name]) -> str:
    short = [name for name in names if len(str(name)) < MAX_SUGGESTED_LENGTH]
    return suggest_name(str(given)[:MAX_SUGGESTED_LENGTH], short) if short else ""


def _check_unique(items: Sequence[object], subject: str) -> None:
    if len(set(items)) < len(items):
        repeated = Counter(items).most_common(1)[0][0]
        raise ValueError(f"{subject} must all differ, but {repeated!r} comes twice.")
