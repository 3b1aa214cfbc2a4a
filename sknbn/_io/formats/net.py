"""Hugin's NET language, which SamIam, gRain, bnlearn and pyAgrum write too.

::

    file      = ("net" block)? (node | potential)*  |  class
    class     = "class" name "{" (attribute | node | potential)* "}"
    node      = "discrete"? "node" name block
    potential = "potential" "(" name ("|" name*)? ")" block
    block     = "{" attribute* "}"
    attribute = name "=" value ";"

pyAgrum neither quotes nor escapes text, so only its layout delimits names and labels.
A node or a family in exactly that layout is matched first, and may contain any symbol.
"""

import math
import re
from collections.abc import Container, Iterator
from itertools import accumulate, pairwise
from operator import mul
from typing import Any

import numpy as np

from ..._data.builder import NetworkBuilder
from ..._model.types import Floats, Name
from .nodes import NODE_HEIGHT, NODE_WIDTH, Node
from .scanner import STRING, Scanner, split_words, unquote_word

FORMAT_NAME = "NET"
# The keywords of Hugin's grammar, and the other tokens of SamIam's and pyAgrum's.
_KEYWORDS = (
    "class|continuous|decision|discrete|function|instance|net|node|potential|temporal"
    "|utility|__Map__|NaN|data|experience"
)
NAME_PATTERN = re.compile(rf"(?!(?:{_KEYWORDS})\Z)[A-Za-z_][A-Za-z0-9_]*")
# Printable ASCII, without " and \. Programs differ on escapes, and on encodings.
LABEL_PATTERN = re.compile(r"[ !#-\[\]-~]+")

_UNSUPPORTED_NODES = {
    "continuous": "a continuous node",
    "decision": "a decision",
    "function": "a function node",
    "instance": "an instance of another class",
    "utility": "a utility",
}
# Labels without quotes: states = ([0;1[ [1;2] );
# The match stops at the next `states`; otherwise a one-line file takes quadratic time.
_UNQUOTED_STATES = re.compile(r'\( *+([^\s"%](?:(?!states *+=).)*?)\) *+;')
_AGRUM_NODE = re.compile(
    r'(?m)^node (.+) \{\n   states = \((.+) \);\n   label = "\1";\n   ID = "\1";\n\}'
)
# Quotes are special only around a whole label, where users add them to keep a space.
_AGRUM_LABEL = re.compile(rf"{STRING}(?!\S)|\S+")
_AGRUM_FAMILY = re.compile(r"(?m)^potential \((.+)\) (?=\{$)")
_SPLIT_LABEL_HINT = (
    "pyAgrum writes a label with a space as two labels. Put such labels in double "
    "quotes, or save from pyAgrum as .bifxml."
)


def read_network(text: str, builder: NetworkBuilder) -> None:
    """Add the file's variables and CPTs to `builder`."""
    scanner, potentials, in_class = Scanner(text, "%"), [], False
    software = ""
    builder.tolerance = math.inf  # Hugin normalizes rows of arbitrary weights
    with scanner.add_line_to_errors():
        while scanner.has_tokens() or in_class:
            if in_class and scanner.accept("}"):
                in_class = False
                continue
            if node := scanner.match(_AGRUM_NODE):
                builder.add_variable(node[1], _split_agrum_labels(node[1], node[2]))
                continue
            if family := _read_agrum_family(scanner, builder.states):
                potentials.append(_read_potential(scanner, family))
                continue
            kind = scanner.read_word("'node' or 'potential'")
            if in_class and scanner.accept("="):
                scanner.read_until(";")
            elif kind == "net":
                software = _read_block(scanner).get("software", "")
            elif kind == "class" and not (in_class or builder.states):
                in_class = bool(scanner.read_until("{"))
            elif kind == "potential":
                potentials.append(_read_potential(scanner, _read_family(scanner)))
            else:
                _read_node(scanner, builder, kind)
        for scanner.error_offset, name, parents, numbers in potentials:
            shape = builder.get_table_shape(name, parents)
            if numbers is None:  # Hugin's default
                numbers = np.ones(shape)
            if "aGrUM" in software and numbers.size < math.prod(shape):
                raise ValueError(
                    f"The CPT of {name!r} is too small for its states and parent "
                    f"configurations. {_SPLIT_LABEL_HINT}"
                )
            builder.add_table(name, parents, numbers)


