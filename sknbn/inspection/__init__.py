"""Explanations of posteriors, value of information and sensitivity analysis."""

from ._counterfactual import counterfactual_evidence
from ._impact import evidence_impact
from ._information import information_gain
from ._sensitivity import table_sensitivity

__all__ = [
    "counterfactual_evidence",
    "evidence_impact",
    "information_gain",
    "table_sensitivity",
]
