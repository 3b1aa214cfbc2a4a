"""Networks in formats 1 to 3, which had only CPTs and did not store their prior."""

from typing import Any

from sklearn.frozen import FrozenEstimator

from ..._data.priors import PriorSettings
from ..._distributions.network import Network
from ..._inference.exact.engine import ExactInference
from ..._learning.estimate import ParameterEstimate
from ..._model.serialization import State


def read_tabular_network(state: State) -> Network:
    """Return the network for a graph and its tables."""
    network = Network.from_tables(state["graph"], state["tables"])
    network.validate()
    return network


def upgrade_estimator_state(state: State) -> State:
    """Convert the state of a `BayesianNetworkEstimator` from format 3 to format 4."""
    params, fitted = state["params"], dict(state["fitted"])
    if not fitted:
        return state
    network, counts = fitted.pop("network_"), fitted.pop("counts_")
    n_iter, weight = fitted.pop("n_iter_", None), fitted.pop("expert_weight_", None)
    cases, imputations = fitted.pop("seen_"), fitted.pop("imputations_")
    estimate = ParameterEstimate(network, counts, n_iter, cases, imputations)
    estimate.validate()
    prior = None if counts is None else _read_prior(params, weight)
    fitted |= {"estimate_": estimate, "prior_": prior, "weight_totals_": None}
    return {"params": params, "fitted": fitted}


def _read_prior(params: State, learned_weight: float | None) -> PriorSettings:
    prior: Any = params["prior"]
    prior = prior.estimator if isinstance(prior, FrozenEstimator) else prior
    sample_size = params["equivalent_sample_size"]
    sample_size = None if sample_size == "auto" else sample_size
    if not hasattr(prior, "network_"):
        return PriorSettings(prior, sample_size)
    exact = ExactInference(prior.network_)
    source = PriorSettings.from_network(
        prior.schema_, exact, prior.support_, prior.hidden_, sample_size
    ).source
    return PriorSettings(source, sample_size, learned_weight)
