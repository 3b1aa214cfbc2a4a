"""Small real data sets, the Asia network, and random networks."""

from ._networks import load_asia, make_network
from ._real_data import (
    load_death_penalty,
    load_kidney_stones,
    load_penguins,
    load_titanic,
    load_wisconsin,
)

__all__ = [
    "load_asia",
    "load_death_penalty",
    "load_kidney_stones",
    "load_penguins",
    "load_titanic",
    "load_wisconsin",
    "make_network",
]
