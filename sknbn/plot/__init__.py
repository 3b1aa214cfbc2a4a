"""Plots of graphs and posterior probabilities, drawn with matplotlib."""

try:
    import matplotlib  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "sknbn.plot needs matplotlib, which is sknbn's 'plot' extra. Install it with "
        "'pip install matplotlib'.",
        name=error.name,
    ) from error

from ._agreement import plot_agreement
from ._network import plot_network
from ._posteriors import plot_posteriors

__all__ = ["plot_agreement", "plot_network", "plot_posteriors"]
