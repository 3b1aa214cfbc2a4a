"""Type aliases that several modules use."""

from collections.abc import Hashable
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Name: TypeAlias = Hashable
Label: TypeAlias = Any
Floats: TypeAlias = NDArray[np.float64]
Integers: TypeAlias = NDArray[np.signedinteger[Any]]
Mask: TypeAlias = NDArray[np.bool_]
Seed: TypeAlias = int | np.random.RandomState | np.random.Generator | None

#: State indices of shape (variables, rows), so each variable's values are contiguous.
Codes: TypeAlias = Integers

#: The code of a missing value, as in ``pandas.Categorical``.
MISSING = -1
