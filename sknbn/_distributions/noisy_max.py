r"""The noisy-MAX distribution (Diez, 1993); with two states, the noisy-OR.

Each parent :math:`X_i` independently produces a latent effect :math:`Z_i`, the leak
produces :math:`Z_0`, and the child is their maximum:

.. math:: P(Y \le y \mid x) = P(Z_0 \le y) \prod_i P(Z_i \le y \mid x_i).

For inference it is factorized into a chain (Heckerman, 1993) of auxiliary variables
:math:`Y_0 = Z_0` and :math:`Y_i = \max(Y_{i-1}, Z_i)`, the last of which is the child.
Every link is an ordinary CPT, and their total size is linear in the number of parents.

A "level" is a state's position in the order from lowest to highest.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from .._model.configurations import check_table_size, normalize_rows
from .._model.random import sample_from_cdf
from .._model.serialization import check_loaded, stored
from .._model.types import MISSING, Codes, Floats, Integers, Mask
from .base import ConditionalDistribution, Factor, ParameterBlock


@stored("NoisyMaxDistribution", "parameters", "parent_sizes", "is_active", "order")
@dataclass(frozen=True, eq=False)
class NoisyMaxDistribution(ConditionalDistribution):
    """The parameter rows are the leak, then the effect of each active parent state."""

    #: For the leak and then each state of each parent. An inactive state has no
    #: parameters: its effect is always the lowest state.
    is_active: Mask
    #: The child's codes, from the lowest state to the highest.
    order: Integers

    has_latent_variables: ClassVar = True

    @classmethod
    def from_effects(
        cls, leak: Floats, effects: Sequence[Floats], order: Integers
    ) -> Self:
        """Construct from one (parent states, child states) matrix for each parent."""
        rows = np.vstack([leak, *effects])
        is_active = rows[:, order[1:]].sum(1) > 0
        is_active[0] = True
        return cls(rows[is_active], tuple(map(len, effects)), is_active, order)

    @property
    def n_auxiliary_variables(self) -> int:
        return len(self.parent_sizes)

    def list_effects(self) -> list[Floats]:
        """Return the `effects` that `from_effects` takes."""
        return np.split(self._effects[:, self._levels], self._starts[1:])[1:]

    def log_prob(self, family: Sequence[Codes]) -> Floats:
        log_cdf, log_ratio = self._evaluate_cdf(self._find_cells(family))
        with np.errstate(divide="ignore"):
            return log_cdf + np.log(-np.expm1(log_ratio))

    def sample(
        self, parents: Sequence[Tensor], n_rows: int, generator: torch.Generator
    ) -> Tensor:
        cdfs = torch.tensor(np.exp(self._log_cdfs[:, :-1]).T, device=generator.device)
        cdf = cdfs[:, :1].repeat(1, n_rows)
        for codes, start in zip(parents, self._starts[1:].tolist(), strict=True):
            cdf *= cdfs[:, start:].index_select(1, codes.long())
        order = torch.tensor(self.order, device=generator.device)
        return order[sample_from_cdf(cdf, generator)]

    def collect_statistics(self, family: Sequence[Codes], weights: Floats) -> Floats:
        """Return each parameter times the log-likelihood's derivative by it.

        That is the expected count of its effect. With G the child's CDF, a row has
        P = G(y) - G(y - 1), and both terms are linear in each effect's own CDF.
        """
        cells = self._find_cells(family)
        log_cdf, log_ratio = self._evaluate_cdf(cells)
        is_possible = (log_cdf > -np.inf) & (log_ratio < 0)
        upper = _divide_or_zero(weights * is_possible, -np.expm1(log_ratio))  # G(y) / P
        lower = upper * np.exp(log_ratio)  # G(y - 1) / P
        cdfs = np.exp(self._log_cdfs)
        upper_sums, lower_sums = np.zeros((2, *cdfs.shape))
        for cause_cells in cells:
            np.add.at(upper_sums.reshape(-1), cause_cells, upper)
            np.add.at(lower_sums.reshape(-1), cause_cells, lower)
        by_cdf = _divide_or_zero(upper_sums, cdfs)
        by_cdf[:, :-1] -= _divide_or_zero(lower_sums[:, 1:], cdfs[:, :-1])
        derivatives = by_cdf[:, ::-1].cumsum(1)[:, ::-1].clip(0)
        return self._select_statistics(self._effects * derivatives)

    def to_factors(self) -> list[Factor]:
        n_parents, effects = len(self.parent_sizes), self._effects[..., None, :]
        # Indexed by (..., parent state, level of the previous link, level of this one).
        previous, level = np.ogrid[: self.size, : self.size]
        links = effects * (level > previous) + effects.cumsum(-1) * (level == previous)
        links = links[..., self._levels[:, None], self._levels]
        _, *tables = np.split(links, self._starts[1:], axis=-3)
        shape = *self.parameters.shape[:-2], -1, self.size
        return [
            Factor((), self.parameters[..., :1, :]),
            *(
                Factor((i, n_parents + i), table.reshape(shape))
                for i, table in enumerate(tables)
            ),
        ]

    def collect_factor_statistics(
        self, factor_counts: Sequence[Floats], rng: np.random.Generator | None = None
    ) -> Floats:
        leak, *links = factor_counts
        counts = np.vstack([leak[:0], *links]).reshape(-1, self.size, self.size)
        counts = counts[:, self.order[:, None], self.order]
        # A link that raises the level reveals its effect. One that keeps the level
        # shows only that its effect is no higher.
        raised, kept = np.triu(counts, 1).sum(1), counts.diagonal(0, 1, 2)
        truncated = self._effects[1:, None] * np.tri(self.size)
        truncated = normalize_rows(truncated.reshape(-1, self.size))
        if rng is None:
            latent = kept.reshape(-1, 1) * truncated
        else:
            latent = rng.multinomial(kept.ravel().round().astype(int), truncated) * 1.0
        effects = raised + latent.reshape(counts.shape).sum(1)
        return self._select_statistics(np.vstack([leak[:, self.order], effects]))

    def infer_auxiliary_codes(self, child: Codes) -> list[Codes]:
        """If the child is lowest then so is every link, which decouples the parents."""
        implied = np.where(child == self.order[0], child, MISSING)
        return [implied] * self.n_auxiliary_variables

    def to_table(self) -> Floats:
        check_table_size(self.parent_sizes, self.size, "The table of a noisy-MAX node")
        leak, *effects = np.split(self._effects.cumsum(1), self._starts[1:])
        cdf = np.ones((1, self.size))
        # A parent with one state adds no rows, so it goes first, while there are few.
        for effect in [*sorted(effects, key=lambda rows: len(rows) > 1), leak]:
            cdf = (cdf[:, None] * effect).reshape(-1, self.size)
        # Dividing keeps rounding from giving mass to a state that no cause produces.
        return np.diff(cdf / cdf[:, -1:], prepend=0).take(self._levels, axis=1)

    def get_parameter_blocks(self) -> list[ParameterBlock]:
        scopes = [(), *((i,) for i in range(len(self.parent_sizes)))]
        masks = np.split(self.is_active, self._starts[1:])
        return [*map(ParameterBlock, scopes, map(np.flatnonzero, masks))]

    def make_indicator(self, rows: Mask) -> Self:
        return replace(self, parameters=np.eye(2)[rows.astype(int)], order=np.arange(2))

    def reindex(self, state_indices: Sequence[Integers], sizes: Sequence[int]) -> Self:
        (*parent_indices, child_indices), parent_sizes = state_indices, sizes[:-1]
        if sizes[-1] != self.size:
            raise ValueError(
                f"A noisy-MAX variable has {self.size} states and cannot take "
                f"{sizes[-1]}, as the order of a new state is unknown. Declare all its "
                "states in the first batch or in the prior network."
            )
        starts = np.cumsum([1, *parent_sizes])
        rows = np.hstack([0, *map(np.add, starts, parent_indices)])
        is_active = np.ones(starts[-1], bool)
        is_active[rows] = self.is_active
        parameters = np.zeros((starts[-1], self.size))
        parameters[rows[self.is_active, None], child_indices] = self.parameters
        order = child_indices[self.order]
        return type(self)(parameters[is_active], tuple(parent_sizes), is_active, order)

    def validate(self) -> None:
        n_rows, is_active = 1 + sum(self.parent_sizes), self.is_active
        check_loaded(
            is_active.shape == (n_rows,) and is_active.dtype == bool and is_active[0],
            f"is_active must be {n_rows} booleans, the first true; got {is_active}.",
        )
        check_loaded(
            self.order.dtype.kind == "i" and sorted(self.order) == [*range(self.size)],
            f"order must be a permutation of {self.size} codes; got {self.order}.",
        )
        super().validate()

    @cached_property
    def _starts(self) -> Integers:
        """The first row of the leak and of each parent, in `is_active`."""
        return np.cumsum([0, 1, *self.parent_sizes])[:-1]

    @cached_property
    def _levels(self) -> Integers:
        """The level of each code."""
        return np.argsort(self.order)

    @cached_property
    def _effects(self) -> Floats:
        """The distribution over levels, for each entry of `is_active`."""
        batch_shape = self.parameters.shape[:-2]
        effects = np.zeros((*batch_shape, len(self.is_active), self.size))
        effects[..., 0] = 1
        effects[..., self.is_active, :] = self.parameters[..., self.order]
        return effects

    @cached_property
    def _log_cdfs(self) -> Floats:
        """The log-CDF of each effect, from the smaller of its tails for precision."""
        lower = self._effects.cumsum(1)
        upper = np.zeros_like(lower)
        upper[:, :-1] = self._effects[:, :0:-1].cumsum(1)[:, ::-1]
        with np.errstate(divide="ignore", invalid="ignore"):
            return np.where(lower < upper, np.log(lower), np.log1p(-upper))

    def _find_cells(self, family: Sequence[Codes]) -> list[Integers]:
        """Return each row's flat index in `_log_cdfs`, for the leak and each parent."""
        dtype = np.min_scalar_type(-self._log_cdfs.size - 1)
        levels = self._levels.astype(dtype)[family[-1]]
        starts = self._starts[1:].astype(dtype)
        rows = map(np.add, family[:-1], starts)
        return [levels, *(row * self.size + levels for row in rows)]

    def _evaluate_cdf(self, cells: Sequence[Integers]) -> tuple[Floats, Floats]:
        """Return log G(y) and log(G(y - 1) / G(y)) for each row."""
        log_ratios = np.full_like(self._log_cdfs, -np.inf)
        below, at = self._log_cdfs[:, :-1], self._log_cdfs[:, 1:]
        np.subtract(below, at, out=log_ratios[:, 1:], where=at > -np.inf)
        log_cdf, log_ratio = np.zeros((2, len(cells[0])))
        for cause_cells in cells:
            log_cdf += self._log_cdfs.take(cause_cells)
            log_ratio += log_ratios.take(cause_cells)
        return log_cdf, log_ratio

    def _select_statistics(self, counts: Floats) -> Floats:
        """Convert counts laid out as `_effects` to the layout of the parameters."""
        return counts[self.is_active].take(self._levels, axis=1)


def _divide_or_zero(numerator: Floats, denominator: Floats) -> Floats:
    """Divide, with 0 where the denominator is 0."""
    out = np.zeros_like(numerator)
    return np.divide(numerator, denominator, out=out, where=denominator > 0)
