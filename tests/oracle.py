"""Reference results by enumeration, and small networks for tests."""

import itertools
from importlib.resources import files

import numpy as np
import pandas as pd
from hypothesis import strategies as st
from pgmpy.factors.discrete import TabularCPD
from pgmpy.models import DiscreteBayesianNetwork

from sknbn import BayesianNetworkEstimator


def make_network_from_tables(tables, **params):
    """Build a network from {name: (parents, CPT rows)}, with states 0, 1, ..."""
    model = DiscreteBayesianNetwork()
    model.add_nodes_from(tables)
    sizes = {name: len(rows[0]) for name, (_, rows) in tables.items()}
    for name, (parents, rows) in tables.items():
        model.add_edges_from((parent, name) for parent in parents)
        parent_sizes = [sizes[parent] for parent in parents]
        model.cpds.append(
            TabularCPD(name, sizes[name], np.transpose(rows), parents, parent_sizes)
        )
    return BayesianNetworkEstimator.from_pgmpy(model, **params)


def load_benchmark_network(name, **params):
    path = files("pgmpy") / "utils" / "example_models" / f"{name}.bif.gz"
    return BayesianNetworkEstimator.read(path, **params)


def make_sprinkler(**params):
    return make_network_from_tables(
        {
            "cloudy": ([], [[0.5, 0.5]]),
            "sprinkler": (["cloudy"], [[0.5, 0.5], [0.9, 0.1]]),
            "rain": (["cloudy"], [[0.8, 0.2], [0.2, 0.8]]),
            "wet": (
                ["sprinkler", "rain"],
                [[1, 0], [0.1, 0.9], [0.1, 0.9], [0.01, 0.99]],
            ),
        },
        **params,
    )


@st.composite
def random_tables(draw, zeros=True):
    """Draw the tables of a small network, with its variables and parents shuffled."""
    rng = np.random.default_rng(draw(st.integers(0, 2**32 - 1)))
    sizes = rng.choice([1, 2, 2, 2, 3, 3, 4], draw(st.integers(1, 7)))
    zero_fraction = draw(st.sampled_from([0, 0.3])) if zeros else 0
    tables = {}
    for v, size in enumerate(sizes):
        parents = rng.permutation(v)[: rng.integers(4)]
        rows = rng.random((sizes[parents].prod(), size)) + 0.05
        if rng.random() < 0.6:
            rows[
                (rng.random(rows.shape) < zero_fraction) & (rows < rows.max(1)[:, None])
            ] = 0
        tables[f"v{v}"] = [f"v{p}" for p in parents], rows / rows.sum(1, keepdims=True)
    return {str(name): tables[name] for name in rng.permutation(list(tables))}


def enumerate_joint(tables):
    """Return every complete row, and its probability."""
    sizes = {name: len(rows[0]) for name, (_, rows) in tables.items()}
    configurations = pd.DataFrame(
        itertools.product(*map(range, sizes.values())), columns=[*sizes]
    )
    probabilities = np.ones(len(configurations))
    for name, (parents, rows) in tables.items():
        table = np.reshape(rows, [sizes[n] for n in (*parents, name)])
        probabilities *= table[tuple(configurations[n] for n in (*parents, name))]
    return configurations, probabilities


def match_evidence(configurations, evidence):
    """Return which configurations match each row, shaped (rows, configurations)."""
    observed = evidence.reindex(columns=configurations.columns).to_numpy(float)[:, None]
    return ((observed == configurations.to_numpy()) | np.isnan(observed)).all(2)


def mask_values(X, fraction, seed=0):
    """Mask a random `fraction` of the cells: a number, or a column with one per row."""
    return X.mask(np.random.default_rng(seed).random(X.shape) < fraction)


def make_random_evidence(configurations, seed):
    """Return rows, possibly impossible, with varied missingness by column."""
    fractions = np.random.default_rng(seed).choice(
        [0, 0.5, 0.5, 1], configurations.shape[1]
    )
    return mask_values(
        configurations.sample(20, replace=True, random_state=seed), fractions, seed
    )


def make_random_likelihoods(configurations, index, seed):
    """Return soft evidence on up to three variables, with zeros and NaN rows."""
    rng, blocks = np.random.default_rng(seed), {}
    for name in configurations.columns[rng.permutation(configurations.shape[1])[:3]]:
        shape = len(index), configurations[name].max() + 1
        weights = rng.random(shape)
        weights[(rng.random(shape) < 0.3) & (weights < weights.max(1)[:, None])] = 0
        weights[rng.random(len(index)) < 0.3] = np.nan
        blocks[name] = pd.DataFrame(weights * 10.0 ** rng.integers(-5, 5), index)
    return pd.concat(blocks, axis=1)


def compute_likelihood_weights(configurations, likelihoods):
    """Return each row's likelihood of each configuration, scaled to a maximum of 1."""
    weights = np.ones((len(likelihoods), len(configurations)))
    for name in likelihoods.columns.unique(0):
        block = likelihoods[name].fillna(1).to_numpy()
        weights *= (block / block.max(1, keepdims=True))[:, configurations[name]]
    return weights
