"""Parameters for several graphs, with each family that they share fitted once."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from .._distributions.network import Network
from .._distributions.tabular import TabularDistribution
from .._model.graph import Graph
from .._model.records import Records
from .._model.types import Floats
from .augmentation import CountDeviations
from .counts import count_complete, count_states
from .estimate import ParameterEstimate
from .priors import Prior

# A family with less posterior weight than this hardly affects a query, and gets the
# fast fit. With missing values it gets the full one, as sampling dominates the time.
LOW_WEIGHT = 0.12

#: The axes of a CPT: its parents, then the child.
FamilyAxes = tuple[int, ...]


def fit_shared_families(
    records: Records,
    imputations: Iterable[Sequence[Records]] | None,
    graphs: Sequence[Graph],
    weights: Floats,
    priors: Sequence[Prior],
) -> Iterator[ParameterEstimate]:
    """Fit each graph, given imputations under each if `records` has missing values.

    A family's counts are the mean over the imputations of the graphs that contain it.
    """
    sizes = records.sizes
    graph_families = [[*map(graph.get_family, range(len(graph)))] for graph in graphs]
    family_priors, family_weights = {}, defaultdict[FamilyAxes, float](float)
    for families, weight, prior in zip(graph_families, weights, priors, strict=True):
        for v, family in enumerate(families):
            family_priors[family] = prior, v
            family_weights[family] += weight

    complete_cases = {
        f: count_states(records, f).reshape(-1, sizes[f[-1]]) for f in family_priors
    }
    imputed_counts = [
        {f: np.array([count_complete(rows, f) for rows in tables]) for f in families}
        for families, tables in zip(graph_families, imputations or (), strict=False)
    ]
    counts = dict(complete_cases)
    for f in counts if imputed_counts else ():
        draws = np.vstack(
            [by_family[f] for by_family in imputed_counts if f in by_family]
        )
        counts[f] = draws.mean(0).reshape(complete_cases[f].shape)

    threshold = 0 if imputed_counts else LOW_WEIGHT
    low_weight = {i for i, w in enumerate(family_weights.values()) if w < threshold}
    prior = type(priors[0]).concatenate(list(family_priors.values()), low_weight)
    templates = [
        TabularDistribution.make_uniform([sizes[u] for u in parents], sizes[child])
        for *parents, child in counts
    ]
    fitted = prior.fit_distributions(templates, list(counts.values()))
    distributions = dict(zip(counts, fitted, strict=True))

    for i, (graph, families) in enumerate(zip(graphs, graph_families, strict=True)):
        network = Network(graph, [distributions[f] for f in families])
        expected = [counts[f] for f in families]
        if not imputed_counts:
            yield ParameterEstimate(network, expected)
            continue
        deviations = [imputed_counts[i][f] - counts[f].ravel() for f in families]
        yield ParameterEstimate(
            network,
            expected,
            complete_case_counts=[complete_cases[f] for f in families],
            missing_data=CountDeviations.from_dense(deviations),
        )
