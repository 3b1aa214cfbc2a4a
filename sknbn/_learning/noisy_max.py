"""The structure of a noisy-MAX distribution, chosen from rows before EM fits it.

Two things must be fixed first: the order of the child's states, and each parent's
inactive state, without which the leak is not identifiable. Both come from a pilot fit
in which every state is active and a missing parent is one more state.
"""

from collections.abc import Sequence

import numpy as np

from .._distributions.noisy_max import NoisyMaxDistribution
from .._model.records import Records
from .._model.types import MISSING, Codes, Floats, Integers
from .priors import WEAK_PSEUDOCOUNT

N_PILOT_STEPS = 50
# The log-likelihood that a candidate order must gain over the one before it.
MIN_ORDER_GAIN = 3.0


def initialize_noisy_max(
    sample: Records, family: Sequence[int], orders: Sequence[Integers]
) -> NoisyMaxDistribution:
    """Return a starting point for EM, with the best of the candidate `orders`."""
    *parents, child = family
    rows = sample.filter_rows(sample.codes[child] != MISSING)
    codes = [*(rows.codes[u] - MISSING for u in parents), rows.codes[child]]
    sizes = [rows.sizes[u] + 1 for u in parents]
    pilots = [_fit_pilot(codes, rows.weights, sizes, order) for order in orders]
    scores = [pilot.log_prob(codes) @ rows.weights for pilot in pilots]
    pilot = pilots[np.argmax(scores - MIN_ORDER_GAIN * np.arange(len(orders)))]

    leak, *blocks = np.split(pilot.parameters, np.cumsum([1, *sizes])[:-1])
    levels, effects = np.argsort(pilot.order), []
    for parent_codes, block in zip(codes, blocks, strict=False):
        effect = block[1:].copy()
        is_observed = np.bincount(parent_codes, minlength=len(block))[1:] > 0
        inactive = np.argmin(np.where(is_observed, effect @ levels, np.inf))
        effect[inactive] = levels == 0
        effects.append(effect)
    return NoisyMaxDistribution.from_effects(leak[0], effects, pilot.order)


def _fit_pilot(
    codes: Sequence[Codes], weights: Floats, sizes: Sequence[int], order: Integers
) -> NoisyMaxDistribution:
    # Effects start so weak that all of them together leave the child uncertain.
    effect = np.ones(len(order))
    effect[order[0]] = len(order) * (len(sizes) + 1)
    effect /= effect.sum()
    effects = [np.tile(effect, (size, 1)) for size in sizes]
    pilot = NoisyMaxDistribution.from_effects(effect, effects, order)
    for _ in range(N_PILOT_STEPS):
        statistics = pilot.collect_statistics(codes, weights)
        pilot = pilot.m_step(statistics + WEAK_PSEUDOCOUNT * effect)
    return pilot
