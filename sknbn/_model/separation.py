"""D-separation for batches of queries, and sampling of conditional independences."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .graph import Graph
from .types import MISSING, Codes, Integers, Mask


def find_d_connected(graph: Graph, sources: Integers, observed: Mask) -> Mask:
    """Return which variables each source is d-connected to, by Bayes-ball.

    `observed` and the result have shape (variables, queries). An observed variable is
    tested given the other observed ones. Each query is one bit of a Python integer, so
    one pass over the edges processes thousands of them. See Shachter (1998).
    """
    observed_bits = _pack_bits(observed)
    # For each variable, the queries that have visited it from a child or from a parent.
    from_child = _pack_bits(sources == np.arange(len(graph))[:, None])
    from_parent = [0] * len(graph)
    previous = None
    while previous != from_parent:
        previous = list(from_parent)
        for v in reversed(graph.order):
            if to_parents := (from_child[v] & ~observed_bits[v]) | (
                from_parent[v] & observed_bits[v]
            ):
                for parent in graph.parents[v]:
                    from_child[parent] |= to_parents
        for v in graph.order:
            for parent in graph.parents[v]:
                from_parent[v] |= (
                    from_child[parent] | from_parent[parent]
                ) & ~observed_bits[parent]
    return _unpack_bits(
        [a | b for a, b in zip(from_child, from_parent, strict=True)], len(sources)
    )


class Contrasts(NamedTuple):
    """Pairs of rows that differ only in Y, where X ⊥ Y given the observed variables."""

    x: Integers
    first: Codes
    second: Codes


def sample_contrasts(
    graph: Graph, sizes: Sequence[int], observed: Mask, rng: np.random.Generator
) -> Contrasts | None:
    """Sample one contrast for each column of `observed`, or return None if none exists.

    Enumerating all conditional independences takes exponential time. Instead, each
    column is a candidate conditioning set and gets a random Y. The sample is uniform
    over the independences that these candidates have.
    """
    n_states, n = np.array(sizes)[:, None], observed.shape[1]
    y: Integers = rng.integers(len(graph), size=(n,))
    # In a nearly complete graph, only the parents of Y may separate it from a variable.
    for conditioning in observed, _make_parent_mask(graph, y):
        conditioning = conditioning & (y != np.arange(len(graph))[:, None])
        is_separated = ~find_d_connected(graph, y, conditioning) & ~conditioning
        is_separated &= (n_states > 1) & (n_states[y, 0] > 1)
        if is_separated.any():
            break
    else:
        return None
    x, queries = np.divmod(rng.choice(np.flatnonzero(is_separated), n), n)
    y, states = y[queries], (rng.random(conditioning.shape) * n_states).astype(np.int64)
    first = np.where(conditioning[:, queries], states, MISSING)
    second, y_indices, size = first.copy(), (y, np.arange(n)), n_states[y, 0]
    first[y_indices] = states[y_indices]
    second[y_indices] = (states[y_indices] + rng.integers(1, size)) % size
    return Contrasts(x, first, second)


def _make_parent_mask(graph: Graph, variables: Integers) -> Mask:
    mask = np.zeros((len(graph), len(variables)), bool)
    for parent, child in graph.edges:
        mask[parent] |= variables == child
    return mask


def _pack_bits(mask: Mask) -> list[int]:
    return [int.from_bytes(row.tobytes()) for row in np.packbits(mask, axis=1)]


def _unpack_bits(bits: list[int], n: int) -> Mask:
    packed = np.frombuffer(b"".join(row.to_bytes(-(-n // 8)) for row in bits), np.uint8)
    return np.unpackbits(packed.reshape(len(bits), -1), axis=1, count=n).view(bool)
