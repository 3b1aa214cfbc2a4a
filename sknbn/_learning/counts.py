"""Weighted contingency tables of integer-coded records."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np

from .._model.configurations import enumerate_states, get_table_shapes, ravel_codes
from .._model.graph import Graph
from .._model.records import AnyRecords, Records
from .._model.types import MISSING, Floats, Integers, Mask

# Counting a joint table and marginalizing it is faster than counting each marginal, if
# there are at least this many records for each cell of the joint table.
MIN_RECORDS_PER_CELL = 16
# The joint states of packed variables must fit in a signed byte.
MAX_PACKED_STATES = np.iinfo(np.int8).max


def count_states(records: Records, variables: Sequence[int]) -> Floats:
    """Return flat counts, last variable fastest, of the rows that observe them all."""
    n_cells = math.prod(records.sizes[v] for v in variables)
    cells, weights = _compute_cell_indices(records, variables, n_cells)
    return _sum_weights(cells, weights, n_cells)


def count_complete(records: Records, variables: Sequence[int]) -> Floats:
    """Count as `count_states` does, for variables that have no missing values."""
    codes, sizes = records.codes, records.sizes
    n_cells = math.prod([sizes[v] for v in variables])
    cells = codes[variables[0]].astype(_get_index_dtype(codes.dtype, n_cells))
    ravel_codes(codes, variables[1:], sizes, cells)
    counts: Any = np.bincount(cells, records.weights, n_cells)
    return counts


def merge_and_shuffle(records: AnyRecords) -> AnyRecords:
    """Merge equal rows, and shuffle them independently of their input order.

    Counting sorted rows is slow, because consecutive additions to one cell cannot be
    pipelined.
    """
    merged = records.merge_duplicates()
    rows = np.random.default_rng(0).permutation(len(merged.weights))
    codes = merged.codes.take(rows, axis=1)
    return replace(merged, codes=codes, weights=merged.weights[rows])


def find_observed_rows(records: Records, variables: Iterable[int]) -> Mask:
    """Return a mask of the rows in which none of `variables` is missing."""
    return records.codes[list(variables)].min(0, initial=0) != MISSING


def count_families(records: Records, graph: Graph) -> list[Floats]:
    """Return each variable's counts by parent configuration, shaped like its CPT."""
    shapes = get_table_shapes(graph, records.sizes)
    return [
        count_states(records, graph.get_family(v)).reshape(s)
        for v, s in enumerate(shapes)
    ]


def count_observed(records: Records) -> list[Floats]:
    """Return a list of one array: the total weight of each variable's observed rows."""
    return [np.array([records.weights @ (x != MISSING) for x in records.codes])]


class BatchedContingencyCounter:
    """Counts a family jointly with each of many other variables.

    Several variables are packed into one column of joint states, so that one pass over
    the rows counts them all; a small matrix product then marginalizes to each variable.
    """

    def __init__(self, records: Records, others: Sequence[int]) -> None:
        self._records = records
        #: The number of states of each other variable, and its offset in the result.
        self.sizes = np.array([records.sizes[v] for v in others])
        self.starts = self.sizes.cumsum() - self.sizes
        # A missing value is an extra last state, which is left out of the counts.
        codes, sizes = records.codes, records.sizes
        radix = {v: sizes[v] + int(codes[v].min(initial=0) == MISSING) for v in others}
        max_states = min(
            len(records.weights) // MIN_RECORDS_PER_CELL, MAX_PACKED_STATES
        )
        self._packs = []
        for group in _group_variables(others, radix, max_states):
            shape = tuple((radix[v], sizes[v]) for v in group)
            n_states = math.prod(radix[v] for v in group)
            column = _allocate_indices(records, n_states)
            for v in group:
                column *= radix[v]
                column += np.where(codes[v] == MISSING, sizes[v], codes[v])
            self._packs.append((column, n_states, shape))

    def __call__(self, parents: Sequence[int], child: int) -> Floats:
        """Return counts shaped (states of `others`, parent configurations, states).

        Each other variable is counted in the rows that observe it and the family.
        Parent configurations that occur in no row may be left out.
        """
        records, size = self._records, self._records.sizes[child]
        n_cells = size * math.prod(records.sizes[p] for p in parents)
        max_pack_states = max(n_states for _, n_states, _ in self._packs)
        cells, weights = _compute_cell_indices(
            records, [*parents, child], n_cells * max_pack_states
        )
        if n_cells > size * len(cells):
            configurations, inverse = np.unique(cells // size, return_inverse=True)
            cells, n_cells = inverse * size + cells % size, len(configurations) * size
        blocks, stride = [], cells.dtype.type(n_cells)
        for column, n_states, shape in self._packs:
            joint = _sum_weights(column * stride + cells, weights, n_states * n_cells)
            joint = joint.reshape(n_states, n_cells)
            is_single = len(shape) == 1
            blocks.append(
                joint[: shape[0][1]]
                if is_single
                else _make_marginalization_matrix(shape) @ joint
            )
        return np.concatenate(blocks).reshape(-1, n_cells // size, size)


def _compute_cell_indices(
    records: Records, variables: Sequence[int], n_cells: int
) -> tuple[Integers, Floats]:
    """Return each row's flat cell index and weight; both 0 if a value is missing."""
    codes, sizes = records.codes, records.sizes
    cells = ravel_codes(codes, variables, sizes, _allocate_indices(records, n_cells))
    if (observed := find_observed_rows(records, variables)).all():
        return cells, records.weights
    return cells * observed, records.weights * observed


def _sum_weights(cells: Integers, weights: Floats, n_cells: int) -> Floats:
    counts = np.zeros(n_cells)
    # Faster than bincount, which first scans for the minimum and maximum index.
    np.add.at(counts, cells, weights)
    return counts


def _allocate_indices(records: Records, n_cells: int) -> Integers:
    return np.zeros(
        len(records.weights), _get_index_dtype(records.codes.dtype, n_cells)
    )


@lru_cache(maxsize=1024)
def _get_index_dtype(codes: np.dtype[Any], n_cells: int) -> np.dtype[Any]:
    # The narrowest integers that hold the index are the fastest.
    return np.promote_types(codes, np.min_scalar_type(-n_cells - 1))


def _group_variables(
    variables: Sequence[int], radix: Mapping[int, int], max_states: int
) -> list[list[int]]:
    """Split `variables` into consecutive groups of <= `max_states` joint states."""
    groups: list[list[int]] = []
    n_states = math.inf
    for v in variables:
        if (n_states := n_states * radix[v]) > max_states:
            groups.append([])
            n_states = radix[v]
        groups[-1].append(v)
    return groups


@lru_cache(maxsize=1024)
def _make_marginalization_matrix(shape: tuple[tuple[int, int], ...]) -> Floats:
    """Return the 0/1 matrix that sums joint states to each packed variable's states.

    `shape` has a pair for each variable: its radix, and its number of states.
    """
    digits = enumerate_states(radix for radix, _ in shape)
    indicators = [
        d == np.arange(n)[:, None] for d, (_, n) in zip(digits, shape, strict=True)
    ]
    return np.concatenate(indicators, dtype=np.float64)
