"""Structure scores and order-based search, against direct reference computations."""

import itertools
import math
from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import gammaln, logsumexp, xlogy

from sknbn._learning import proportional_fitting
from sknbn._learning.gibbs import impute_records
from sknbn._learning.sparse_counts import iter_count_batches
from sknbn._model.graph import Graph
from sknbn._model.records import Records
from sknbn._search.orders import ParentSetIndex, VariableOrder
from sknbn._search.scores import (
    compute_bdeu_scores,
    compute_bic_scores,
    compute_k2_scores,
)

SEEDS = st.integers(0, 2**32 - 1)


def make_random_records(seed, n_rows):
    rng = np.random.default_rng(seed)
    sizes = tuple(rng.choice([1, 2, 2, 3, 5, 12], 5).tolist())
    codes = [rng.choice(n, n_rows, p=rng.dirichlet(np.ones(n))) for n in sizes]
    tables = [rng.permutation(5)[: rng.integers(1, 5)].tolist() for _ in range(12)]
    weights = rng.integers(1, 4, n_rows).astype(float)
    return Records(sizes, np.array(codes, np.int8), weights), tables


def count_table(records, axes):
    counts = np.zeros([records.sizes[v] for v in axes])
    np.add.at(counts, tuple(records.codes[axes]), records.weights)
    return counts.reshape(-1, counts.shape[-1])


def compute_scores(score, records, tables):
    return np.concatenate(
        [score(cells) for cells in iter_count_batches(records, tables)]
    )


def compute_dirichlet_score(counts, prior):
    prior = np.broadcast_to(prior, counts.shape)
    row_terms = gammaln(prior.sum(1)) - gammaln((prior + counts).sum(1))
    return row_terms.sum() + (gammaln(prior + counts) - gammaln(prior)).sum()


@given(SEEDS, st.sampled_from([2, 50, 3000]))
def test_k2_bdeu_and_bic_match_their_formulas(seed, n_rows):
    records, tables = make_random_records(seed, n_rows)
    expected = []
    for n in map(partial(count_table, records), tables):
        log_likelihood = xlogy(n, n).sum() - xlogy(n.sum(1), n.sum(1)).sum()
        penalty = math.log(n.sum()) / 2 * (n.size - len(n))
        expected.append(
            [
                compute_dirichlet_score(n, 1),
                compute_dirichlet_score(n, 7 / n.size),
                log_likelihood - penalty,
            ]
        )
    scores = (
        compute_k2_scores,
        partial(compute_bdeu_scores, equivalent_sample_size=7),
        compute_bic_scores,
    )
    actual = [compute_scores(score, records, tables) for score in scores]
    np.testing.assert_allclose(np.transpose(actual), expected, atol=1e-7)


@given(SEEDS, st.sampled_from([2, 50, 3000]))
def test_compute_pooled_scores_is_dirichlet_mixture_for_one_parent(seed, n_rows):
    records, _ = make_random_records(seed, n_rows)
    n = count_table(records, [0, 1])
    marginal = (n.sum(0) + 1 / n.shape[1]) / (n.sum() + 1)
    components = [
        compute_dirichlet_score(n, concentration * marginal)
        for concentration in proportional_fitting.MARGINAL_CONCENTRATIONS
    ]
    expected = [
        logsumexp(components) - math.log(len(components)),
        n.sum(0) @ np.log(marginal),
    ]
    actual = compute_scores(
        proportional_fitting.compute_pooled_scores, records, [[0, 1], [1]]
    )
    np.testing.assert_allclose(actual, expected, atol=3e-4 * (n.size + len(n)))


@given(SEEDS, st.sampled_from([2, 50, 3000]))
def test_compute_pooled_scores_is_independent_of_batch(seed, n_rows):
    records, tables = make_random_records(seed, n_rows)
    separate = [
        compute_scores(proportional_fitting.compute_pooled_scores, records, [axes])[0]
        for axes in tables
    ]
    batched = compute_scores(
        proportional_fitting.compute_pooled_scores, records, tables
    )
    np.testing.assert_allclose(batched, separate, atol=1e-7)


@given(SEEDS)
def test_order_sweep_keeps_best_graph_consistent_with_order(seed):
    rng, variables = np.random.default_rng(seed), range(5)
    scores = [
        {
            parents: rng.normal()
            for n in range(4)
            for parents in itertools.combinations(set(variables) - {v}, n)
            if not parents or rng.random() < 0.5
        }
        for v in variables
    ]

    def find_best_parents(order):
        return tuple(
            max(
                (p for p in parent_scores if set(p) <= set(order[: order.index(v)])),
                key=parent_scores.get,
            )
            for v, parent_scores in enumerate(scores)
        )

    def score_graph(graph):
        return sum(
            parent_scores[p]
            for parent_scores, p in zip(scores, graph.parents, strict=True)
        )

    possible = set(map(find_best_parents, itertools.permutations(variables)))
    order = VariableOrder(list(map(ParentSetIndex, scores)), Graph(((),) * 5), rng)
    for temperature in 5, 0, 5, 0, 0:
        before = order.get_best_graph()
        order.run_sweep(temperature)
        assert order.get_best_graph().parents in possible
        assert (
            score_graph(order.get_best_graph())
            >= score_graph(before) - 5 * temperature - 1e-5
        )


def test_impute_records_corrects_selection_bias_in_merged_rows():
    # P(a=1 | b) is 0.2 and 0.7, and a is missing in most of the rows with b=1.
    codes = np.array([[0, 1, 0, 1, -1], [0, 0, 1, 1, 1]], np.int8)
    records = Records((2, 2), codes, np.array([4000.0, 1000, 300, 700, 4000]))
    completed = impute_records(records, Graph(((), (0,))), np.random.default_rng(0))
    expected = np.array([[4000, 1500], [1000, 3500]])
    assert count_table(completed, [0, 1]) == pytest.approx(expected, abs=100)
