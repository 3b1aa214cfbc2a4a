"""Sampling graphs from their posterior, by order MCMC over a growing set of families.

The set starts with the neighbours of a search's graph. Each round of a tempered burn-in
adds the neighbours of the families that have a high posterior probability. The set is
then fixed, and a family outside it has probability 0.
"""

import math
from collections.abc import Callable, Iterable
from itertools import combinations
from typing import NamedTuple

import numpy as np

from .._learning.counts import merge_and_shuffle
from .._learning.gibbs import GibbsSampler
from .._learning.priors import Prior
from .._model.graph import Graph
from .._model.records import Records
from .._model.types import MISSING, Floats
from .constraints import Family, Parents, StructureConstraints, remove_parent
from .neighbourhood import Extension, Neighbourhood
from .order_mcmc import OrderSampler, sample_positions
from .scorer import Scorer

# A variable's prior expected number of neighbours, if there are many variables.
PRIOR_DEGREE = 8
# Every subset of a variable's first candidates is scored, so that with up to five
# variables the posterior covers every graph.
N_EXHAUSTIVE_CANDIDATES = 4
# A round adds up to about this many families per variable, as neighbours of the
# families whose probability is above the minimum.
NEW_FAMILIES_PER_ROUND, MIN_FAMILY_PROBABILITY = 24, 0.01
# The rounds cool from this temperature to 1, so that chains leave the search's optimum.
INITIAL_TEMPERATURE = 8
# The temperature of the graphs under which missing values are imputed.
IMPUTATION_TEMPERATURE = 4
# A parent set is dropped if it scores this much less than one of its subsets.
SCORE_PRUNING_MARGIN = 6
# The number of chains times the number of families, and the minimum of the former.
CHAIN_BUDGET, MIN_CHAINS = 2**14, 8
# The number of sampling sweeps for each round of burn-in.
SWEEPS_PER_ROUND = 6
MAX_GRAPHS_PER_SWEEP = 1024
# The Gibbs sweeps over the missing values for each imputation.
N_IMPUTATION_SWEEPS = 6
# There is one imputation per this fraction of the most incomplete variable's values.
MISSING_FRACTION_PER_IMPUTATION, MAX_IMPUTATIONS = 0.025, 16


class GraphSample(NamedTuple):
    """Graphs from the posterior, and the state in which sampling ended."""

    graphs: list[Graph]
    #: Shaped (parents, children). They are exact given each sampled order.
    edge_probabilities: Floats
    #: The scorer of the last completion.
    scorer: Scorer
    #: The sampler of missing values, if there are any.
    imputer: GibbsSampler[Records] | None = None


def compute_default_edge_penalty(constraints: StructureConstraints) -> float:
    """Return the negative log prior odds of an edge that an order allows."""
    return math.log(max((len(constraints.varying_variables) - 1) / PRIOR_DEGREE, 1))


def sample_graphs(
    records: Records,
    make_scorer: Callable[[Records], Scorer],
    make_prior: Callable[[Graph], Prior],
    start: Graph,
    edge_penalty: float,
    n_rounds: int,
    rng: np.random.Generator,
) -> GraphSample:
    """Sample graphs; with missing values, alternate that with imputation.

    `make_prior` must give the prior on CPTs that the score assumes. Under a weaker one,
    imputed values would exaggerate spurious edges, and the next graphs would keep them.
    """
    n_sweeps = n_rounds * SWEEPS_PER_ROUND
    if records.find_complete_rows().all():
        sampler = _GraphSampler(
            make_scorer(records), start, edge_penalty, n_rounds, rng
        )
        return GraphSample(*sampler.sample_graphs(n_sweeps), sampler.scorer)
    imputer = GibbsSampler(records, start, rng)
    imputer.sample_completions(N_IMPUTATION_SWEEPS)  # Burn-in.

    def make_imputed_scorer(graph: Graph) -> Scorer:
        imputer.set_graph(graph)
        prior = make_prior(graph).sample_dirichlet_prior(imputer.counts, rng)
        completed, _ = imputer.sample_completions(N_IMPUTATION_SWEEPS, prior=prior)
        return make_scorer(merge_and_shuffle(completed))

    scorer = make_imputed_scorer(start)
    sampler = _GraphSampler(scorer, start, edge_penalty, n_rounds, rng)
    n_missing = (records.codes == MISSING) @ records.weights
    max_fraction = n_missing.max() / records.weights.sum()
    n_imputations = min(
        math.ceil(max_fraction / MISSING_FRACTION_PER_IMPUTATION), MAX_IMPUTATIONS
    )
    graphs, edge_probabilities = list[Graph](), np.zeros((len(start), len(start)))
    for imputation in range(n_imputations):
        if imputation:
            sampler.set_scorer(make_imputed_scorer(sampler.sample_imputation_graph()))
        new, probabilities = sampler.sample_graphs(math.ceil(n_sweeps / n_imputations))
        graphs += new
        edge_probabilities += probabilities / n_imputations
    return GraphSample(graphs, edge_probabilities, sampler.scorer, imputer)


