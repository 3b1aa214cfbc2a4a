"""Networks with known conditional probability tables (CPTs)."""

from collections.abc import Callable
from numbers import Integral, Real

import numpy as np
import pandas as pd
from sklearn.utils import check_scalar

from .._data.schema import Schema
from .._distributions.network import Network
from .._estimators.bayesian_network import BayesianNetworkEstimator
from .._model.configurations import check_table_sizes, get_table_shapes
from .._model.graph import Graph
from .._model.messages import check_option
from .._model.random import make_numpy_generator
from .._model.types import Name, Seed
from ..tables import from_function, noisy_or


def load_asia() -> BayesianNetworkEstimator:
    """Return the Asia network of seven binary variables.

    This is the chest clinic of Lauritzen and Spiegelhalter (1988) without its
    "either" node, as Rabaey, De Boom and Demeester (2022) use it.

    Returns
    -------
    BayesianNetworkEstimator
        Fitted, with the true CPTs.

    Examples
    --------
    >>> from sknbn.datasets import load_asia
    >>> load_asia().query("lung", {"smoke": "yes", "xray": "yes"}).round(3).to_dict()
    {'yes': 0.646, 'no': 0.354}
    """
    tables = {
        "asia": _make_yes_no_cpt(lambda: 0.01),
        "smoke": _make_yes_no_cpt(lambda: 0.5),
        "bronc": _make_yes_no_cpt(lambda smoke: 0.6 if smoke else 0.3, "smoke"),
        "dysp": _make_yes_no_cpt(_get_dyspnoea_probability, "bronc", "lung", "tub"),
        "lung": _make_yes_no_cpt(lambda smoke: 0.1 if smoke else 0.01, "smoke"),
        "tub": _make_yes_no_cpt(lambda asia: 0.05 if asia else 0.01, "asia"),
        "xray": _make_yes_no_cpt(
            lambda lung, tub: 0.98 if lung or tub else 0.05, "lung", "tub"
        ),
    }
    return BayesianNetworkEstimator.from_tables(tables)


def make_network(
    n_variables: int = 10,
    *,
    n_states: int | tuple[int, int] = 2,
    n_parents: int = 2,
    n_causes: int | None = None,
    tables: str = "dirichlet",
    concentration: float = 1.0,
    random_state: Seed = None,
) -> BayesianNetworkEstimator:
    """Return a random network over the variables "x0", "x1", ...

    Parameters
    ----------
    n_variables : int, default=10
        The number of variables.
    n_states : int or (int, int), default=2
        Each variable's number of states, or the minimum and the maximum. The labels
        are 0, 1, ...
    n_parents : int, default=2
        The number of parents of each variable, sampled from the preceding variables.
    n_causes : int, optional
        Makes a bipartite graph: the number of roots, which are the only parents.
    tables : {"dirichlet", "noisy-or"}, default="dirichlet"
        With "dirichlet", each row of each CPT is sampled independently. "noisy-or"
        needs two states, and samples uniformly: a root's P(1) from 0.05 to 0.3, each
        parent's strength from 0.2 to 0.9, and the leak from 0.01 to 0.05.
    concentration : float, default=1.0
        The Dirichlet concentration; lower values give more deterministic CPTs.
    random_state : int, RandomState or Generator, optional
        Seeds the graph and the CPTs.

    Returns
    -------
    BayesianNetworkEstimator
        Fitted, with the true CPTs.

    Examples
    --------
    Forty diseases and a hundred findings, too dense for exact inference:

    >>> from sknbn.datasets import make_network
    >>> network = make_network(
    ...     140, n_causes=40, n_parents=6, tables="noisy-or", random_state=0
    ... )
    >>> network.dag_.number_of_edges()
    600
    """
    check_scalar(n_variables, "n_variables", Integral, min_val=1)
    check_scalar(n_parents, "n_parents", Integral, min_val=0)
    if n_causes is not None:
        check_scalar(n_causes, "n_causes", Integral, min_val=0)
    check_scalar(
        concentration, "concentration", Real, min_val=0, include_boundaries="neither"
    )
    check_option("tables", tables, ("dirichlet", "noisy-or"))
    rng = make_numpy_generator(random_state)
    min_states, max_states = np.broadcast_to(n_states, 2)
    check_scalar(min_states, "n_states", Integral, min_val=1)
    if tables == "noisy-or" and not min_states == max_states == 2:
        raise ValueError(f"tables='noisy-or' needs n_states=2; got {n_states}.")
    sizes = rng.integers(min_states, max_states + 1, n_variables).tolist()

    def sample_parents(v: int) -> tuple[int, ...]:
        n_candidates = v if n_causes is None else n_causes * (v >= n_causes)
        parents = rng.choice(n_candidates, min(n_parents, n_candidates), replace=False)
        return tuple(sorted(parents.tolist()))

    graph = Graph(tuple(map(sample_parents, range(n_variables))))
    schema = Schema({f"x{v}": range(size) for v, size in enumerate(sizes)})
    if tables == "noisy-or":
        distributions = {
            name: _sample_noisy_or([schema.names[u] for u in parents], rng)
            for name, parents in zip(schema.names, graph.parents, strict=True)
        }
        return BayesianNetworkEstimator.from_tables(distributions)
    check_table_sizes(graph, sizes, schema.names)
    shapes = get_table_shapes(graph, sizes)
    cpts = [rng.dirichlet([concentration] * k, rows) for rows, k in shapes]
    return BayesianNetworkEstimator.from_network(
        schema, Network.from_tables(graph, cpts)
    )


def _make_yes_no_cpt(probability: Callable[..., float], *parents: str) -> pd.DataFrame:
    """Return a CPT from `probability`, which maps a bool for each parent to P(yes)."""

    def get_distribution(*labels: str) -> dict[str, float]:
        p = probability(*(label == "yes" for label in labels))
        return {"yes": p, "no": 1 - p}

    return from_function(get_distribution, dict.fromkeys(parents, ("yes", "no")))


def _get_dyspnoea_probability(bronc: bool, lung: bool, tub: bool) -> float:
    if lung or tub:
        return 0.9 if bronc else 0.7
    return 0.8 if bronc else 0.1


def _sample_noisy_or(parents: list[Name], rng: np.random.Generator) -> pd.DataFrame:
    leak = rng.uniform(0.01, 0.05) if parents else rng.uniform(0.05, 0.3)
    strengths = dict(zip(parents, rng.uniform(0.2, 0.9, len(parents)), strict=True))
    return noisy_or(strengths, leak=leak, absent=0, present=1)
