"""The choice of a method for each group. It depends on that group alone."""

from collections.abc import Callable, Iterator

import numpy as np

from ..._model.errors import IntractableError
from ..._model.types import Mask
from ..base import MAX_ENUMERATED
from .elimination import EliminationPosterior, split_by_pattern
from .enumeration import enumerate_posterior
from .groups import MAX_CELLS, Partition
from .importance import ImportanceSampler
from .posterior import Posterior

# Up to 2**this many configurations, enumeration is faster than planning an elimination.
MAX_ENUMERATED_BITS = 13


def solve_groups(
    partition: Partition,
    is_selected: Mask,
    read: Callable[[Posterior], None],
    sampler: ImportanceSampler | None,
) -> Iterator[Posterior]:
    """Pass each selected group's posterior to `read`, and then yield it.

    Without a `sampler`, groups that have no exact posterior are skipped.
    """
    bits = np.ceil(partition.log2_configurations.round(9)).astype(np.intp)
    is_small = partition.is_conditional_gaussian & (bits <= MAX_ENUMERATED_BITS)
    n_cells = 2.0**bits * partition.n_members * partition.n_latent
    is_small &= partition.is_discrete | (bits == 0) | (n_cells <= MAX_CELLS)
    for is_discrete in True, False:
        mask = is_selected & is_small & (partition.is_discrete == is_discrete)
        for n_particles in 2 ** np.unique(bits[mask]):
            labels = np.flatnonzero(mask & (2 ** bits.clip(max=62) == n_particles))
            n_equations = 1 if is_discrete else partition.n_members[labels].max()
            for groups in partition.iterate_batches(labels, n_particles * n_equations):
                read(posterior := enumerate_posterior(groups, n_particles))
                yield posterior

    is_large, inexact = is_selected & ~is_small, []
    labels = np.flatnonzero(is_large & partition.is_discrete)
    for batch in partition.iterate_batches(labels, MAX_ENUMERATED):
        for groups in split_by_pattern(batch):
            try:
                read(eliminated := EliminationPosterior(groups))
            except IntractableError:
                inexact += partition.labels[groups.variables[0], groups.rows].tolist()
            else:
                yield eliminated

    if sampler is not None:
        labels = np.flatnonzero(is_large & ~partition.is_discrete)
        labels = np.append(labels, inexact).astype(np.intp)
        for groups in partition.iterate_batches(labels, 2 * sampler.initial_particles):
            for posterior in sampler.estimate_posteriors(groups):
                read(posterior)
                yield posterior
