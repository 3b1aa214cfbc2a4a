"""Positivity (overlap) checks: each treatment must occur in each stratum."""

from typing import Any

import numpy as np

from .._data.schema import Schema
from .._estimators.positivity import (
    MAX_UNSUPPORTED_MASS,
    Extrapolation,
    label_strata,
    make_positivity_error,
)
from .._estimators.tabular import TabularNetwork, get_bayesian_network
from .._model.configurations import enumerate_states, normalize_rows
from .._model.evidence import Evidence
from .._model.types import Floats, Mask
from ._estimand import Estimand

#: For a model without counts, a stratum is taken to have no rows for treatment x if
#: P(x | stratum) / P(x) is below this.
MIN_PROPENSITY_RATIO = 0.05


def check_strict_positivity(schema: Schema, estimand: Estimand, joint: Floats) -> None:
    """Raise `ValueError` if P(stratum) > 0 and P(treatment | stratum) = 0."""
    marginal = joint.sum(2)
    if (violations := np.where(marginal == 0, marginal.sum(1, keepdims=True), 0)).any():
        treatment = schema.names[estimand.axes[-2]]
        stratum = label_strata(schema, estimand.axes[:-1], violations.ravel())[0]
        state = stratum.pop(treatment)
        raise ValueError(
            f"Positivity fails: {treatment!r} is never {state!r}"
            f"{f' in the stratum {stratum}' if stratum else ''}, so its effect "
            "there is undefined. Add such rows, or fit with a prior and pass "
            "extrapolate=True. If the zero comes from an expert's CPT, query with do=."
        )


def check_data_support(
    model: Any, estimand: Estimand, joint: Floats, uses_model_dag: bool
) -> None:
    """Raise `ValueError` if over `MAX_UNSUPPORTED_MASS` of an effect has no data.

    Both the estimand's strata and the parent configurations of the model's CPTs are
    checked. They differ if the outcome's CPT omits the treatment or has further
    parents. If the model's graph is the causal graph, only the CPTs are checked.
    """
    schema = model.schema_
    weights = estimand.compute_weights(joint).reshape(joint.shape[1], -1)
    network, is_empty = get_bayesian_network(model), np.zeros(weights.shape[1], bool)
    if not (uses_model_dag and network is model):
        is_empty = _find_empty_strata(network, estimand, joint).ravel()
    if (unsupported_mass := weights @ is_empty).max() > MAX_UNSUPPORTED_MASS:
        exceeding = weights[unsupported_mass > MAX_UNSUPPORTED_MASS]
        strata = label_strata(schema, estimand.axes[:-1], exceeding.sum(0) * is_empty)
        raise make_positivity_error(unsupported_mass.max(), strata)
    if network:
        *variables, outcome = estimand.axes
        rows = Evidence.make_empty(schema.sizes, len(is_empty))
        rows.codes[variables] = enumerate_states(schema.sizes[v] for v in variables)
        extrapolation = Extrapolation(network, variables[-1:], rows, [outcome])
        stratum_masses = weights * np.maximum(extrapolation.unsupported_mass, is_empty)
        if (unsupported_mass := stratum_masses.sum(1)).max() > MAX_UNSUPPORTED_MASS:
            exceeding = weights[unsupported_mass > MAX_UNSUPPORTED_MASS]
            worst_rows = (exceeding * extrapolation.unsupported_mass).argmax(1).tolist()
            strata = [
                stratum
                for row in dict.fromkeys(worst_rows)
                for stratum in extrapolation.list_strata(row)
            ]
            raise make_positivity_error(unsupported_mass.max(), strata)


def _find_empty_strata(
    network: TabularNetwork | None, estimand: Estimand, joint: Floats
) -> Mask:
    """Return a mask of shape (strata, treatments) of the pairs without training rows.

    They have probability zero under the maximum likelihood CPTs.
    """
    marginal = joint.sum(2)
    if not network:
        independent = np.outer(marginal.sum(1), marginal.sum(0))
        return marginal < MIN_PROPENSITY_RATIO * independent
    is_empty = np.zeros(marginal.shape, bool)
    no_evidence = Evidence.make_empty(network.schema_.sizes)
    for member in network.members_[0]:
        if (counts := member.support_) is not None:
            unsmoothed = member.network_.with_parameters([*map(normalize_rows, counts)])
            engine = network.policy_.make_inference(unsmoothed)
            probabilities = engine.compute_joint(no_evidence, estimand.axes[:-1])
            is_empty |= probabilities.reshape(marginal.shape) == 0
    return is_empty
