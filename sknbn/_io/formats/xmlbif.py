"""XMLBIF 0.3, of JavaBayes, Weka, pgmpy and pyAgrum. It holds almost any label."""

import re
from collections.abc import Iterator

from ..._data.builder import NetworkBuilder
from .markup import XML_CHARACTER, XML_DECLARATION, Element, escape_text
from .nodes import Node

FORMAT_NAME = "XMLBIF"
NAME_PATTERN = LABEL_PATTERN = re.compile(rf"(?!\s){XML_CHARACTER}+(?<!\s)")


def read_network(root: Element, builder: NetworkBuilder) -> None:
    """Add the file's variables and CPTs to `builder`."""
    network = root.get_child("network")
    for variable in network.get_children("variable"):
        with variable.add_line_to_errors():
            name = variable.get_child("name").text
            kind = variable.attributes.get("type", "nature").lower()
            if kind not in ("nature", "chance", "discrete"):
                raise ValueError(
                    f"{name!r} is a {kind} node, but only discrete chance nodes are "
                    "supported."
                )
            builder.add_variable(
                name, [state.text for state in variable.get_children("outcome")]
            )
    for definition in network.get_children("definition", "probability"):
        with definition.add_line_to_errors():
            parents = [parent.text for parent in definition.get_children("given")]
            builder.add_table(
                definition.get_child("for").text,
                parents,
                definition.read_numbers("table"),
            )


def generate_lines(nodes: list[Node]) -> Iterator[str]:
    """Yield the lines of the file for `nodes`."""
    yield f'{XML_DECLARATION}\n<BIF VERSION="0.3">\n<NETWORK>\n<NAME>unknown</NAME>'
    for node in nodes:
        yield f'<VARIABLE TYPE="nature">\n  <NAME>{escape_text(node.name)}</NAME>'
        yield from (
            f"  <OUTCOME>{escape_text(state)}</OUTCOME>" for state in node.states
        )
        yield f"  <PROPERTY>position = ({node.x}, {node.y})</PROPERTY>\n</VARIABLE>"
    for node in nodes:
        yield f"<DEFINITION>\n  <FOR>{escape_text(node.name)}</FOR>"
        yield from (f"  <GIVEN>{escape_text(p.name)}</GIVEN>" for p in node.parents)
        yield "  <TABLE>"
        yield from (f"    {row}" for _, row in node.format_rows())
        yield "  </TABLE>\n</DEFINITION>"
    yield "</NETWORK>\n</BIF>"
