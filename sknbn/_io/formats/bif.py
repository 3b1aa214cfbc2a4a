"""The Bayesian Interchange Format of JavaBayes, bnlearn, pgmpy and pyAgrum.

::

    file        = (network | variable | probability)*
    network     = "network" name "{" property* "}"
    variable    = "variable" name "{" (property | type)* "}"
    type        = "type" "discrete" "[" size "]" "{" labels "}" ";"
    probability = "probability" "(" name "|"? names ")" "{" (property | entry)* "}"
    entry       = ("(" labels ")" | "default" | "table") numbers ";"
    property    = "property" anything ";"
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..._data.builder import NetworkBuilder, format_row_name
from ..._model.messages import format_items
from ..._model.types import Floats
from .nodes import Node
from .scanner import Scanner, split_words

FORMAT_NAME = "BIF"
# Labels follow pyAgrum's grammar. Names must be identifiers, because bnlearn drops a
# node such as Petal.Width.
_KEYWORDS = "network|variable|probability|property|type|discrete|table|default"
_WORD = r"(?:[A-Za-z_]|[0-9]+[A-DF-Za-df-z_])[A-Za-z0-9_.?%-]*"
NAME_PATTERN = re.compile(rf"(?!(?:{_KEYWORDS})\Z)[A-Za-z_][A-Za-z0-9_]*")
LABEL_PATTERN = re.compile(rf"(?!(?:{_KEYWORDS})\Z){_WORD}|[+-]?[0-9]+")

_DEFAULT_ROW = -1
_PROPERTY = re.compile(r'(?:"[^"\n]*+"|[^;])*+;')


class TableEntry(NamedTuple):
    """A CPT row with its parent configuration, a default row, or a whole CPT."""

    error_offset: int
    kind: str
    labels: str
    numbers: list[float]


def read_network(text: str, builder: NetworkBuilder) -> None:
    """Add the file's variables and CPTs to `builder`."""
    scanner, blocks = Scanner(text), []
    with scanner.add_line_to_errors():
        while scanner.has_tokens():
            kind = scanner.read_keyword("network", "variable", "probability")
            if kind == "network":
                scanner.read_until("{")
                for _ in _iterate_statements(scanner):
                    pass
            elif kind == "variable":
                _read_variable(scanner, builder)
            else:
                scanner.expect("(")
                family, error_offset = (
                    split_words(scanner.read_until(")"), ",|"),
                    scanner.error_offset,
                )
                scanner.expect("{")
                blocks.append((error_offset, family or [""], [*_read_entries(scanner)]))
        # CPTs are built last, because they may precede their variables in the file.
        for scanner.error_offset, (name, *parents), entries in blocks:
            builder.add_table(
                name, parents, _build_table(scanner, builder, name, parents, entries)
            )


def generate_lines(nodes: list[Node]) -> Iterator[str]:
    """Yield the lines of the file for `nodes`."""
    yield "network unknown {\n}"
    for node in nodes:
        yield f"variable {node.name} {{"
        yield f"  type discrete [ {len(node.states)} ] {{ {', '.join(node.states)} }};"
        yield f"  property position = ({node.x}, {node.y});\n}}"
    for node in nodes:
        parent_text = ", ".join(parent.name for parent in node.parents)
        yield f"probability ( {node.name}{parent_text and ' | '}{parent_text} ) {{"
        for labels, row in node.format_rows(", "):
            yield f"  ({', '.join(labels)}) {row};" if labels else f"  table {row};"
        yield "}"


def _iterate_statements(scanner: Scanner, *keywords: str) -> Iterator[str]:
    """Yield the first token of each statement in a block, skipping properties."""
    while not scanner.accept("}"):
        if "table" in keywords and scanner.accept("("):
            yield "("
        elif (kind := scanner.read_keyword(*keywords, "property", "}")) != "property":
            yield kind
        elif not scanner.match(_PROPERTY):
            raise ValueError("This property never ends in ';'. Is the file truncated?")
    scanner.accept(";")