class _GraphSampler:
    """Order MCMC on complete rows, with the set of families that it sums over."""

    def __init__(
        self,
        scorer: Scorer,
        start: Graph,
        edge_penalty: float,
        n_rounds: int,
        rng: np.random.Generator,
    ) -> None:
        """Collect the families, during `n_rounds` rounds of tempered burn-in."""
        self.scorer, self._edge_penalty, self._rng = scorer, edge_penalty, rng
        #: An ordered set.
        self._families: dict[Family, None] = {}
        self._neighbourhood = Neighbourhood(scorer)
        for v, required in enumerate(scorer.constraints.required.parents):
            first = list(self._neighbourhood.candidates[v])[:N_EXHAUSTIVE_CANDIDATES]
            self._add_families(
                self._neighbourhood.make_extension(v, required, subset)
                for size in range(len(first) + 1)
                for subset in combinations(first, size)
            )
        self._add_neighbours(list(enumerate(start.parents)), [start], math.inf)
        n_chains = max(CHAIN_BUDGET // len(self._families), MIN_CHAINS)
        positions = sample_positions(start, n_chains, rng)
        for temperature in np.geomspace(
            INITIAL_TEMPERATURE, 1, n_rounds, endpoint=False
        ):
            chains = self._make_chains(positions, temperature)
            (probabilities,), positions = chains.run_sweeps(1, rng), chains.positions
            means = probabilities.mean(1)
            n_probable = np.count_nonzero(means > MIN_FAMILY_PROBABILITY)
            ranked = np.argsort(-means, kind="stable")[:n_probable]
            self._add_neighbours(
                [chains.families[i] for i in ranked],
                chains.sample_graphs(probabilities[:, :2], rng),
                NEW_FAMILIES_PER_ROUND * len(start),
            )
        self._chains = self._make_chains(positions)

    def sample_graphs(self, n_sweeps: int) -> tuple[list[Graph], Floats]:
        """Return sampled graphs, and the posterior probability of each edge."""
        chains, graphs, means = self._chains, list[Graph](), []
        for probabilities in chains.run_sweeps(n_sweeps, self._rng):
            means.append(probabilities.mean(1))
            subsample = probabilities[:, :MAX_GRAPHS_PER_SWEEP]
            graphs += chains.sample_graphs(subsample, self._rng)
        edge_probabilities = np.zeros((len(graphs[0]),) * 2)
        for (v, parents), mean in zip(chains.families, np.mean(means, 0), strict=True):
            edge_probabilities[list(parents), v] += mean
        return graphs, edge_probabilities

    def sample_imputation_graph(self) -> Graph:
        """Return the union of two tempered samples that have the same order.

        Values imputed under one probable graph favour that graph over its alternatives,
        so the chain would mix slowly. A denser graph favours none of its subgraphs.
        """
        chain = self._make_chains(self._chains.positions[:, :1], IMPUTATION_TEMPERATURE)
        (probabilities,) = chain.run_sweeps(1, self._rng)
        first, second = chain.sample_graphs(probabilities[:, [0, 0]], self._rng)
        unions = map(
            self._neighbourhood.make_extension,
            range(len(first)),
            first.parents,
            second.parents,
        )
        return Graph(tuple(parents for _, _, parents in unions))

    def set_scorer(self, scorer: Scorer) -> None:
        """Continue the chains on another completion of the rows."""
        self.scorer = scorer
        self._chains = self._make_chains(self._chains.positions)

    def _add_families(self, extensions: Iterable[Extension]) -> None:
        self._families.update(((v, parents), None) for v, _, parents in extensions)

    def _add_neighbours(
        self, families: list[Family], graphs: list[Graph], max_new: float
    ) -> None:
        """Add the reversals of `graphs`, then neighbours of `families` in order."""
        max_families = len(self._families) + max_new
        for graph in graphs:
            self._add_families(self._neighbourhood.propose_reversals(graph))
        for family in families:
            if len(self._families) > max_families:
                break
            self._neighbourhood.screen_families([family])
            self._add_families(self._neighbourhood.propose_neighbours(*family))

    def _make_chains(self, positions: Floats, temperature: float = 1) -> OrderSampler:
        """Score the families, and build a sampler over those that are not pruned."""
        families = list(self._families)
        scores = dict(zip(families, self.scorer.score_families(families), strict=True))
        kept: list[dict[Parents, float]] = [{} for _ in positions]
        # For each family, the best score of its parent set or any subset.
        best_scores: dict[Family, float] = {}
        for v, parents in sorted(families, key=lambda family: len(family[1])):
            score = scores[v, parents] - self._edge_penalty * len(parents)
            subset_scores = (
                best_scores.get((v, remove_parent(parents, u)), -math.inf)
                for u in parents
            )
            best_scores[v, parents] = max([score, *subset_scores])
            if score > best_scores[v, parents] - SCORE_PRUNING_MARGIN:
                kept[v][parents] = score / temperature
        return OrderSampler(kept, positions)
