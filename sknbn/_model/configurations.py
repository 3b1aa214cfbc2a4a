"""Joint states (configurations) of discrete variables, the last variable fastest."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from .errors import IntractableError
from .graph import Graph
from .types import Codes, Floats, Name

MAX_TABLE_CELLS = 2**25


def ravel_codes(
    codes: Any, variables: Iterable[int], sizes: Sequence[int], out: Any
) -> Any:
    """Return the index of each row's configuration of `variables`.

    The index is accumulated in `out`, an array or tensor of sufficiently wide integers.
    """
    for v in variables:
        out *= sizes[v]
        out += codes[v]
    return out


def enumerate_states(sizes: Iterable[int]) -> Codes:
    """Return all configurations, shaped (variables, configurations)."""
    radix = np.fromiter(sizes, np.int64)[:, None]
    strides = radix.prod() // radix.cumprod(0)
    return np.arange(radix.prod()) // strides % radix


def normalize_rows(weights: Floats) -> Floats:
    """Scale each row to sum to 1. A row of zeros becomes uniform."""
    totals = weights.sum(1, keepdims=True)
    uniform = np.full(weights.shape, 1 / weights.shape[1])
    return np.divide(weights, totals, out=uniform, where=totals > 0)


def get_table_shapes(graph: Graph, sizes: Sequence[int]) -> list[tuple[int, int]]:
    """Return the numbers of parent configurations and of states of each CPT."""
    return [
        (math.prod(sizes[p] for p in parents), size)
        for parents, size in zip(graph.parents, sizes, strict=True)
    ]


def check_table_size(parent_sizes: Sequence[int], size: int, subject: str) -> None:
    """Raise `IntractableError` if a CPT is too large; `subject` names it."""
    if (n_cells := math.prod(parent_sizes) * size) > MAX_TABLE_CELLS:
        count = f"{n_cells:,}" if n_cells < 2**64 else f"2^{n_cells.bit_length() - 1}"
        raise IntractableError(
            f"{subject} would have {count} cells, from its {len(parent_sizes)} "
            f"parents; the limit is {MAX_TABLE_CELLS:,}. Give it fewer parents, or use "
            "a noisy-MAX distribution, which needs a full table only for export and "
            "sensitivity analysis."
        )


def check_table_sizes(
    graph: Graph, sizes: Sequence[int], names: Sequence[Name]
) -> None:
    """Raise `IntractableError` if the CPT of any variable is too large."""
    for parents, size, name in zip(graph.parents, sizes, names, strict=True):
        check_table_size([sizes[p] for p in parents], size, f"The table of {name!r}")
