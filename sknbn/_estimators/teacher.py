"""Fitting an understudy's teacher, a `BayesianNetworkEstimator`, to encoded rows."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator, clone

from .._data.evidence import EvidenceReader
from .._data.tables import EncodedTable
from .._inference.exact.engine import ExactInference
from ..structure import ScoreSearch
from .bayesian_network import BayesianNetworkEstimator
from .network import fit_search


@dataclass(frozen=True)
class FittedTeacher:
    """A fitted network, with what the ensemble needs to repeat its fit on a fold."""

    estimator: BayesianNetworkEstimator
    #: The graph, or the search that found it. None if the teacher is frozen.
    dag: Any
    dag_is_given: bool
    device: torch.device

    def fit_fold(self, rows: EncodedTable) -> ExactInference:
        """Repeat the fit on a fold's training rows, with any structure search."""
        if self.dag is None:
            return make_exact_inference(self.estimator, self.device)
        # Exact EM after each search would double the time, and give the same weights.
        estimator = self._fit_clone(rows, self.dag, stochastic=not self.dag_is_given)
        return make_exact_inference(estimator, self.device)

    def add_edges(self, rows: EncodedTable) -> Self | None:
        """Return a teacher with further edges that `rows` support, or None."""
        # Frozen CPTs, a prior network and explicit pseudocounts all fix the graph.
        if self.dag is None or not isinstance(self.estimator.prior, str):
            return None
        search = ScoreSearch(required=self.estimator.dag_, max_factor_size="soft")
        extended = self._fit_clone(rows, search, stochastic=False)
        if extended.dag_.edges == self.estimator.dag_.edges:
            return None
        return replace(self, estimator=extended, dag=search)

    def _fit_clone(
        self, rows: EncodedTable, dag: Any, stochastic: bool
    ) -> BayesianNetworkEstimator:
        is_search = isinstance(dag, BaseEstimator)
        return clone(self.estimator).fit_encoded(
            rows,
            fit_search(dag, rows).dag_ if is_search else dag,
            dag_is_given=not is_search,
            stochastic=stochastic,
        )


def check_teacher(
    teacher: Any, allow_context: bool = False
) -> BayesianNetworkEstimator:
    """Return `teacher`, or raise if it cannot be one."""
    if not isinstance(teacher, BayesianNetworkEstimator):
        raise TypeError(
            f"teacher must be a BayesianNetworkEstimator; got {type(teacher).__name__}."
            " BayesianNetworkEstimator.from_pgmpy converts a pgmpy network."
        )
    if teacher.context and not allow_context:
        raise ValueError(
            f"teacher.context must be None; got the columns {list(teacher.context)}. "
            "Give context to the understudy, not to its teacher."
        )
    return teacher


def make_exact_inference(
    teacher: BayesianNetworkEstimator, device: torch.device
) -> ExactInference:
    """Return exact inference within the teacher's limits, on the student's device."""
    return ExactInference(
        teacher.network_, device, int(teacher.memory_limit), teacher.time_limit
    )


def reencode_table(table: EncodedTable, reader: EvidenceReader) -> EncodedTable:
    """Encode `table` with the variable order, states and bins of `reader`."""
    if reader.schema is table.schema:
        return table
    frame = table.to_frame()
    for v, values in table.numbers.items():
        name = table.schema.names[v]
        cells = np.asarray(table.schema.decode_numbers(name, values).astype(object))
        frame[name] = frame[name].astype(object).where(np.isnan(values), cells)
    rows = reader.read(frame).evidence
    encoded = EncodedTable.from_codes(reader.schema, rows.codes, table.weights)
    return replace(encoded, numbers=rows.numbers)
