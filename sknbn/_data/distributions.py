"""Conditional distributions with labels, for `distributions_` and `cpts_`."""

from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import numpy as np
import pandas as pd

from .._distributions.base import ConditionalDistribution
from .._distributions.hybrid import HybridNetwork
from .._distributions.network import Network
from .._distributions.noisy_max import NoisyMaxDistribution
from .._model.configurations import check_table_size
from .._model.messages import format_items
from .._model.types import Floats, Label, Name
from .regressions import Regression
from .schema import Schema


class LabelledDistribution:
    """A distribution of the last variable of `family`, given the others."""

    def __init__(
        self, schema: Schema, family: Sequence[int], encoded: ConditionalDistribution
    ) -> None:
        self._schema, self._encoded = schema, encoded
        *self._parents, self._child = family

    @property
    def parents(self) -> list[Name]:
        """The names of the parents."""
        return [self._schema.names[v] for v in self._parents]

    @property
    def states(self) -> list[Label]:
        """The states of the variable."""
        return list(self._schema.states[self._schema.names[self._child]])

    def to_frame(self) -> pd.DataFrame:
        """Return the conditional probability table (CPT).

        Returns
        -------
        DataFrame
            A row for each parent configuration, and a column for each state.

        Raises
        ------
        IntractableError
            If the table would have over 2**25 cells.
        """
        name, encoded = self._schema.names[self._child], self._encoded
        subject = "The table" if name is None else f"The table of {name!r}"
        check_table_size(encoded.parent_sizes, encoded.size, subject)
        index = self._schema.make_product_index(self._parents)
        return pd.DataFrame(encoded.to_table(), index, self._get_columns(), copy=True)

    def _get_columns(self) -> pd.Index:
        return self._schema.make_product_index([self._child])

    def _format_header(self) -> str:
        return (
            f"{type(self).__name__}(states=[{format_items(self.states)}], "
            f"parents=[{format_items(self.parents)}])"
        )


class CPT(LabelledDistribution):
    """A conditional probability table, as a value of ``distributions_``.

    Examples
    --------
    >>> from sknbn.datasets import load_asia
    >>> load_asia().distributions_["lung"]
    CPT(states=['yes', 'no'], parents=['smoke'])
    lung    yes    no
    smoke
    yes    0.10  0.90
    no     0.01  0.99
    """

    __module__ = "sknbn.tables"

    @property
    def parameters(self) -> pd.DataFrame:
        """The table, as `to_frame` returns it."""
        return self.to_frame()

    def __repr__(self) -> str:
        return f"{self._format_header()}\n{self.parameters!r}"


class NoisyMax(LabelledDistribution):
    """A noisy-MAX or noisy-OR distribution, with any number of parents.

    `noisy_or` and `noisy_max` return one, and ``distributions_`` holds the fitted one.
    Indexing it, or reading a DataFrame attribute such as ``loc``, reads its CPT.

    Examples
    --------
    >>> from sknbn.tables import noisy_or
    >>> fever = noisy_or({"cold": 0.5, "flu": 0.9}, leak=0.1)
    >>> fever.strengths["yes"].to_dict()
    {('cold', 'yes'): 0.5, ('flu', 'yes'): 0.9}
    >>> float(fever.loc[("yes", "no"), "yes"])
    0.55
    """

    __module__ = "sknbn.tables"
    _encoded: NoisyMaxDistribution

    @property
    def order(self) -> list[Label]:
        """The states, from the lowest to the highest."""
        states = self.states
        return [states[code] for code in self._encoded.order]

    @property
    def leak(self) -> pd.Series:
        """The distribution of the variable when no cause is active."""
        leak = self._encoded.parameters[0]
        return pd.Series(leak, self._get_columns(), name="leak", copy=True)

    @property
    def strengths(self) -> pd.DataFrame:
        """The distribution that each active (cause, state) gives by itself."""
        _, *blocks = self._encoded.get_parameter_blocks()
        labels = [
            (parent, self._schema.states[parent][code])
            for parent, block in zip(self.parents, blocks, strict=True)
            for code in block.configurations
        ]
        levels = [np.fromiter((pair[i] for pair in labels), object) for i in range(2)]
        index = pd.MultiIndex.from_arrays(levels, names=["cause", "state"])
        effects = self._encoded.parameters[1:]
        return pd.DataFrame(effects, index, self._get_columns(), copy=True)

    @property
    def parameters(self) -> pd.DataFrame:
        """The `strengths`, followed by the `leak`."""
        leak = self.leak.to_frame(("(leak)", "")).T
        return pd.concat([self.strengths, leak]).rename_axis(["cause", "state"])

    def get_effects(self) -> dict[Name, tuple[list[Label], Floats]]:
        """Return each parent's states and the effect of each, active or not.

        :meta private:
        """
        pairs = zip(self.parents, self._encoded.list_effects(), strict=True)
        return {name: (self._schema.states[name], rows) for name, rows in pairs}

    def __repr__(self) -> str:
        return f"{self._format_header()}\n{self.parameters!r}"

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(pd.DataFrame, name):
            raise AttributeError(f"'NoisyMax' object has no attribute {name!r}")
        return getattr(self.to_frame(), name)

    def __getitem__(self, key: Any) -> Any:
        return self.to_frame()[key]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return self.to_frame().to_numpy(dtype)


def label_distributions(
    schema: Schema, network: Network | HybridNetwork
) -> dict[Name, LabelledDistribution | Regression]:
    """Return each variable's distribution, by name."""
    labelled: dict[Name, LabelledDistribution | Regression] = {}
    for v, (name, d) in enumerate(
        zip(schema.names, network.distributions, strict=True)
    ):
        family = network.graph.get_family(v)
        if isinstance(d, ConditionalDistribution):
            view = NoisyMax if isinstance(d, NoisyMaxDistribution) else CPT
            labelled[name] = view(schema, family, d)
        else:
            labelled[name] = Regression(schema, family, d)
    return labelled


class ReadOnlyDict(dict[Name, Any]):
    """Copies of fitted values. Assignment would have no effect, so it raises."""

    def _raise_read_only(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(
            "cpts_ and distributions_ hold copies, so changing them would not change "
            "the model. Build a new one: BayesianNetworkEstimator.from_tables("
            "model.cpts_ | {name: table}). For a mutable copy, use dict(model.cpts_)."
        )

    __setitem__ = __delitem__ = __ior__ = _raise_read_only
    update = setdefault = pop = popitem = clear = _raise_read_only

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


class LazyTables(ReadOnlyDict):
    """Each variable's CPT. A noisy-MAX is expanded only when it is read."""

    def __init__(self, distributions: Mapping[Name, Any]) -> None:
        super().__init__(
            (name, d.to_frame() if isinstance(d, CPT) else d)
            for name, d in distributions.items()
        )

    def __getitem__(self, name: Name) -> pd.DataFrame:
        if isinstance(table := super().__getitem__(name), LabelledDistribution):
            dict.__setitem__(self, name, table := table.to_frame())
        return table

    get, items, values = Mapping.get, Mapping.items, Mapping.values  # type: ignore[assignment]
