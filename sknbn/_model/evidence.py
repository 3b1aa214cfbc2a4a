"""Hard and soft evidence for a batch of rows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from .messages import format_items
from .types import MISSING, Codes, Floats, Integers, Mask


@dataclass(frozen=True, eq=False)
class Evidence:
    r"""Observed states (hard evidence) and likelihoods (soft evidence).

    A row represents the joint distribution

    .. math:: P(x, e) = P(x) \prod_v [x_v \text{ is allowed}] \, \lambda_v(x_v),

    where a code allows one state, and `MISSING` all. A set of states is a likelihood
    :math:`\lambda` of zeros and ones, and a context column gives likelihoods too.
    """

    codes: Codes
    #: By variable, in [0, 1] and shaped (states, rows). All ones are uninformative.
    likelihoods: Mapping[int, Floats] = field(default_factory=dict)
    #: Row labels for error messages, in any array-like.
    index: Any = None
    #: By continuous variable, each row's value. It is NaN where the code is `MISSING`
    #: or only the bin is known.
    numbers: Mapping[int, Floats] = field(default_factory=dict)
    #: By continuous variable, inclusive lower and upper bounds shaped (2, rows); NaN in
    #: a row without a range. In a row with one, the code is `MISSING`, and the
    #: variable's likelihood is P(range | bin).
    ranges: Mapping[int, Floats] = field(default_factory=dict)

    @staticmethod
    def make_empty(sizes: Sequence[int], n_rows: int = 1) -> "Evidence":
        """Return `n_rows` rows without evidence."""
        return Evidence(np.full((len(sizes), n_rows), MISSING, get_code_dtype(sizes)))

    def __len__(self) -> int:
        return self.codes.shape[1]

    def __and__(self, other: "Evidence") -> "Evidence":
        """Combine evidence on the same rows; observed codes must not conflict."""
        codes = np.maximum(self.codes, other.codes)
        numbers = _merge_observed(self.numbers, other.numbers)
        ranges = _merge_observed(self.ranges, other.ranges)
        joined = Evidence(codes, self.likelihoods, self.index, numbers, ranges)
        return joined.with_likelihoods(other.likelihoods)

    def with_codes(self, codes: Codes) -> "Evidence":
        """Replace the codes; a continuous value becomes NaN if its code changes."""
        numbers = {
            v: np.where(codes[v] == self.codes[v], values, np.nan)
            for v, values in self.numbers.items()
        }
        return Evidence(codes, self.likelihoods, self.index, numbers, self.ranges)

    def with_likelihoods(self, likelihoods: Mapping[int, Floats]) -> "Evidence":
        """Multiply in further, independent soft evidence."""
        old = self.likelihoods
        merged = {
            v: old[v] * new if v in old else new for v, new in likelihoods.items()
        }
        return replace(self, likelihoods={**old, **merged})

    def take(self, rows: slice | Integers) -> "Evidence":
        """Select rows: a view for a slice, and otherwise a copy."""
        return Evidence(
            take_rows(self.codes, rows),
            {v: take_rows(values, rows) for v, values in self.likelihoods.items()},
            None if self.index is None else self.index[rows],
            {v: take_rows(values, rows) for v, values in self.numbers.items()},
            {v: take_rows(bounds, rows) for v, bounds in self.ranges.items()},
        )

    def get_state_weights(self, variable: int, size: int) -> Floats:
        """Return the weight of each of a variable's states, shaped (states, rows)."""
        codes = self.codes[variable]
        allowed = (codes == np.arange(size)[:, None]) | (codes == MISSING)
        return allowed * self.likelihoods.get(variable, 1.0)

    def format_rows(self, mask: Mask) -> str:
        """Format the labels of the rows in `mask`, for a message."""
        index = np.arange(len(self)) if self.index is None else self.index
        return format_items(dict.fromkeys(index[mask].tolist()))


def _merge_observed(
    old: Mapping[int, Floats], new: Mapping[int, Floats]
) -> dict[int, Floats]:
    """Merge two mappings of arrays in which NaN is unobserved."""
    return {**old, **{v: np.fmax(old.get(v, x), x) for v, x in new.items()}}


def take_rows(array: Any, rows: slice | Integers) -> Any:
    """Select along the last axis, and keep that axis contiguous."""
    return array[..., rows] if isinstance(rows, slice) else array.take(rows, axis=-1)


def get_code_dtype(sizes: Sequence[int]) -> np.dtype[Any]:
    """Return the narrowest integer dtype that holds every code."""
    return np.min_scalar_type(-max(sizes, default=0) - 1)


def make_batch_slices(n_rows: int, batch_size: int) -> list[slice]:
    """Return consecutive slices of ``max(batch_size, 1)`` rows."""
    step = max(batch_size, 1)
    return [slice(start, start + step) for start in range(0, n_rows, step)]
