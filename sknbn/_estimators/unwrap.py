"""Extraction of the fitted network from pipelines, searches and wrappers."""

import copy
from collections.abc import Mapping
from typing import Any, NamedTuple

import pandas as pd
from sklearn.base import BaseEstimator
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import check_is_fitted

from .._data.evidence import is_row
from .._data.interpolation import interpolate_unseen_numbers
from .._model.types import Label, Name
from .wrapper import Wrapper


class UnwrappedModel(NamedTuple):
    """A fitted network, with the preprocessing and target of its wrappers."""

    model: Any
    #: The pipeline steps that precede the network.
    steps: list[Any]
    #: The `target_` of an enclosing classifier or regressor, or None.
    target: Name
    #: A classifier's state for each of its classes.
    class_states: Mapping[Label, Label]
    #: Whether the network is in a `Wrapper`, which interpolates unseen numbers.
    is_wrapped: bool

    def transform(self, evidence: Any) -> Any:
        """Apply `steps` to `evidence`."""
        if self.steps and evidence is not None and is_row(evidence):
            evidence = pd.DataFrame([dict(evidence)])
        for step in self.steps if evidence is not None else ():
            evidence = step.transform(evidence)
        return evidence

    def read_frame(self, evidence: Any) -> pd.DataFrame:
        """Return `evidence` as the network would receive it from its wrappers."""
        frame = self.model.reader_.read_frame(self.transform(evidence))
        if self.is_wrapped:
            return interpolate_unseen_numbers(self.model.schema_, frame)
        return frame


def unwrap_model(model: Any, attribute: str = "states_") -> UnwrappedModel:
    """Unwrap pipelines, parameter searches, frozen models, classifiers and imputers."""
    steps, target, class_states, is_wrapped = [], None, {}, False
    while True:
        if isinstance(model, Pipeline):
            *transformers, model = (step for _, step in model.steps)
            steps += [
                step for step in transformers if step not in (None, "passthrough")
            ]
        elif isinstance(model, FrozenEstimator):
            model = model.estimator
        elif hasattr(model, "best_estimator_"):
            model = model.best_estimator_
        elif isinstance(model, Wrapper) and hasattr(model, "estimator_"):
            target, is_wrapped = getattr(model, "target_", None), True
            if hasattr(model, "classes_"):
                class_states = dict(
                    zip(model.classes_, model.class_states_, strict=True)
                )
            model = model.estimator_
        else:
            break
    if isinstance(model, BaseEstimator):
        check_is_fitted(model)
    if not hasattr(model, attribute):
        raise TypeError(
            "Expected a fitted network, or a pipeline, parameter search, classifier or "
            f"imputer that ends in one; got {type(model).__name__}."
        )
    return UnwrappedModel(model, steps, target, class_states, is_wrapped)


def copy_with_lenient_evidence(model: Any, on_impossible: str = "marginal") -> Any:
    """Return a shallow copy that accepts unknown labels and impossible evidence."""
    model = copy.copy(model)
    model.handle_unknown, model.on_impossible = "ignore", on_impossible
    return model
