"""Fitting the stacked ensemble: folds, then experts, then weights."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Generic, Protocol, Self, TypeVar

import torch

from .._inference.exact.engine import ExactInference
from .._model.binning import BinnedVariable
from .._model.random import make_torch_generator
from .._model.records import Records
from .._neural.result import TrainingResult, sample_orders
from .._neural.threads import configure_torch
from .._neural.trainer import Trainer
from .folds import Folds
from .module import make_inputs
from .stacking import EnsembleWeightFitter
from .training import train_fold_ensemble
from .trees import fit_boosted_trees
from .weights import EnsembleWeights


class Teacher(Protocol):
    """A fitted Bayesian network that can repeat its fit on other rows."""

    @property
    def dag_is_given(self) -> bool:
        """Whether the user gave the graph, or the graph that `add_edges` extended."""

    def fit_fold(self, rows: Any) -> ExactInference:
        """Repeat the fit on a fold's training rows, with any structure search."""

    def add_edges(self, rows: Any) -> Self | None:
        """Return a teacher with further edges that `rows` support, or None."""


AnyTeacher = TypeVar("AnyTeacher", bound=Teacher)


@dataclass(frozen=True)
class EnsembleResult(Generic[AnyTeacher]):
    """The trained `FoldEnsemble`, the final teacher, and their weights."""

    training: TrainingResult
    teacher: AnyTeacher
    weights: EnsembleWeights


def fit_ensemble(
    records: Records,
    continuous: Mapping[int, BinnedVariable],
    target: int | None,
    teacher: AnyTeacher,
    trainer: Trainer,
) -> EnsembleResult[AnyTeacher]:
    """Train the other experts on `records`, and stack them with `teacher`."""
    rng, device, n_states = trainer.rng, trainer.device, sum(records.sizes)
    folds, trees = Folds.from_records(records, rng), None
    inputs = make_inputs(folds.rows, continuous)
    with configure_torch(n_states):
        net = train_fold_ensemble(folds, inputs, list(continuous), trainer)
        module = net.module_
        if target is not None:
            scores = module.compute_normal_scores(torch.from_numpy(inputs).to(device))
            generator = make_torch_generator(rng, device)
            trees = fit_boosted_trees(folds, scores, target, generator)

    def fit_weights(teacher: Teacher) -> EnsembleWeights:
        fitter = EnsembleWeightFitter(
            module,
            [teacher.fit_fold(folds.get_train_rows(k)) for k in range(len(folds))],
            folds,
            continuous,
            teacher.dag_is_given,
            make_torch_generator(rng, device),
        )
        with configure_torch(n_states):
            return fitter.fit_weights(trees)

    weights = fit_weights(teacher)
    # The held-out rows may reject a given graph. The other experts correct it only for
    # evidence that is frequent in the data, but an added edge does so for all evidence.
    is_rejected = teacher.dag_is_given and weights.uses_ensemble
    if is_rejected and (extended := teacher.add_edges(records)):
        teacher, weights = extended, fit_weights(extended)
    seed, orders = int(rng.integers(2**31)), sample_orders(len(records.sizes), rng)
    return EnsembleResult(TrainingResult(net, orders, seed), teacher, weights)
