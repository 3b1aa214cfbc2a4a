"""Posteriors for rows of evidence, and for variants in which some values differ."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from .._data.evidence import EvidenceReader, ParsedEvidence
from .._data.labels import normalize_label
from .._data.schema import Schema
from .._estimators.unwrap import copy_with_lenient_evidence, unwrap_model
from .._model.errors import ImpossibleEvidenceError
from .._model.evidence import make_batch_slices
from .._model.messages import format_items
from .._model.records import group_rows
from .._model.types import MISSING, Codes, Floats, Integers, Mask, Name

#: The maximum number of evidence values and probabilities in one inference call.
MAX_BATCH_ELEMENTS = 2**23


def read_target(reader: EvidenceReader, target: Name) -> int:
    """Return the index of `target`, which must name exactly one variable."""
    if reader.schema.as_list(target) != [target]:
        raise TypeError(f"target must be the name of one variable; got {target!r}.")
    return reader.get_target_indices([target])[0]


class UniqueQueries:
    """The distinct rows of `evidence`, each a query for the posterior of `target`.

    A variant is a copy of a query with some evidence changed or removed.

    Attributes
    ----------
    schema : Schema
        The target, followed by the variables in `evidence`.
    names : list
        The names in `schema`, followed by the context columns in `evidence`. A column
        index refers to this list.
    codes : array of shape (variables in schema, queries)
    has_evidence : array of shape (names, queries)
        True where a query has a label, a set, a likelihood or a context value.
    posteriors : array of shape (queries, target states)
        NaN where the evidence is impossible.
    is_possible : array of shape (queries,)
    batch_size : int
        The number of variants in one inference call for the target.
    """

    def __init__(self, model: Any, target: Name, evidence: Any) -> None:
        unwrapped = unwrap_model(model)
        self.target, self.reader = target, (reader := unwrapped.model.reader_)
        read_target(reader, target)
        frame = unwrapped.read_frame(evidence)
        frame = frame.loc[:, [name != target for name in frame]]
        parsed, states = reader.read(frame), reader.schema.states
        variable_names = [target, *(name for name in states if name in frame)]
        self.schema = Schema({name: states[name] for name in variable_names})
        self.names, self.index = [*variable_names, *parsed.scores], frame.index
        self._variables = np.array(reader.schema.get_indices(variable_names))

        observed = parsed.observed
        codes = observed.codes[self._variables]
        has_evidence = [code != MISSING for code in codes]
        for i, v in enumerate(self._variables):
            if v in observed.likelihoods:
                has_evidence[i] |= (observed.likelihoods[v] < 1).any(0)
        for name in parsed.scores:
            has_evidence.append(
                np.array([normalize_label(x) is not None for x in frame[name]], bool)
            )
        parts = observed.likelihoods, observed.numbers, observed.ranges, parsed.scores
        numbers = [values for part in parts for values in part.values()]
        unique, self._inverse = group_rows(np.vstack([codes, has_evidence, *numbers]))
        self.codes = codes.take(unique, axis=1)
        self.has_evidence = np.array(has_evidence)[:, unique]
        self._parsed = parsed.take(unique)

        n_states = self.schema.sizes[0]
        self.batch_size = max(MAX_BATCH_ELEMENTS // (len(states) + n_states), 1)
        # A generated variant may be impossible, which is not an error in user input.
        self._inference = copy_with_lenient_evidence(unwrapped.model, "nan").inference_
        indices = np.arange(len(self))
        self.posteriors = self._compute_posteriors(indices, lambda *_: None)
        self.is_possible = ~np.isnan(self.posteriors[:, 0])
        if unwrapped.model.on_impossible == "error" and not self.is_possible.all():
            raise ImpossibleEvidenceError(
                "The evidence is impossible under this model in the rows with index "
                f"{self.format_row_labels(~self.is_possible)}. Fit with a prior, or "
                "set on_impossible='nan' to get NaN for those rows."
            )

    def __len__(self) -> int:
        return self.codes.shape[1]

    def compute_with_changes(
        self,
        query_indices: Integers,
        columns: Integers,
        codes: Codes,
        targets: Sequence[Name] | None = None,
    ) -> Floats:
        """Return the variants' posteriors, shaped (variants, states of `targets`).

        Variant i is query `query_indices[i]` with `columns[:, i]` set to `codes[:, i]`.
        """

        def set_codes(variants: ParsedEvidence, batch: slice) -> None:
            index = self._variables[columns[:, batch]]
            np.put_along_axis(variants.observed.codes, index, codes[:, batch], axis=0)

        return self._compute_posteriors(query_indices, set_codes, targets)

    def compute_without_columns(
        self, query_indices: Integers, columns: Integers
    ) -> Floats:
        """Return the posterior of query `query_indices[i]` without `columns[i]`."""

        def remove_evidence(variants: ParsedEvidence, batch: slice) -> None:
            for column in np.unique(columns[batch]):
                rows, name = columns[batch] == column, self.names[column]
                if name in variants.scores:
                    variants.scores[name][:, rows] = 0
                    continue
                variants.observed.codes[(v := self._variables[column]), rows] = MISSING
                if v in variants.observed.likelihoods:
                    variants.observed.likelihoods[v][:, rows] = 1
                if v in variants.observed.ranges:
                    variants.observed.ranges[v][:, rows] = np.nan

        return self._compute_posteriors(query_indices, remove_evidence)

    def read_candidates(self, names: Any) -> list[Name]:
        """Validate `names`; for None, return all variables except the target."""
        schema = self.reader.schema
        if names is None:
            return [name for name in schema.names if name != self.target]
        selected = list(dict.fromkeys(schema.as_list(names)))
        for name in selected:
            if name == self.target or name in self.reader.context.transformers:
                raise ValueError(
                    "candidates must not include the target or a context column; got "
                    f"{name!r}. Remove it."
                )
            schema.get_index(name)
        return selected

    def expand_to_rows(self, frame: pd.DataFrame) -> pd.DataFrame:
        """Expand `frame` from one row per query to one per row of the evidence."""
        return frame.take(self._inverse).set_axis(self.index)

    def format_row_labels(self, selected: Mask) -> str:
        """Format the index labels of the rows that have the `selected` queries."""
        return format_items(self.index[selected[self._inverse]].tolist())

    def _compute_posteriors(
        self,
        query_indices: Integers,
        edit: Callable[[ParsedEvidence, slice], None],
        targets: Sequence[Name] | None = None,
    ) -> Floats:
        """Apply `edit` to copies of the queries and run inference, in batches."""
        sizes = self.reader.schema.sizes
        variables = self.reader.get_target_indices(targets or [self.target])
        n_states = sum(sizes[v] for v in variables)
        posteriors = np.empty((len(query_indices), n_states))
        batch_size = MAX_BATCH_ELEMENTS // (len(sizes) + n_states)
        for batch in make_batch_slices(len(query_indices), batch_size):
            variants = self._parsed.take(query_indices[batch])
            original = replace(variants.observed, codes=variants.observed.codes.copy())
            edit(variants, batch)
            # `with_codes` discards the continuous value of each code that changed.
            observed = original.with_codes(variants.observed.codes)
            rows = replace(variants, observed=observed).evidence
            posteriors[batch] = self._inference.compute_marginals(rows, variables).T
        return posteriors
