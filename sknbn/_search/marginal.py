"""The marginal likelihood of a graph under a Dirichlet prior."""

import numpy as np
from scipy.special import gammaln

from .._distributions.network import Network
from .._inference.exact.engine import ExactInference
from .._learning.em import ParameterEstimator
from .._learning.priors import DirichletPrior
from .._model.evidence import Evidence
from .._model.graph import Graph
from .._model.records import Records
from .._model.types import Floats


def compute_log_marginal_likelihood(
    records: Records, graph: Graph, prior: DirichletPrior
) -> float:
    """Return the log marginal likelihood.

    With missing values it has no closed form. Cheeseman and Stutz (1996) approximate
    it by that of EM's expected counts, times the ratio of the observed-data likelihood
    to the likelihood of those counts.
    """
    template = Network.make_uniform(graph, records.sizes)
    estimate = ParameterEstimator(prior, random_state=0).fit(template, records)
    network, counts = estimate.network, estimate.counts or []
    total = sum(map(_integrate_table, counts, prior.counts))
    if not records.find_complete_rows().all():
        observed = ExactInference(network).log_likelihood(Evidence(records.codes))
        completed = DirichletPrior(counts).compute_log_density(network.parameters)
        total += float(observed @ records.weights - completed)
    return float(total)


def _integrate_table(counts: Floats, pseudocounts: Floats | float) -> float:
    """Return the Dirichlet-multinomial log marginal likelihood of one CPT."""
    pseudocounts = np.broadcast_to(pseudocounts, counts.shape)
    totals = pseudocounts.sum(1)
    cells = gammaln(pseudocounts + counts) - gammaln(pseudocounts)
    rows = gammaln(totals) - gammaln(totals + counts.sum(1))
    return float(cells.sum() + rows.sum())
