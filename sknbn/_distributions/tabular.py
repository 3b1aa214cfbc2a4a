"""The conditional probability table (CPT)."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor

from .._model.configurations import ravel_codes
from .._model.random import compute_cdf, sample_from_cdf
from .._model.serialization import check_loaded_array, stored
from .._model.types import Codes, Floats, Integers, Mask
from .base import ConditionalDistribution, Factor, ParameterBlock


@stored("TabularDistribution", "parameters", "parent_sizes")
class TabularDistribution(ConditionalDistribution):
    """One parameter row for each parent configuration, the last parent fastest."""

    @classmethod
    def make_uniform(cls, parent_sizes: Sequence[int], size: int) -> Self:
        """Return a uniform CPT, which takes no memory."""
        shape = math.prod(parent_sizes), size
        return cls(np.broadcast_to(1 / size, shape), tuple(parent_sizes))

    def log_prob(self, family: Sequence[Codes]) -> Floats:
        with np.errstate(divide="ignore"):
            return np.log(self.parameters.take(self._find_cells(family)))

    def sample(
        self, parents: Sequence[Tensor], n_rows: int, generator: torch.Generator
    ) -> Tensor:
        cdf = self._cdf.to(generator.device)
        rows = torch.zeros(n_rows, dtype=torch.long, device=cdf.device)
        ravel_codes(parents, range(len(parents)), self.parent_sizes, rows)
        return sample_from_cdf(cdf.gather(1, rows.expand(len(cdf), -1)), generator)

    def collect_statistics(self, family: Sequence[Codes], weights: Floats) -> Floats:
        counts = np.zeros(self.parameters.shape)
        # Faster than bincount, which first scans for the largest index.
        np.add.at(counts.reshape(-1), self._find_cells(family), weights)
        return counts

    def to_factors(self) -> list[Factor]:
        return [Factor(tuple(range(len(self.parent_sizes))), self.parameters)]

    def collect_factor_statistics(
        self, factor_counts: Sequence[Floats], rng: np.random.Generator | None = None
    ) -> Floats:
        return factor_counts[0]

    def to_table(self) -> Floats:
        return self.parameters

    def get_parameter_blocks(self) -> list[ParameterBlock]:
        parents = tuple(range(len(self.parent_sizes)))
        return [ParameterBlock(parents, np.arange(len(self.parameters)))]

    def make_indicator(self, rows: Mask) -> Self:
        return self.with_parameters(np.eye(2)[rows.astype(int)])

    def reindex(self, state_indices: Sequence[Integers], sizes: Sequence[int]) -> Self:
        cells = np.zeros(1, np.int64)
        for indices, size in zip(state_indices, sizes, strict=True):
            cells = np.add.outer(cells * size, indices).ravel()
        table = np.zeros((math.prod(sizes[:-1]), sizes[-1]))
        table.flat[cells] = self.parameters.ravel()
        return type(self)(table, tuple(sizes[:-1]))

    def with_parameters(self, parameters: Floats) -> Self:
        # Several times faster than dataclasses.replace, and EM calls it at each step.
        return type(self)(parameters, self.parent_sizes)

    def validate(self) -> None:
        shape = math.prod(self.parent_sizes), self.size
        check_loaded_array(self.parameters, shape, "A CPT")
        super().validate()

    @cached_property
    def _cdf(self) -> Tensor:
        with torch.inference_mode(False):
            return compute_cdf(torch.tensor(self.parameters.T)).contiguous()

    def _find_cells(self, family: Sequence[Codes]) -> Integers:
        """Return each row's flat index in the table."""
        # The narrowest integers that hold the index are the fastest.
        dtype = np.min_scalar_type(-self.parameters.size - 1)
        cells = family[0].astype(np.promote_types(family[0].dtype, dtype))
        sizes = *self.parent_sizes, self.size
        return ravel_codes(family, range(1, len(sizes)), sizes, cells)
