"""Contingency tables of one family against many other variables, in batches."""

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache, partial
from typing import NamedTuple

from .._learning.counts import BatchedContingencyCounter
from .._model.configurations import MAX_TABLE_CELLS
from .._model.records import Records
from .._model.types import Floats, Integers
from .constraints import Parents

# The number of array elements that a batch holds, in every module of this package.
MAX_BATCH_ELEMENTS = 2**22
MAX_CACHE_BYTES = 2**30


class ContingencyBatch(NamedTuple):
    """One family's tables against several other variables, stacked along axis 0."""

    #: The positions of those variables in the `others` that were requested.
    indices: list[int]
    #: Shaped (states of those variables, parent configurations, child states).
    counts: Floats
    #: The number of states of each of those variables, and its offset along axis 0.
    sizes: Integers
    offsets: Integers


class ContingencyCounter:
    """Counts available cases, and caches a packed copy of each list of `others`."""

    def __init__(self, records: Records) -> None:
        self._sizes = records.sizes
        # A short list of variables is packed into about four bytes per row.
        cache_size = MAX_CACHE_BYTES // (4 * len(records.weights) + 2**14)
        self._get_counter = lru_cache(cache_size)(
            partial(BatchedContingencyCounter, records)
        )

    def iter_batches(
        self, child: int, parents: Parents, others: Sequence[int]
    ) -> Iterator[ContingencyBatch]:
        """Yield the table of each of `others`, except those over `MAX_TABLE_CELLS`."""
        sizes = self._sizes
        n_cells = math.prod(sizes[v] for v in (*parents, child))
        max_size = MAX_TABLE_CELLS // n_cells
        countable = [i for i, u in enumerate(others) if sizes[u] <= max_size]
        largest_size = max((sizes[others[i]] for i in countable), default=1)
        batch_size = max(MAX_BATCH_ELEMENTS // (n_cells * largest_size), 1)
        for start in range(0, len(countable), batch_size):
            indices = countable[start : start + batch_size]
            counter = self._get_counter(tuple(others[i] for i in indices))
            counts = counter(parents, child)
            yield ContingencyBatch(indices, counts, counter.sizes, counter.starts)
