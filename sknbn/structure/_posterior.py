"""The posterior over the graphs that satisfy a search's constraints."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from .._data.graphs import read_graph
from .._data.priors import read_prior
from .._data.tables import EncodedTable
from .._learning.counts import merge_and_shuffle
from .._learning.gibbs import GibbsSampler
from .._learning.proportional_fitting import compute_pooled_scores
from .._model.graph import Graph
from .._model.random import allocate_draws
from .._model.records import Records
from .._model.types import Floats
from .._search.batch_pruning import prune_graphs
from .._search.graph_sampling import compute_default_edge_penalty, sample_graphs
from .._search.scorer import Scorer
from .._search.structural_em import restrict_children_of_latents
from ._base import BaseSearch, canonicalize_table, read_search_constraints
from ._options import read_edge_penalty, read_marginal_score, read_max_factor_size
from ._score import ScoreSearch

# The graphs divide about this many completions by weight, but each gets at least two.
N_COMPLETIONS = 32
# The Gibbs sweeps before each completion, and of burn-in after a change of graph.
SWEEPS_PER_COMPLETION = 2


class GraphPosterior(NamedTuple):
    """Weighted graphs that approximate the posterior, indexed like the input table."""

    graphs: list[Graph]
    weights: Floats
    #: Shaped (parents, children), and estimated from all the samples, not `graphs`.
    edge_probabilities: Floats
    #: For each graph, completions of the rows under it; None if the rows are complete.
    completions: Iterator[list[Records]] | None


def sample_graph_posterior(
    search: BaseSearch,
    table: EncodedTable,
    prior: Any,
    equivalent_sample_size: float,
    n_graphs: int,
    rng: np.random.Generator,
) -> GraphPosterior:
    """Sample graphs under a fitted search's constraints, starting from its `dag_`."""
    records = canonicalize_table(table)
    schema, constraints = records.schema, read_search_constraints(search, records)
    constraints = restrict_children_of_latents(constraints, records)
    # Pseudocounts that are given per variable fit only one parent set.
    prior = "k2" if isinstance(prior, Mapping) else prior
    score_function = read_marginal_score(prior, equivalent_sample_size)
    options = search if isinstance(search, ScoreSearch) else ScoreSearch()

    def make_scorer(completed: Records) -> Scorer:
        encoded = EncodedTable.from_codes(schema, completed.codes, completed.weights)
        if score_function is compute_pooled_scores:
            encoded = replace(encoded, ordered=schema.ordinal)
        elif schema.continuous:
            encoded = merge_and_shuffle(encoded.coarsen_bins())
        return Scorer(
            encoded, replace(constraints, sizes=encoded.sizes), score_function
        )

    if (edge_penalty := read_edge_penalty(options.edge_penalty)) is None:
        edge_penalty = compute_default_edge_penalty(constraints)
    start = read_graph(search.dag_, schema.names)
    sample = sample_graphs(
        records,
        make_scorer,
        lambda graph: read_prior(prior, schema, graph, equivalent_sample_size),
        start,
        edge_penalty,
        options.patience,
        rng,
    )
    counts = _resample_graphs(sample.graphs, n_graphs, rng)
    graphs, weights = list(counts), defaultdict[Graph, float](float)
    if options.max_factor_size is not None:
        max_cells = read_max_factor_size(options.max_factor_size)
        graphs = prune_graphs(start, graphs, sample.scorer, max_cells)
    for graph, count in zip(graphs, counts.values(), strict=True):
        weights[graph] += count / len(sample.graphs)
    names = table.schema.names
    indices = schema.get_indices(names)

    def iter_completions(imputer: GibbsSampler[Records]) -> Iterator[list[Records]]:
        # Imputation under another graph would weaken the edges that that one lacks.
        for graph, weight in weights.items():
            imputer.set_graph(graph)
            _burn_in, *draws = (
                imputer.sample_completions(
                    SWEEPS_PER_COMPLETION, prior=imputer.weak_prior
                )[0]
                for _ in range(1 + max(math.ceil(N_COMPLETIONS * weight), 2))
            )
            yield [Records(table.sizes, d.codes[indices], d.weights) for d in draws]

    return GraphPosterior(
        [read_graph(graph.to_networkx(schema.names), names) for graph in weights],
        np.array(list(weights.values())),
        sample.edge_probabilities[np.ix_(indices, indices)],
        iter_completions(sample.imputer) if sample.imputer else None,
    )


def _resample_graphs(
    graphs: list[Graph], n_graphs: int, rng: np.random.Generator
) -> dict[Graph, float]:
    """Return at most `n_graphs` distinct graphs, with unbiased estimates of counts.

    The most frequent keep their counts, and the others are resampled with equal weights
    (the optimal resampling of Fearnhead and Clifford, 2003).
    """
    counts, selected = Counter(graphs), dict[Graph, float]()
    n_remaining = len(graphs)
    for graph, count in counts.most_common(n_graphs):
        if count * (n_graphs - len(selected)) < n_remaining:
            break
        selected[graph], n_remaining = counts.pop(graph), n_remaining - count
    if counts:
        n_draws = n_graphs - len(selected)
        draws = allocate_draws(np.array(list(counts.values()), float), n_draws, rng)
        selected |= dict.fromkeys(compress(counts, draws), n_remaining / n_draws)
    return selected
