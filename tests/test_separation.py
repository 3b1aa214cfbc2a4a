"""Batched d-separation against networkx."""

import itertools

import networkx as nx
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from sknbn._data.graphs import read_graph
from sknbn._model.graph import Graph
from sknbn._model.separation import find_d_connected, sample_contrasts


@given(st.integers(0, 9999))
def test_find_d_connected_matches_networkx(seed):
    rng = np.random.default_rng(seed)
    dag = nx.DiGraph(np.triu(rng.random((9, 9)) < 0.25, 1))
    dag = nx.relabel_nodes(dag, dict(enumerate(rng.permutation(9).tolist())))
    sources = rng.integers(9, size=21)
    observed = (rng.random((9, 21)) < 0.4) & (sources != np.arange(9)[:, None])

    reached = find_d_connected(read_graph(dag, range(9)), sources, observed)

    for query, source in enumerate(sources.tolist()):
        for other in set(dag) - {source}:
            conditioning = set(np.flatnonzero(observed[:, query]).tolist()) - {other}
            assert reached[other, query] != nx.is_d_separator(
                dag, source, other, conditioning
            )


def sample_independences(graph, sizes, n):
    rng = np.random.default_rng(0)
    x, first, second = sample_contrasts(
        graph, sizes, rng.random((len(graph), n)) < 0.5, rng
    )
    assert ((first != second).sum(0) == 1).all()
    assert (first < np.array(sizes)[:, None]).all()
    y, conditioning_masks = (
        (first != second).argmax(0),
        (first == second) & (first >= 0),
    )
    return [
        (frozenset(pair), frozenset(np.flatnonzero(given).tolist()))
        for *pair, given in zip(
            x.tolist(), y.tolist(), conditioning_masks.T, strict=True
        )
    ]


def test_sample_contrasts_is_uniform_over_asia_independences(asia):
    dag = nx.convert_node_labels_to_integers(asia.dag_)
    expected = {
        (frozenset(pair), frozenset(given))
        for pair in itertools.combinations(dag, 2)
        for size in range(6)
        for given in itertools.combinations(set(dag) - set(pair), size)
        if nx.is_d_separator(dag, *pair, set(given))
    }
    sampled = sample_independences(read_graph(dag, range(7)), [2] * 7, 40_000)
    assert len(expected) == 191
    assert set(sampled) == expected
    counts = [sampled.count(relation) for relation in expected]
    assert max(counts) < 2.5 * min(counts)


def test_sample_contrasts_on_complete_and_nearly_complete_graphs():
    complete = tuple(tuple(range(v)) for v in range(30))
    nearly_complete = Graph((*complete[:-1], complete[-1][:-1]))
    expected = frozenset({28, 29}), frozenset(range(28))
    assert set(sample_independences(nearly_complete, [3] * 30, 200)) == {expected}
    observed = np.zeros((30, 200), bool)
    assert (
        sample_contrasts(Graph(complete), [3] * 30, observed, np.random.default_rng(0))
        is None
    )
