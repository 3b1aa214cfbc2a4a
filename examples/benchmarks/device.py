"""The same calls on one CPU thread and on a GPU, with the wall clock.

python examples/benchmarks/device.py
"""

import time
from importlib.resources import files

import numpy as np
import torch

from sknbn import BayesianNetworkEstimator

JOBS = {"alarm": 400_000, "insurance": 100_000, "andes": 4000, "diabetes": 300}


def measure_rate(call, evidence):
    """Return the result and the rows per second of a call, after a warm-up call."""
    call(evidence)
    start = time.perf_counter()
    return call(evidence), len(evidence) / (time.perf_counter() - start)


def compare_devices(name, n_rows):
    path = files("pgmpy") / "utils" / "example_models" / f"{name}.bif.gz"
    network, rng = BayesianNetworkEstimator.read(path), np.random.default_rng(0)
    X = network.sample(n_rows, random_state=0)
    evidence = X.mask(rng.random(X.shape) < rng.random((n_rows, 1)))
    for call in network.predict_proba, network.predict:
        network.set_params(device="cpu")
        expected, slow = measure_rate(call, evidence)
        network.set_params(device="cuda")
        torch.cuda.reset_peak_memory_stats()
        actual, fast = measure_rate(call, evidence)
        assert actual.equals(expected) or np.allclose(actual, expected, 0, 1e-12)
        print(
            f"{name:10}{call.__name__:14}{n_rows:10,} rows {slow:12,.0f} /s on the CPU"
            f"{fast:12,.0f} /s on the GPU {fast / slow:6.1f}x   "
            f"{torch.cuda.max_memory_allocated() / 2**20:,.0f} MiB",
            flush=True,
        )


if __name__ == "__main__":
    torch.set_num_threads(1)
    print(torch.cuda.get_device_name())
    for job in JOBS.items():
        compare_devices(*job)
