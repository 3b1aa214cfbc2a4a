"""Causal effects of interventions, from observational data and a causal graph."""

from ._back_door import find_adjustment_set, is_adjustment_set
from ._effect import causal_effect, effect_interval

__all__ = [
    "causal_effect",
    "effect_interval",
    "find_adjustment_set",
    "is_adjustment_set",
]
