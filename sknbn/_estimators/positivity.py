"""Finds the strata without training rows on which a causal query depends."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from .._data.schema import Schema
from .._inference.positivity import PositivityCheck
from .._model.evidence import Evidence
from .._model.messages import format_items
from .._model.types import Floats, Label, Name

#: The probability mass that may lie in strata without rows; it bounds the error.
MAX_UNSUPPORTED_MASS = 0.05


class Extrapolation:
    """Each row's probability mass in parent configurations without training rows."""

    def __init__(
        self,
        model: Any,
        treatments: Collection[int],
        evidence: Evidence,
        targets: Sequence[int],
    ) -> None:
        self._schema, self._evidence, self._terms = model.schema_, evidence, []
        #: By row: the maximum mass over the variables, averaged over the members.
        self.unsupported_mass = np.zeros(len(evidence))
        for member, weight in zip(*model.members_, strict=True):
            if (support := member.support_) is not None:
                check = PositivityCheck(
                    member.estimate_.network,
                    model.policy_.make_inference,
                    treatments,
                    [counts.any(1) for counts in support],
                )
                masses = check.compute_unsupported_mass(evidence, targets)
                self.unsupported_mass += weight * np.max(
                    [*masses.values()], axis=0, initial=0
                )
                self._terms += [(weight * x, check, v) for v, x in masses.items()]

    def list_strata(self, row: int) -> list[dict[Name, Label]]:
        """Label the unsupported strata of `row`, in the CPT with the largest mass."""
        _, check, v = max(self._terms, key=lambda term: term[0][row])
        evidence = self._evidence.take(slice(row, row + 1))
        return [
            stratum
            for parents, masses in check.list_unsupported_strata(evidence, v)
            for stratum in label_strata(self._schema, parents, masses)
        ]


def check_within_training_range(schema: Schema, values: Mapping[int, float]) -> None:
    """Raise `ValueError` if ``do=`` sets a number outside the training range."""
    for v, value in values.items():
        quantiles, name = schema.continuous[v].quantiles, schema.names[v]
        if not quantiles[0, 0] <= value <= quantiles[-1, -1]:
            low, high = schema.decode_numbers(name, quantiles[[0, -1], [0, -1]])
            raise ValueError(
                f"Positivity fails: do[{name!r}] is outside the range of the training "
                f"rows, about {low} to {high}. Pass extrapolate=True to rely on the "
                "regressions there."
            )


def label_strata(
    schema: Schema, variables: Sequence[int], masses: Floats
) -> list[dict[Name, Label]]:
    """Label the joint states with positive mass, in descending order of mass."""
    indices = np.argsort(-masses, kind="stable")[: np.count_nonzero(masses)]
    return schema.make_product_index(variables)[indices].to_frame().to_dict("records")


def make_positivity_error(
    mass: float, strata: list[dict[Name, Label]], location: str = ""
) -> ValueError:
    """Return the error for a positivity violation in the rows named by `location`."""
    return ValueError(
        f"Positivity fails{location}: {mass:.0%} of the answer rests on strata without "
        f"rows: {format_items(strata)}. Add such rows, merge some states, or pass "
        "extrapolate=True to rely on the prior there."
    )
