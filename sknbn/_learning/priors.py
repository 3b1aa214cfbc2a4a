"""Priors over a network's parameters: their posterior means and their posteriors."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from scipy.special import xlogy

from .._distributions.base import ConditionalDistribution
from .._distributions.tabular import TabularDistribution
from .._model.types import Floats
from .ordered import fit_ordinal_table
from .pooled import fit_pooled_tables
from .posterior import DirichletPosterior, PooledPosterior, TablePosterior
from .proportional_fitting import MARGINAL_CONCENTRATIONS, sample_pseudocounts

# Replaces the pooled prior in EM's first phase, and for distributions other than CPTs.
WEAK_PSEUDOCOUNT = 0.25

Distributions = Sequence[ConditionalDistribution]


@dataclass(frozen=True)
class DirichletPrior:
    """An independent Dirichlet distribution on each parameter row.

    Its methods have the signatures of `PooledPrior`'s, and ignore some arguments.
    """

    #: The pseudocounts of each variable, which broadcast against its parameters.
    counts: Sequence[Floats | float]

    @classmethod
    def concatenate(
        cls, parts: Sequence[tuple[Any, int]], low_weight: Collection[int]
    ) -> Self:
        """Return one prior for several (prior, variable) pairs."""
        return cls([prior.counts[v] for prior, v in parts])

    def fit_distributions(
        self, templates: Distributions, counts: Sequence[Floats]
    ) -> Distributions:
        """Return the posterior means, with the types of `templates`."""
        triples = zip(templates, counts, self.counts, strict=True)
        return [
            template.m_step(n + pseudocounts) for template, n, pseudocounts in triples
        ]

    def make_posteriors(
        self,
        distributions: Distributions,
        counts: Sequence[Floats],
        complete_case_counts: Sequence[Floats],
    ) -> list[TablePosterior]:
        """Return the posterior of each fitted distribution's parameters."""
        return [*map(DirichletPosterior, counts, self.counts)]

    def get_em_prior(self) -> "DirichletPrior":
        """Return the prior under which EM runs to convergence."""
        return self

    def sample_dirichlet_prior(
        self, counts: Sequence[Floats], rng: np.random.Generator
    ) -> "DirichletPrior":
        """Return the prior given sampled hyperparameters; this one has none."""
        return self

    def compute_log_density(self, parameters: Sequence[Floats]) -> float:
        """Return the penalty whose sum with the log-likelihood EM maximizes."""
        return sum(term.sum() for term in map(xlogy, self.counts, parameters))


@dataclass(frozen=True)
class PooledPrior:
    """A hierarchical prior that shrinks each CPT row towards a log-linear model."""

    parent_sizes: Sequence[Sequence[int]]
    #: For each family with an ordinal member: which are ordinal, the child last.
    ordered: Mapping[int, Sequence[bool]] = field(default_factory=dict)
    #: The CPTs that have so little weight in an average that a fast fit suffices.
    low_weight: Collection[int] = ()

    @classmethod
    def concatenate(
        cls, parts: Sequence[tuple[Any, int]], low_weight: Collection[int]
    ) -> Self:
        """Return one prior for several (prior, variable) pairs."""
        ordered = {i: p.ordered[v] for i, (p, v) in enumerate(parts) if v in p.ordered}
        return cls([prior.parent_sizes[v] for prior, v in parts], ordered, low_weight)

    def fit_distributions(
        self, templates: Distributions, counts: Sequence[Floats]
    ) -> Distributions:
        """Return the posterior means, with the types of `templates`."""
        sizes, fitted = self.parent_sizes, {}
        for v, template in enumerate(templates):
            if not isinstance(template, TabularDistribution):
                fitted[v] = template.m_step(counts[v] + WEAK_PSEUDOCOUNT)
            elif v in self.ordered:
                table = fit_ordinal_table(counts[v], sizes[v], self.ordered[v])
                if table is not None:
                    fitted[v] = template.with_parameters(table)
        nominal = [v for v in range(len(counts)) if v not in fitted]
        tables = fit_pooled_tables(
            [counts[v] for v in nominal],
            [sizes[v] for v in nominal],
            {i for i, v in enumerate(nominal) if v in self.low_weight},
        )
        for v, table in zip(nominal, tables, strict=True):
            fitted[v] = templates[v].with_parameters(table)
        return [fitted[v] for v in range(len(counts))]

    def make_posteriors(
        self,
        distributions: Distributions,
        counts: Sequence[Floats],
        complete_case_counts: Sequence[Floats],
    ) -> list[TablePosterior]:
        """Return the posterior of each fitted distribution's parameters."""
        return [
            PooledPosterior(
                counts[v],
                complete_case_counts[v],
                distribution.to_table(),
                sizes,
                self.ordered.get(v, [False] * len(sizes))[: len(sizes)],
            )
            if isinstance(distribution, TabularDistribution)
            else DirichletPosterior(counts[v], WEAK_PSEUDOCOUNT)
            for v, (distribution, sizes) in enumerate(
                zip(distributions, self.parent_sizes, strict=True)
            )
        ]

    def get_em_prior(self) -> DirichletPrior:
        """Return a weak Dirichlet prior, as a pooled M-step costs many E-steps."""
        return DirichletPrior([WEAK_PSEUDOCOUNT] * len(self.parent_sizes))

    def sample_dirichlet_prior(
        self, counts: Sequence[Floats], rng: np.random.Generator
    ) -> DirichletPrior:
        """Return the Dirichlet prior given hyperparameters drawn from their posterior.

        The model is that of the structure score, where an ordinal child has a trend.
        """
        pseudocounts = []
        for v, sizes in enumerate(self.parent_sizes):
            ordered = self.ordered.get(v, [False])
            trend = (
                fit_ordinal_table(counts[v], sizes, ordered) if ordered[-1] else None
            )
            pseudocounts.append(
                sample_pseudocounts(counts[v], sizes, rng)
                if trend is None
                else MARGINAL_CONCENTRATIONS[-1] * trend
            )
        return DirichletPrior(pseudocounts)


Prior = DirichletPrior | PooledPrior
