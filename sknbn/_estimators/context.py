"""Nested parameter access and validation for the parameter ``context``."""

from collections.abc import Mapping
from typing import Any, Self

import networkx as nx
import pandas as pd
from sklearn.base import BaseEstimator, clone

from .._model.messages import suggest_name
from .._model.types import Name


class ContextMixin(BaseEstimator):
    """Exposes the parameters of the `context` transformers, as `Pipeline` does."""

    context: Mapping[Name, Any] | None

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Get the parameters, with those of the context's transformers if `deep`.

        Parameters
        ----------
        deep : bool, default=True
            Whether to include the parameters of nested estimators.

        Returns
        -------
        dict
        """
        params = super().get_params(deep)
        if deep and isinstance(self.context, Mapping):
            for name, transformer in self.context.items():
                nested = (
                    transformer.get_params()
                    if hasattr(transformer, "get_params")
                    else {}
                )
                params[f"context__{name}"] = transformer
                params |= {f"context__{name}__{k}": v for k, v in nested.items()}
        return params

    def set_params(self, **params: Any) -> Self:
        """Set parameters; a transformer's are ``context__<column>__<parameter>``.

        Parameters
        ----------
        **params
            The new values.

        Returns
        -------
        self
        """
        nested = {k: params.pop(k) for k in sorted(params) if k.startswith("context__")}
        super().set_params(**params)
        for key, value in nested.items():
            context = self.context or {}
            names = [n for n in context if f"{key}__".startswith(f"context__{n}__")]
            if not names:
                raise ValueError(
                    f"Invalid parameter {key!r}: context has {list(context)}."
                )
            name = max(names, key=lambda n: len(str(n)))
            if parameter := key.removeprefix(f"context__{name}").removeprefix("__"):
                value = clone(context[name]).set_params(**{parameter: value})
            self.context = {**context, name: value}
        return self

    def _get_context_names(self, frame: pd.DataFrame, dag: Any) -> list[Name]:
        """Return the names in `context`, after validating them against X and `dag`."""
        if self.context is None:
            return []
        if not isinstance(self.context, Mapping):
            raise TypeError(
                f"context must be a dict of transformers; got {self.context!r}."
            )
        for name in self.context:
            if name not in frame:
                raise ValueError(
                    f"context names {name!r}, which is not a column. "
                    f"{suggest_name(name, frame)}"
                )
            if isinstance(dag, nx.DiGraph) and name in dag:
                raise ValueError(
                    f"{name!r} is context, which is evidence only, so it cannot be a "
                    "node of the dag. Remove its edges, or remove it from context."
                )
        return list(self.context)
