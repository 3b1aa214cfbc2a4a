"""Detection of impossible evidence by arc consistency (Mackworth, 1977)."""

import numpy as np

from ..._distributions.network import Network
from ..._model.evidence import Evidence


def is_refuted(network: Network, row: Evidence) -> bool:
    """Return whether arc consistency proves one row impossible; False proves nothing.

    A state is removed from its domain if some CPT is zero for it under all remaining
    states of the rest of the family.
    """
    domains = [
        np.flatnonzero(row.get_state_weights(v, n)) for v, n in enumerate(network.sizes)
    ]
    n_states = None
    while n_states != (n_states := sum(map(len, domains))) and all(map(len, domains)):
        for v in network.variables_with_zeros:
            family, table = network.scopes[v], network.arrays[v]
            supported = np.nonzero(table[np.ix_(*(domains[u] for u in family))])
            for u, states in zip(family, supported, strict=True):
                domains[u] = domains[u][np.unique(states)]
    return not all(map(len, domains))
