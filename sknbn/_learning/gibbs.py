"""Imputation by Gibbs sampling, whose cost does not depend on the graph's treewidth."""

import math
from dataclasses import replace
from typing import Generic

import numpy as np

from .._model.configurations import normalize_rows, ravel_codes
from .._model.graph import Graph
from .._model.records import AnyRecords, Records
from .._model.types import MISSING, Floats, Integers, Mask
from .counts import count_families, count_states
from .posterior import sample_dirichlet
from .priors import DirichletPrior

N_SWEEPS, N_DRAWS = 40, 8
# The limit on the elements of the copied rows, and of a batch of conditionals.
MAX_ELEMENTS = 2**21


def impute_records(
    records: AnyRecords,
    graph: Graph,
    rng: np.random.Generator,
    prior: DirichletPrior | None = None,
) -> AnyRecords:
    """Return complete rows; several completions divide each incomplete row's weight.

    This is stochastic EM under the pseudocounts that the user gave in `prior`, if any.
    """
    if records.find_complete_rows().all():
        return records
    sampler = GibbsSampler(records, graph, rng)
    if prior:
        sampler.set_em_prior(prior)
    return sampler.sample_completions(N_SWEEPS, N_DRAWS)[0]


def sample_missing_values(
    records: AnyRecords,
    graph: Graph,
    rng: np.random.Generator,
    n_sweeps: int,
    n_draws: int,
) -> tuple[AnyRecords, Integers]:
    """Run a new `GibbsSampler` by stochastic EM, unless the rows are complete."""
    if records.find_complete_rows().all():
        return records, np.arange(len(records.weights))
    return GibbsSampler(records, graph, rng).sample_completions(n_sweeps, n_draws)


