"""Enumeration of the variants of queries that differ in a given number of values."""

from collections.abc import Iterable

import numpy as np

from .._model.segments import expand_segments
from .._model.types import MISSING, Codes, Floats, Integers, Name
from ._queries import UniqueQueries


def count_alternatives(queries: UniqueQueries, candidates: Iterable[Name]) -> Integers:
    """Count the states that each value may change to, shaped (variables, queries)."""
    schema, candidate_names = queries.schema, set(candidates)
    is_candidate = [name in candidate_names for name in schema.names]
    n_alternatives = np.where(is_candidate, schema.sizes, 1) - 1
    observed = queries.codes != MISSING
    return n_alternatives.astype(schema.dtype)[:, None] * observed


def count_variants(alternatives: Integers, n_changes: int) -> Floats:
    """Count each query's variants, in floats to avoid integer overflow."""
    # A variant is counted at the column of its last change.
    counts = alternatives.astype(np.float64)
    for _ in range(n_changes - 1):
        counts = alternatives * (counts.cumsum(0) - counts)
    return counts.sum(0)


def enumerate_variants(
    codes: Codes, alternatives: Integers, query_indices: Integers, n_changes: int
) -> tuple[Integers, Integers, Codes]:
    """Return the variants in lexicographic order, for `compute_with_changes`."""
    # A change sets one value to one alternative state. Changes are numbered by query.
    counts = alternatives[:, query_indices].T.astype(np.intp)
    ends = counts.cumsum().reshape(counts.shape)
    entry, alternative, _ = expand_segments(counts.ravel())
    row, column = np.divmod(entry, counts.shape[1])
    code = alternative + (alternative >= codes[column, query_indices[row]])

    # Extend each variant by every change in a later column of the same query.
    changes = np.arange(len(entry))[None]
    for _ in range(n_changes - 1):
        last = changes[-1]
        next_starts = ends[row, column][last]
        prefixes, offsets, _ = expand_segments(ends[row, -1][last] - next_starts)
        changes = np.vstack([changes[:, prefixes], next_starts[prefixes] + offsets])
    return query_indices[row[changes[0]]], column[changes], code[changes]