def _read_variable(scanner: Scanner, builder: NetworkBuilder) -> None:
    name = scanner.read_word("a variable's name")
    scanner.expect("{")
    for _ in _iterate_statements(scanner, "type"):
        if (kind := scanner.read_word("'discrete'")) != "discrete":
            raise ValueError(
                f"{name!r} is {kind}, but only discrete variables are supported."
            )
        scanner.expect("[")
        size = scanner.read_word("the number of states")
        scanner.expect("]")
        scanner.expect("{")
        labels = _split_labels(
            scanner.read_until("}"), int(size) if size.isdecimal() else -1
        )
        if str(len(labels)) != size:
            raise ValueError(
                f"{name!r} should have {size} states; got {format_items(labels)}."
            )
        builder.add_variable(name, labels)
        scanner.accept(";")
    if name not in builder.states:
        raise ValueError(f"{name!r} has no type statement to declare its states.")


def _split_labels(text: str, n_labels: int) -> list[str]:
    """Split a list of labels, which pgmpy leaves unquoted even with spaces."""
    labels = split_words(text, ",")
    if len(labels) > n_labels and '"' not in text:
        return [label.strip() for label in text.split(",")]
    return labels


def _read_entries(scanner: Scanner) -> Iterator[TableEntry]:
    for kind in _iterate_statements(scanner, "table", "default"):
        error_offset, labels = (
            scanner.error_offset,
            scanner.read_until(")") if kind == "(" else "",
        )
        yield TableEntry(error_offset, kind, labels, scanner.read_numbers(","))


def _build_table(
    scanner: Scanner,
    builder: NetworkBuilder,
    name: str,
    parents: list[str],
    entries: list[TableEntry],
) -> Floats:
    """Assemble the `entries` of a probability block into a CPT."""
    (n_rows, n_states), start = (
        builder.get_table_shape(name, parents),
        scanner.error_offset,
    )
    if [entry.kind for entry in entries] == ["table"]:
        # Only in a `table` entry does the child's state vary slowest.
        builder.check_count(name, parents, len(entries[0].numbers), n_rows * n_states)
        return np.reshape(entries[0].numbers, (n_states, n_rows)).T

    codes = [{x: i for i, x in enumerate(builder.states[parent])} for parent in parents]
    rows: dict[int, list[float]] = {}
    for scanner.error_offset, kind, text, numbers in entries:
        if kind == "table":
            raise ValueError(f"The table of {name!r} must be its block's only entry.")
        row = (
            _DEFAULT_ROW
            if kind == "default"
            else _get_row_index(name, parents, codes, text)
        )
        if row in rows or len(numbers) != n_states:
            row_name = (
                "The default"
                if row == _DEFAULT_ROW
                else builder.format_row_name(name, parents, row)
            )
            problem = f"needs {n_states} numbers; it has {len(numbers)}"
            raise ValueError(
                f"{row_name} {'is given twice' if row in rows else problem}."
            )
        rows[row] = numbers
    scanner.error_offset, default = start, rows.pop(_DEFAULT_ROW, None)
    if default is None and len(rows) < n_rows:
        missing_row = next(row for row in range(n_rows) if row not in rows)
        raise ValueError(
            f"{builder.format_row_name(name, parents, missing_row)} is not given."
        )
    table = np.full((n_rows, n_states), default or np.nan)
    if rows:
        table[list(rows)] = list(rows.values())
    return table


def _get_row_index(
    name: str, parents: list[str], codes: list[dict[str, int]], text: str
) -> int:
    """Return the index of the CPT row for the parent configuration in `text`."""
    labels, row = _split_labels(text, len(parents)), 0
    if len(labels) != len(parents):
        raise ValueError(
            f"A row of {name!r} needs a label for each of the parents "
            f"[{format_items(parents)}]; it has [{format_items(labels)}]."
        )
    for label, parent_codes in zip(labels, codes, strict=True):
        if label not in parent_codes:
            raise ValueError(
                f"{format_row_name(name, parents, labels)} has the unknown label "
                f"{label!r}. That parent's states are {format_items(parent_codes)}."
            )
        row = row * len(parent_codes) + parent_codes[label]
    return row
