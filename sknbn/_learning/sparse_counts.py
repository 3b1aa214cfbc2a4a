"""The nonzero counts of many CPTs in flat arrays, so that they are scored at once."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self, TypeAlias

import numpy as np

from .._model.records import Records
from .._model.types import Floats, Integers, Mask
from .counts import MIN_RECORDS_PER_CELL, count_complete

#: A CPT's variables, or their numbers of states: the parents, then the child.
Axes: TypeAlias = Sequence[int]

# Arrays of about this many cells stay in the processor's cache.
BATCH_CELLS = 2**15
# `einsum` limits the number of axes, and one-state variables add axes but no cells.
MAX_AXES = 32


@dataclass(frozen=True)
class SparseCountBatch:
    """The nonzero cells of several count tables, none of which is all zero.

    A row is a table's cells for one parent configuration. Only rows with a nonzero cell
    are stored. Rows and cells are sorted by table.
    """

    shapes: Sequence[Axes]
    #: For each row: its table's index, its parent configuration, and its total count.
    row_tables: Integers
    configurations: Integers
    totals: Floats
    #: For each cell: its row's index in this batch, its child state, and its count.
    cell_rows: Integers
    states: Integers
    counts: Floats

    @classmethod
    def from_tables(cls, tables: Iterable[tuple[Axes, Floats]]) -> Self:
        """Consume (shape, flat counts) pairs until `BATCH_CELLS` is exceeded."""
        shapes, indices, values, n_cells = [], [], [], 0
        for shape, table in tables:
            shapes.append(shape)
            indices.append(nonzero := (table > 0).nonzero()[0])
            values.append(table[nonzero])
            if (n_cells := n_cells + len(nonzero)) > BATCH_CELLS:
                break
        lengths = np.array([len(nonzero) for nonzero in indices])
        n_states = np.array([shape[-1] for shape in shapes], np.int32).repeat(lengths)
        configurations, states = np.divmod(
            np.concatenate(indices, dtype=np.int32), n_states
        )
        starts_row = np.ones(n_cells, bool)
        starts_row[1:] = configurations[1:] != configurations[:-1]
        starts_row[lengths.cumsum() - lengths] = True
        rows, starts = starts_row.cumsum() - 1, starts_row.nonzero()[0]
        row_tables = np.arange(len(shapes)).repeat(lengths)[starts]
        counts = np.concatenate(values)
        totals: Any = np.bincount(rows, counts)
        return cls(
            shapes, row_tables, configurations[starts], totals, rows, states, counts
        )

    @cached_property
    def n_states(self) -> Integers:
        """Each table's number of child states."""
        return np.array([shape[-1] for shape in self.shapes])

    @cached_property
    def n_configurations(self) -> Integers:
        """Each table's number of parent configurations, observed or not."""
        return np.array([math.prod(shape[:-1]) for shape in self.shapes])

    @cached_property
    def cell_tables(self) -> Integers:
        """Each cell's table index."""
        return self.row_tables[self.cell_rows]

    def sum_by_table(self, cell_terms: Floats, row_terms: Floats) -> Floats:
        """Return each table's sum of its `cell_terms` and its `row_terms`."""
        sums: Any = np.bincount(self.cell_tables, cell_terms)
        return sums + np.bincount(self.row_tables, row_terms)

    def select_tables(self, mask: Mask) -> Self:
        """Return the batch of the tables for which `mask` is true."""
        if mask.all():
            return self
        row_mask = mask[self.row_tables]
        rows, cells = row_mask.nonzero()[0], row_mask[self.cell_rows].nonzero()[0]
        return type(self)(
            [self.shapes[i] for i in mask.nonzero()[0].tolist()],
            (mask.cumsum() - 1)[self.row_tables[rows]],
            self.configurations[rows],
            self.totals[rows],
            (row_mask.cumsum() - 1)[self.cell_rows[cells]],
            self.states[cells],
            self.counts[cells],
        )


def iter_count_batches(
    records: Records, tables: Sequence[Axes]
) -> Iterator[SparseCountBatch]:
    """Yield the counts of `tables` in batches, in order. No value may be missing."""
    dense_counts, n_remaining = _count_tables(records, tables), len(tables)
    while n_remaining:
        yield (batch := SparseCountBatch.from_tables(dense_counts))
        n_remaining -= len(batch.shapes)


def _count_tables(
    records: Records, tables: Sequence[Axes]
) -> Iterator[tuple[Axes, Floats]]:
    """Yield shapes and flat counts. Adjacent tables share one joint count."""
    sizes, max_cells = records.sizes, len(records.weights) // MIN_RECORDS_PER_CELL
    for variables, group in _group_tables(tables, sizes, max_cells):
        shape, counts = (
            [sizes[v] for v in variables],
            count_complete(records, variables),
        )
        if len(group) == 1:
            yield shape, counts
            continue
        joint: Any = counts.reshape(shape)
        all_axes: Any = range(len(shape))
        for family in group:
            kept_axes: Any = [variables.index(v) for v in family]
            table = np.einsum(joint, all_axes, kept_axes)
            yield table.shape, table.ravel()


def _group_tables(
    tables: Sequence[Axes], sizes: Sequence[int], max_cells: int
) -> Iterator[tuple[list[int], list[Axes]]]:
    """Yield (variables, adjacent tables) while the joint table has <= `max_cells`."""
    variables: list[int] = []
    group: list[Axes] = []
    n_cells = 1
    for family in tables:
        added = [v for v in family if v not in variables]
        n_cells *= math.prod([sizes[v] for v in added])
        if group and (n_cells > max_cells or len(variables) + len(added) > MAX_AXES):
            yield variables, group
            variables, group, added = [], [], list(family)
            n_cells = math.prod([sizes[v] for v in added])
        variables += added
        group.append(family)
    if group:
        yield variables, group
