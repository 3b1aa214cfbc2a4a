"""The base class of estimators and searches: input columns and serialization."""

import copy
from collections import ChainMap
from collections.abc import Iterator
from contextlib import contextmanager
from os import PathLike
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from ._io.archive import save
from ._model.serialization import (
    State,
    check_loaded,
    declare_fields,
    to_attribute_names,
)
from ._model.types import Name

#: The array elements to hold at once, where rows or networks are processed in batches.
MAX_BATCH_ELEMENTS = 2**22


class DiscreteEstimator(BaseEstimator):
    """An estimator of DataFrames with labels and missing values.

    A saved file holds its parameters and the fitted attributes that it declares.
    """

    #: The saved name of each fitted attribute. A subclass declares only its own.
    _saved_attributes: ClassVar = declare_fields("columns_")

    columns_: list[Name]
    measurements: Any = None

    @property
    def n_features_in_(self) -> int:
        """The number of columns of X."""
        return len(self.columns_)

    @property
    def feature_names_in_(self) -> Any:
        """The names of the columns of X, if all are strings."""
        if not all(isinstance(name, str) for name in self.columns_):
            raise AttributeError("feature_names_in_ needs string column names.")
        return np.array(self.columns_, dtype=object)

    def save(self, path: str | PathLike[str]) -> None:
        """Write the fitted estimator to a file that `sknbn.load` reads.

        The file contains no pickle, and later releases can load it. If writing fails,
        an existing file at `path` is unchanged.

        Parameters
        ----------
        path : path
            By convention, ending in .sknbn.
        """
        check_is_fitted(self)
        save(self, path)

    def __sknbn_state__(self) -> State:
        saved_names = self._collect_saved_names()
        fitted = {
            saved_names[name]: value
            for name, value in vars(self).items()
            if name in saved_names
        }
        return {"params": self.get_params(deep=False), "fitted": fitted}

    @classmethod
    def __sknbn_restore__(cls, params: State, fitted: State) -> Self:
        model = cls(**params)
        attributes = to_attribute_names(fitted, cls._collect_saved_names())
        model.__dict__.update(attributes)
        if fitted:
            model._finish_loading()
        return model

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.categorical = True
        tags.input_tags.string = True
        tags.input_tags.allow_nan = True
        return tags

    @classmethod
    def _collect_saved_names(cls) -> dict[str, str]:
        """Merge the `_saved_attributes` of this class and its bases."""
        return dict(
            ChainMap(*(vars(c).get("_saved_attributes", {}) for c in cls.mro()))
        )

    def _finish_loading(self) -> None:
        """Validate the loaded attributes, and derive those that are not saved."""
        check_loaded(self.columns_, "columns_ must not be empty.")

    def _copy_with(self, **attributes: Any) -> Self:
        """Return a shallow copy with `attributes` replaced."""
        duplicate = copy.copy(self)
        duplicate.__dict__.update(attributes)
        return duplicate

    @contextmanager
    def _rollback_on_error(self) -> Iterator[None]:
        """Restore the attributes if the block raises or is interrupted."""
        previous_state = dict(vars(self))
        try:
            yield
        except BaseException:
            self.__dict__ = previous_state
            raise
