"""Expansion of small parametric distributions, such as noisy-MAX, to full CPTs.

A factorized distribution adds auxiliary variables. They enlarge every exact plan and
add variance to the particle filter, so a small distribution is faster as one CPT.
"""

import math

from .._distributions.network import Network
from .._distributions.tabular import TabularDistribution

# The two forms take about equal time at this size, which is 15 binary parents.
MAX_EXPANDED_CELLS = 2**16


def expand_small_distributions(network: Network) -> Network:
    """Return an equivalent network, or `network` itself if nothing is expanded."""
    return (
        network
        if network.is_tabular
        else network.get_derived(_expand_network) or network
    )


def _expand_network(network: Network) -> Network | None:
    expanded = {
        v: TabularDistribution(d.to_table(), d.parent_sizes)
        for v, d in enumerate(network.distributions)
        if not isinstance(d, TabularDistribution)
        and math.prod(d.parent_sizes) * d.size <= MAX_EXPANDED_CELLS
    }
    distributions = [expanded.get(v, d) for v, d in enumerate(network.distributions)]
    return Network(network.graph, distributions) if expanded else None