class GibbsSampler(Generic[AnyRecords]):
    """Samples the missing values of all rows at once, and refits CPTs between sweeps.

    A sweep resamples each missing value given its Markov blanket. The state of the
    chain persists between calls, also when the graph changes.
    """

    #: The counts of each family in the current completion, shaped like its CPT.
    counts: list[Floats]

    def __init__(
        self, records: AnyRecords, graph: Graph, rng: np.random.Generator
    ) -> None:
        self._records, self._sizes, self._rng = records, records.sizes, rng
        self._is_complete = records.find_complete_rows()
        self._complete_records = records.filter_rows(self._is_complete)
        n_copies = _count_copies(records, ~self._is_complete)
        # The source row, weight and current codes of each copy of an incomplete row.
        self._rows = np.arange(len(n_copies)).repeat(n_copies)
        self._weights = records.weights[self._rows] / n_copies[self._rows]
        self._codes = records.codes.take(self._rows, axis=1)
        totals = [count_states(records, [v]) + 1 / n for v, n in enumerate(self._sizes)]
        marginals = [counts / counts.sum() for counts in totals]
        #: One pseudocount per parent configuration, in the child's proportions.
        self.weak_prior = DirichletPrior(marginals)
        #: Each has a variable, and copies in which it is missing.
        self._batches: list[tuple[int, Integers]] = []
        for v in graph.order:
            rows, size = (self._codes[v] == MISSING).nonzero()[0], self._sizes[v]
            self._codes[v, rows] = rng.choice(size, len(rows), p=marginals[v])
            step = max(MAX_ELEMENTS // size, 1)
            self._batches += [
                (v, rows[i : i + step]) for i in range(0, len(rows), step)
            ]
        self.set_graph(graph)
        # The initial values are independent, so the first CPTs use available cases.
        self.counts = count_families(records, graph)

    def set_graph(self, graph: Graph) -> None:
        """Continue from the current completion under another graph."""
        #: Each copy's flat index in each variable's CPT.
        self._cells = np.zeros(self._codes.shape, np.int32)
        #: For each variable, its stride in each CPT that has it as an axis.
        self._strides: list[dict[int, int]] = [{} for _ in self._sizes]
        for v, cells in enumerate(self._cells):
            ravel_codes(self._codes, family := graph.get_family(v), self._sizes, cells)
            for i, u in enumerate(family, 1):
                self._strides[u][v] = math.prod(self._sizes[w] for w in family[i:])
        self._complete_counts = count_families(self._complete_records, graph)
        self._update_counts()
        self._em_pseudocounts = list(self.weak_prior.counts)
        #: For some variables, the CPT cells that stochastic EM must not impute.
        self._zero_cells: dict[int, Mask] = {}

    def set_em_prior(self, prior: DirichletPrior) -> None:
        """Use the arrays of `prior` in stochastic EM. Call it before the first sweep.

        They come from a prior network or a dict, and identify the states of latent
        variables. Named priors have floats, which `weak_prior` replaces.
        """
        for v, given in enumerate(prior.counts):
            if not isinstance(given, np.ndarray):
                continue
            weak = self.weak_prior.counts[v]
            # A tiny pseudocount in every cell would only slow down mixing.
            counts = given if given.ndim else np.maximum(given, weak)
            counts = np.where(counts.any(-1, keepdims=True), counts, weak)
            self._em_pseudocounts[v] = counts
            if (is_zero := counts + self.counts[v] == 0).any():
                self._zero_cells[v] = is_zero

    def sample_completions(
        self, n_sweeps: int, n_draws: int = 1, prior: DirichletPrior | None = None
    ) -> tuple[AnyRecords, Integers]:
        """Run `n_sweeps` sweeps, and return the completions of the last `n_draws`.

        With a `prior`, each sweep samples the CPTs from their posterior: this is data
        augmentation (Tanner and Wong, 1987). With None, it uses their posterior mean
        under `weak_prior`, or that of `set_em_prior`: this is stochastic EM (Celeux and
        Diebolt, 1985).

        Returns the completed rows, among which each original row's weight is divided,
        and the index of the original row of each.
        """
        pseudocounts, draws = prior.counts if prior else self._em_pseudocounts, []
        for sweep in range(n_sweeps):
            tables = [n + a for n, a in zip(self.counts, pseudocounts, strict=True)]
            if prior:
                tables = [sample_dirichlet(table, self._rng) for table in tables]
            # Zeros are approached by annealing: exact ones would trap a chain that
            # starts in an impossible state, and incomplete rows may contradict them.
            for v, is_zero in self._zero_cells.items():
                tables[v] = normalize_rows(tables[v] * ~is_zero) + is_zero / 2**sweep
            self._run_sweep(
                [np.log(t / t.sum(1, keepdims=True)).ravel() for t in tables]
            )
            self._update_counts()
            if sweep >= n_sweeps - n_draws:
                draws.append(self._codes.copy())
        complete = self._complete_records
        codes = np.hstack([complete.codes, *draws])
        weights = np.hstack([complete.weights, *[self._weights / n_draws] * n_draws])
        rows = np.hstack([self._is_complete.nonzero()[0], *[self._rows] * n_draws])
        numbers = {v: values[rows] for v, values in self._records.numbers.items()}
        return replace(complete, codes=codes, weights=weights, numbers=numbers), rows

    def _run_sweep(self, log_tables: list[Floats]) -> None:
        for v, rows in self._batches:
            old, states = self._codes[v, rows], np.arange(self._sizes[v])[:, None]
            shifts, logits = states - old, np.zeros((len(states), len(rows)))
            for child, stride in self._strides[v].items():
                logits += log_tables[child][self._cells[child, rows] + stride * shifts]
            cdf = np.exp(logits - logits.max(0)).cumsum(0)
            new = (cdf < cdf[-1] * self._rng.random(len(rows))).sum(0)
            changed = (new != old).nonzero()[0]
            changed_rows, shift = rows[changed], new[changed] - old[changed]
            self._codes[v, changed_rows] = new[changed]
            for child, stride in self._strides[v].items():
                self._cells[child, changed_rows] += stride * shift

    def _update_counts(self) -> None:
        self.counts = [
            counts
            + np.bincount(cells, self._weights, counts.size).reshape(counts.shape)
            for counts, cells in zip(self._complete_counts, self._cells, strict=True)
        ]


def _count_copies(records: Records, is_incomplete: Mask) -> Integers:
    """Return how many independently sampled copies each row gets; 0 if complete.

    A row of weight w gets about w copies, as far as `MAX_ELEMENTS` allows.
    """
    weights = records.weights * is_incomplete
    weight_per_copy = max(weights.sum() * len(records.sizes) / MAX_ELEMENTS, 1)
    return np.ceil(weights / weight_per_copy).astype(int)
