"""The interface of a conditional distribution."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from .._model.configurations import normalize_rows
from .._model.serialization import check_loaded, check_loaded_array
from .._model.types import Codes, Floats, Integers, Mask


class Factor(NamedTuple):
    """One CPT of a factorized distribution."""

    #: Ascending indices into the distribution's parents and its auxiliary variables.
    parents: tuple[int, ...]
    #: Shaped (..., parent configurations, states).
    table: Floats


class ParameterBlock(NamedTuple):
    """Consecutive parameter rows, each for one configuration of the same parents."""

    #: Local indices.
    parents: tuple[int, ...]
    configurations: Integers


@dataclass(frozen=True, eq=False)
class ConditionalDistribution(ABC):
    """P(child | parents), for a discrete child and discrete parents.

    In every subclass the parameters are a matrix whose rows are distributions over the
    child's states, and the sufficient statistics are counts of the same shape. EM,
    Dirichlet priors and posterior sampling rely on that alone, so a new distribution
    type is a subclass, and a branch in `_data.families` that constructs it.

    An argument named `family` has the codes of each parent and then of the child.
    """

    #: Shaped (rows, states). `to_factors` also accepts a leading axis of draws.
    parameters: Floats
    parent_sizes: tuple[int, ...]

    #: Whether the statistics count latent variables, so that complete rows need EM too.
    has_latent_variables: ClassVar[bool] = False

    @property
    def size(self) -> int:
        """The number of states of the child."""
        return self.parameters.shape[-1]

    @property
    def n_auxiliary_variables(self) -> int:
        """The number of variables that `to_factors` adds."""
        return 0

    @abstractmethod
    def log_prob(self, family: Sequence[Codes]) -> Floats:
        """Return log P(child | parents) for each row; no code may be missing."""

    @abstractmethod
    def sample(
        self, parents: Sequence[Tensor], n_rows: int, generator: torch.Generator
    ) -> Tensor:
        """Draw the child's code for each row, on the device of `generator`."""

    @abstractmethod
    def collect_statistics(self, family: Sequence[Codes], weights: Floats) -> Floats:
        """Return the expected sufficient statistics; no code may be missing."""

    def m_step(self, statistics: Floats) -> Self:
        """Return the maximum-likelihood distribution; add any pseudocounts first."""
        return self.with_parameters(normalize_rows(statistics))

    @abstractmethod
    def to_factors(self) -> list[Factor]:
        """Return CPTs whose product, summed over auxiliary variables, is this one.

        The last CPT is the child's. Each earlier one is that of an auxiliary variable.
        """

    @abstractmethod
    def collect_factor_statistics(
        self, factor_counts: Sequence[Floats], rng: np.random.Generator | None = None
    ) -> Floats:
        """Convert counts of the cells of `to_factors` to sufficient statistics.

        With `rng` the counts must be integers, and any remaining latent variables are
        sampled instead of averaged over.
        """

    def infer_auxiliary_codes(self, child: Codes) -> list[Codes]:
        """Return what the child's codes imply for each auxiliary variable."""
        return []

    @abstractmethod
    def to_table(self) -> Floats:
        """Return the full CPT, or raise `IntractableError` if it is too large."""

    @abstractmethod
    def get_parameter_blocks(self) -> list[ParameterBlock]:
        """Return the parent states under which each parameter row applies."""

    @abstractmethod
    def make_indicator(self, rows: Mask) -> Self:
        """Return a binary child that is 1 if any of these parameter rows applies."""

    @abstractmethod
    def reindex(self, state_indices: Sequence[Integers], sizes: Sequence[int]) -> Self:
        """Move the parameters to new codes, with zeros for any added states.

        For each member of the family, `state_indices` has the new code of each state
        and `sizes` the new number of states.
        """

    def with_parameters(self, parameters: Floats) -> Self:
        """Return the same family with other parameters."""
        return replace(self, parameters=parameters)

    def validate(self) -> None:
        """Raise `ValueError` unless the parameter rows are distributions."""
        n_rows = sum(len(block.configurations) for block in self.get_parameter_blocks())
        check_loaded_array(self.parameters, (n_rows, self.size), "parameters", 0)
        check_loaded(
            np.allclose(self.parameters.sum(1), 1),
            "Each row of parameters must sum to 1.",
        )

    def __reduce__(self) -> tuple[Any, ...]:
        # Cached properties are left out.
        return type(self), tuple(getattr(self, field.name) for field in fields(self))
