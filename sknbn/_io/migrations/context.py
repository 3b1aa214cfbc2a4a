"""Reads the context models of file formats 1 and 2."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from scipy.linalg import helmert
from torch import Tensor

from ..._context.covariance import TermCovariance, solve_masked
from ..._data.context import Context
from ..._model.serialization import (
    State,
    check_loaded,
    check_loaded_array,
    restore_object,
    stored,
)
from ..._model.types import Floats, Mask

# The current name of each feature block, by its name in formats 1 and 2.
BLOCK_NAMES = {
    "dense": "dense",
    "waves": "fourier",
    "sparse": "sparse",
    "present": "indicator",
}


@stored("ContrastOverlap", "covariance", "presence", is_standalone="alone")
@dataclass(frozen=True)
class ContrastCovariance(TermCovariance):
    """Format 2's covariance, which is over the Helmert contrasts of every term."""

    #: False for a term that is only a correction to the other terms.
    is_standalone: Mask

    def check_shapes(self, n_terms: int, n_states: int) -> None:
        check_loaded_array(self.presence, [n_terms, n_states], "Presence logits")
        check_loaded_array(
            self.covariance, [n_terms * (n_states - 1)] * 2, "A term covariance"
        )
        check_loaded(
            self.is_standalone.shape == (n_terms,),
            f"The field 'alone' must have shape ({n_terms},); "
            f"got {self.is_standalone.shape}.",
        )
        np.linalg.cholesky(self.covariance)

    def _get_presence_candidates(self) -> Floats:
        return self.presence * self.is_standalone[:, None]

    def _sum_weighted_terms(
        self, covariance: Tensor, is_present: Mask, logits: Floats
    ) -> Tensor:
        """Return the logits of linear discriminant analysis."""
        contrasts = torch.tensor(helmert(logits.shape[1]))
        by_term = covariance.view(*[len(logits), len(contrasts)] * 2)
        diagonal_blocks = torch.einsum(
            "tctd,t->tcd", by_term, torch.tensor(self.is_standalone * 1.0).double()
        )
        # A single term must equal its log-likelihood ratio, which determines its mean
        # under each state.
        means = diagonal_blocks @ contrasts
        centres = -(means * contrasts).sum(1) @ contrasts.T / 2
        values = (contrasts @ torch.tensor(logits) - centres[..., None]).flatten(0, 1)
        means = means.flatten(0, 1)
        slopes = solve_masked(covariance, is_present.repeat(len(contrasts), 0), means)
        return (slopes * (values.T[..., None] - means / 2)).sum(1).T


def read_context(old: State, version: int) -> Context:
    """Return the context model of a saved estimator, which may have no columns."""
    columns = old.get("context", [])
    if version == 1:  # its terms were fitted jointly, so they need no covariance
        columns = [_upgrade_format_1_column(*entry) for entry in columns]
    covariances = {
        v: ContrastCovariance(covariance, presence, is_standalone)
        for v, (covariance, is_standalone, presence) in old.get("overlaps", {}).items()
    }
    return Context([_restore_column(**column) for column in columns], covariances)


def _restore_column(
    dense: Any, sparse: Any, waves: Any, terms: Any, **other_fields: Any
) -> Any:
    fourier, scales = None, {}
    if waves:
        frequencies, phases, scales["waves"], knots = waves
        state = {"frequencies": frequencies, "phases": phases, "knots": knots}
        fourier = restore_object("FourierFeatures", state)

    def restore_term(blocks: State, intercept: Floats) -> Any:
        slopes = {
            BLOCK_NAMES[name]: w * scales.get(name, 1) for name, w in blocks.items()
        }
        return restore_object("Term", {"coefficients": slopes, "intercept": intercept})

    basis = restore_object(
        "Basis", {"dense": dense, "sparse": sparse, "fourier": fourier}
    )
    terms = {v: restore_term(*parts) for v, parts in terms.items()}
    return restore_object(
        "ContextColumn", other_fields | {"basis": basis, "terms": terms}
    )


def _upgrade_format_1_column(*entry: Any) -> State:
    """Convert to format 2. Features were all sparse, or dense and then Fourier."""
    *head, waves, terms = entry
    n_dense = len(waves[0]) if waves else 0
    n_sparse = 0 if waves else max((len(c) for c, _ in terms.values()), default=0)

    def split_blocks(coefficients: Any) -> State:
        parts = np.split(coefficients, [n_dense, n_dense + n_sparse])
        named = zip(("dense", "sparse", "waves"), parts, strict=True)
        return {name: part for name, part in named if len(part)}

    return dict(zip(("name", "transformer", "numeric", "flat"), head, strict=True)) | {
        "reads_zeros": True,
        "dense": np.arange(n_dense),
        "sparse": np.arange(n_sparse),
        "waves": waves and [*waves, None],
        "terms": {
            v: [split_blocks(c), intercept] for v, (c, intercept) in terms.items()
        },
    }