def generate_lines(nodes: list[Node]) -> Iterator[str]:
    """Yield the lines of the file for `nodes`."""
    yield f"net\n{{\n  node_size = ({NODE_WIDTH} {NODE_HEIGHT});\n}}"
    bottom = max(node.y for node in nodes) + NODE_HEIGHT  # Hugin's y axis points up
    for node in nodes:
        states = " ".join(f'"{state}"' for state in node.states)
        yield f'node {node.name}\n{{\n  label = "{node.name}";'
        yield f"  position = ({node.x} {bottom - node.y});\n  states = ({states});\n}}"
    for node in nodes:
        parent_text = " ".join(parent.name for parent in node.parents)
        yield f"potential ({node.name}{parent_text and ' | '}{parent_text})"
        yield "{\n  data ="
        # Each parent adds a level of parentheses, which encloses `span` rows.
        spans = [1, *accumulate((len(p.states) for p in node.parents[::-1]), mul)]
        for i, (_, row) in enumerate(node.format_rows()):
            opened, closed = (sum(n % span == 0 for span in spans) for n in (i, i + 1))
            end = ";" * (i + 1 == spans[-1])
            yield f"    {'(' * opened:>{len(spans)}}{row}{')' * closed}{end}"
        yield "}"


def _read_block(scanner: Scanner) -> dict[str, Any]:
    """Return the attributes: `data` as numbers, `states` as labels, others as text."""
    scanner.expect("{")
    attributes: dict[str, Any] = {}
    while not scanner.accept("}"):
        name = scanner.read_word("an attribute or '}'")
        scanner.expect("=")
        if name in ("data", "states") and name in attributes:
            raise ValueError(f"This block gives its {name} twice. Remove one.")
        if name == "data":
            attributes[name] = np.array(scanner.read_numbers("(),"))
        elif name != "states":
            attributes[name] = scanner.read_until(";")
        elif unquoted_states := scanner.match(_UNQUOTED_STATES):
            attributes[name] = split_words(unquoted_states[1])
        else:
            scanner.expect("(")
            attributes[name] = split_words(scanner.read_until(")"), ",")
            scanner.expect(";")
    return attributes


def _read_node(scanner: Scanner, builder: NetworkBuilder, kind: str) -> None:
    if kind == "temporal":
        raise ValueError("The network has time slices, which are not supported.")
    if kind == "discrete":
        kind = scanner.read_word("'node'")
    if kind in _UNSUPPORTED_NODES:
        name = scanner.read_word("a name")
        name = scanner.read_word("a name") if name == "node" else name
        raise ValueError(
            f"{name!r} is {_UNSUPPORTED_NODES[kind]}, but only discrete chance nodes "
            "are supported."
        )
    if kind != "node":
        raise ValueError(f"Expected 'node' or 'potential', but found {kind[:30]!r}.")
    name, error_offset = scanner.read_word("a node's name"), scanner.error_offset
    attributes = _read_block(scanner)
    scanner.error_offset, labels = error_offset, attributes.get("states", [])
    if not any(labels):  # Hugin shows the values of numbered and interval nodes
        values = split_words(attributes.get("state_values", ""), "()")
        if attributes.get("subtype", "").strip() == "interval":
            values = [f"{low} - {high}" for low, high in pairwise(values)]
        elif attributes.get("subtype", "").strip() == "boolean":
            values = ["false", "true"]
        labels = values or [*map(str, range(len(labels)))]
    builder.add_variable(name, labels)


def _split_agrum_labels(name: str, text: str) -> list[str]:
    labels = [*map(unquote_word, _AGRUM_LABEL.findall(text))]
    if len(set(labels)) < len(labels):
        raise ValueError(f"{name!r} has a state twice. {_SPLIT_LABEL_HINT}")
    return labels


def _read_agrum_family(scanner: Scanner, declared: Container[Name]) -> list[str] | None:
    """Consume ``potential (name)`` or ``potential ( name | parent   parent   )``."""
    if not (line := scanner.peek(_AGRUM_FAMILY)):
        return None
    family = [line[1]]
    name, _, parents = line[1].removeprefix(" ").partition(" | ")
    if parents.endswith("   "):
        family = [name, *parents.split("   ")[:-1]]
    if not all(member in declared for member in family):
        return None
    scanner.match(_AGRUM_FAMILY)
    return family


def _read_family(scanner: Scanner) -> list[str]:
    """Consume a node's name and its parents' names, in parentheses."""
    scanner.expect("(")
    name = scanner.read_word("a node's name")
    if scanner.accept("|"):
        return [name, *split_words(scanner.read_until(")"))]
    scanner.expect(")")
    return [name]


def _read_potential(
    scanner: Scanner, family: list[str]
) -> tuple[int, str, list[str], Floats | None]:
    (name, *parents), error_offset = family, scanner.error_offset
    attributes = _read_block(scanner)
    if "data" not in attributes and attributes.get("model_data", "").strip("() \t\n"):
        scanner.error_offset = error_offset
        raise ValueError(
            f"{name!r} has expressions but no data. Have Hugin generate its table, and "
            "save the network again."
        )
    return error_offset, name, parents, attributes.get("data")
