"""NumPy and torch generators for a ``random_state``, and categorical sampling."""

import numpy as np
import torch
from sklearn.utils import check_random_state
from torch import Tensor

from .types import MISSING, Floats, Integers, Seed


def make_numpy_generator(seed: Seed) -> np.random.Generator:
    """Return a generator for any ``random_state``.

    As in scikit-learn, None draws a seed from NumPy's global generator, so results
    repeat after ``np.random.seed``. Any other value leaves that generator untouched.
    """
    if seed is None or isinstance(seed, np.random.RandomState):
        seed = int(check_random_state(seed).randint(2**31 - 1))
    return np.random.default_rng(seed)


def make_torch_generator(
    seed: Seed, device: str | torch.device = "cpu"
) -> torch.Generator:
    """Return a torch generator on `device` for any ``random_state``."""
    return torch.Generator(device).manual_seed(
        int(make_numpy_generator(seed).integers(2**63))
    )


def sample_uniform(
    generator: torch.Generator, *shape: int, dtype: torch.dtype = torch.float32
) -> Tensor:
    """Draw from [0, 1) on the generator's device."""
    return torch.rand(shape, generator=generator, device=generator.device, dtype=dtype)


def compute_cdf(weights: Tensor) -> Tensor:
    """Return the CDF of `weights`, shaped (states, columns), without its final 1."""
    cumulative = weights.cumsum(0)
    return cumulative[:-1] / cumulative[-1]


def sample_from_cdf(cdf: Tensor, generator: torch.Generator) -> Tensor:
    """Sample one state for each column of `cdf` by inverse transform sampling."""
    uniform = sample_uniform(generator, cdf.shape[1], dtype=cdf.dtype)
    # Comparing into floats is several times faster than summing booleans.
    return torch.le(cdf, uniform, out=torch.empty_like(cdf)).sum(0).long()


def sample_categorical(probabilities: Floats, rng: np.random.Generator) -> Integers:
    """Sample a state for each column of `probabilities`; NaN gives `MISSING`."""
    cdf = probabilities.cumsum(0)
    states = (cdf[:-1] <= rng.random(cdf.shape[1]) * cdf[-1]).sum(0)
    return np.where(np.isnan(cdf[-1]), MISSING, states)


def allocate_draws(weights: Floats, n: int, rng: np.random.Generator) -> list[int]:
    """Split `n` draws in proportion to `weights` by systematic resampling."""
    cdf = weights.cumsum()
    return np.diff((cdf / cdf[-1] * n + rng.random()).astype(int), prepend=0).tolist()
