"""Benchmark utilities: public networks, evidence, other libraries and timing."""

import functools
import gzip
import tempfile
import time
from importlib.resources import files
from pathlib import Path

import numpy as np
import pyagrum as gum
import torch
from threadpoolctl import threadpool_limits

from sknbn import BayesianNetworkEstimator

TEMP_DIRECTORY = tempfile.TemporaryDirectory()


def use_threads(n):
    """Give every library the same number of threads."""
    torch.set_num_threads(n)
    gum.setNumberOfThreads(n)
    threadpool_limits(n)


@functools.cache
def extract_bif(name):
    """Unpack one of the networks that come with pgmpy."""
    packed = files("pgmpy") / "utils" / "example_models" / f"{name}.bif.gz"
    path = Path(TEMP_DIRECTORY.name, f"{name}.bif")
    path.write_bytes(gzip.decompress(packed.read_bytes()))
    return str(path)


@functools.cache
def load(name):
    return BayesianNetworkEstimator.read(extract_bif(name))


def to_pyagrum(network):
    """Copy a network in full precision; pyAgrum reads files in single precision."""
    peer = gum.BayesNet()
    for name, states in network.states_.items():
        peer.add(gum.LabelizedVariable(name, name, list(map(str, states))))
    for name, table in network.cpts_.items():
        for parent in filter(None, table.index.names[::-1]):
            peer.addArc(parent, name)
        peer.cpt(name).fillWith(table.to_numpy().ravel().tolist())
    return peer


def mask_random_fractions(X, seed=0):
    """Mask a different uniformly random fraction of the cells in each row."""
    rng = np.random.default_rng(seed)
    fraction = rng.random((len(X), 1), np.float32)
    return X.mask(rng.random(X.shape, np.float32) < fraction)


def to_dicts(evidence):
    """Return each row's observed cells, as text."""
    return [
        row.dropna().astype(str).to_dict()
        for _, row in evidence.astype(object).iterrows()
    ]


def query_pyagrum_marginals(make_engine, names, rows):
    """Return the marginals of each row's missing variables, and None for the others."""
    marginals = []
    for row in rows:
        engine = make_engine()
        engine.setEvidence(row)
        engine.makeInference()
        marginals.append(
            [None if n in row else engine.posterior(n).toarray() for n in names]
        )
    return marginals


def compute_max_difference(posteriors, peer_posteriors, names):
    """Return the largest difference between our marginals and pyAgrum's."""
    blocks = [posteriors[name].to_numpy() for name in names]
    return max(
        np.abs(block[i] - marginal).max()
        for i, row in enumerate(peer_posteriors)
        for block, marginal in zip(blocks, row, strict=True)
        if marginal is not None
    )


def time_call(function, repeats=1, clock=time.process_time):
    """Return a function's result, and its best time in seconds.

    The default clock is processor time, which excludes other processes.
    """
    best = np.inf
    for _ in range(repeats):
        start = clock()
        result = function()
        best = min(best, clock() - start)
    return result, best
