"""XDSL, the format of GeNIe and SMILE."""

import re
from collections.abc import Iterator

import numpy as np

from ..._data.builder import NetworkBuilder
from ..._model.messages import format_items
from ..._model.types import Floats
from .markup import XML_CHARACTER, XML_DECLARATION, Element, escape_text
from .nodes import NODE_HEIGHT, NODE_WIDTH, Node

FORMAT_NAME = "XDSL"
NAME_PATTERN, LABEL_PATTERN = (
    re.compile(rf"(?:(?!\s){XML_CHARACTER})+"),
    re.compile(f"{XML_CHARACTER}+"),
)

# The first and last pyAgrum releases that are known to reverse the order of parents.
_AGRUM_VERSIONS = (1, 17), (3, 5)
_UNSUPPORTED_NODES = {
    "decision": "a decision",
    "equation": "a continuous equation node",
    "mau": "a utility",
    "utility": "a utility",
}


def read_network(root: Element, builder: NetworkBuilder) -> None:
    """Add the file's variables and CPTs to `builder`."""
    nodes = root.get_child("nodes").children
    if root.get_children("dynamic") or any(
        "dynamic" in node.attributes for node in nodes
    ):
        raise ValueError(
            "The network has time slices, which are not supported. Unroll it in GeNIe."
        )
    for node in nodes:
        with node.add_line_to_errors():
            name = node.attributes.get("id", "")
            if node.tag not in _CHANCE_NODES:
                kind = _UNSUPPORTED_NODES.get(node.tag, f"a {node.tag} node")
                raise ValueError(
                    f"{name!r} is {kind}, but only the discrete chance nodes "
                    f"{format_items(_CHANCE_NODES)} are supported."
                )
            # A state without an id gets GeNIe's default one.
            labels = [
                state.attributes.get("id") or f"State{i}"
                for i, state in enumerate(node.get_children("state"))
            ]
            builder.add_variable(name, labels)
    apps = [
        genie.attributes.get("app", "")
        for extensions in root.get_children("extensions")
        for genie in extensions.get_children("genie")
    ]
    agrum_app = next((app for app in apps if "agrum" in app.lower()), None)
    for node in nodes:
        with node.add_line_to_errors():
            name = node.attributes.get("id", "")
            parents = [
                x
                for element in node.get_children("parents")
                for x in element.text.split()
            ]
            if agrum_app and len(parents) > 1:
                parents = _reorder_agrum_parents(parents, agrum_app)
            if read_cpt := _CPT_READERS.get(node.tag):
                builder.get_table_shape(name, parents)
                builder.add_table(name, parents, read_cpt(node, builder, name, parents))
            else:
                _define_noisy_max(node, builder, name, parents)


def generate_lines(nodes: list[Node]) -> Iterator[str]:
    """Yield the lines of the file for `nodes`."""
    nodes = sorted(nodes, key=lambda node: node.y)  # parents come before their children
    yield f'{XML_DECLARATION}\n<smile version="1.0" id="unknown" numsamples="10000">'
    yield "  <nodes>"
    for node in nodes:
        yield f'    <cpt id="{escape_text(node.name)}">'
        yield from (
            f'      <state id="{escape_text(state)}" />' for state in node.states
        )
        if parent_text := " ".join(escape_text(parent.name) for parent in node.parents):
            yield f"      <parents>{parent_text}</parents>"
        numbers = " ".join(row for _, row in node.format_rows())
        yield f"      <probabilities>{numbers}</probabilities>\n    </cpt>"
    yield "  </nodes>\n  <extensions>"
    yield '    <genie version="1.0" app="sknbn" name="unknown">'
    for node in nodes:
        name, left, top = (
            escape_text(node.name),
            node.x - NODE_WIDTH // 2,
            node.y - NODE_HEIGHT // 2,
        )
        yield f'      <node id="{name}">\n        <name>{name}</name>'
        yield '        <interior color="e5f6f7" />\n        <outline color="000080" />'
        yield '        <font color="000000" name="Arial" size="8" />'
        right, bottom = left + NODE_WIDTH, top + NODE_HEIGHT
        yield f"        <position>{left} {top} {right} {bottom}</position>"
        yield "      </node>"
    yield "    </genie>\n  </extensions>\n</smile>"


def _reorder_agrum_parents(parents: list[str], app: str) -> list[str]:
    """Reverse `parents`: pyAgrum varies the first fastest, and GeNIe the last."""
    match = re.search(r" ([0-9]{1,4})\.([0-9]{1,4})\b", app)
    first, last = _AGRUM_VERSIONS
    if not (match and first <= (int(match[1]), int(match[2])) <= last):
        raise ValueError(
            f"The file was written by {app}. pyAgrum {first[0]}.{first[1]} to "
            f"{last[0]}.{last[1]} order CPT rows with the first parent fastest, unlike "
            "GeNIe, and this version's order is unknown. Save from pyAgrum as .bifxml."
        )
    return parents[::-1]


def _read_cpt(
    node: Element, builder: NetworkBuilder, name: str, parents: list[str]
) -> Floats:
    return node.read_numbers("probabilities")


def _read_deterministic(
    node: Element, builder: NetworkBuilder, name: str, parents: list[str]
) -> Floats:
    results = node.get_child("resultingstates").text.split()
    shape = builder.get_table_shape(name, parents)
    codes = {state: code for code, state in enumerate(builder.states[name])}
    builder.check_count(name, parents, len(results), shape[0])
    if unknown := dict.fromkeys(state for state in results if state not in codes):
        raise ValueError(
            f"{name!r} results in {format_items(unknown)}, but its states are "
            f"{format_items(codes)}."
        )
    table = np.zeros(shape)
    table[range(len(results)), [codes[state] for state in results]] = 1
    return table


def _define_noisy_max(
    node: Element, builder: NetworkBuilder, name: str, parents: list[str]
) -> None:
    """Add a noisy-MAX node.

    The file has a row for each state of each parent, ordered by `strengths`, and a last
    row for the leak. Its first state is the highest level.
    """
    sizes, n_states = builder.get_parent_sizes(name, parents), len(builder.states[name])
    numbers, ends = node.read_numbers("parameters"), np.cumsum(sizes, dtype=np.intp)
    builder.check_count(name, parents, len(numbers), (sum(sizes) + 1) * n_states)
    *blocks, leak = np.split(numbers.reshape(-1, n_states), ends)
    *orders, extra = np.split(node.read_numbers("strengths") if parents else ends, ends)
    effects = []
    for parent, block, order in zip(parents, blocks, orders, strict=True):
        if extra.size or sorted(order) != list(range(len(block))):
            raise ValueError(
                f"The strengths of {name!r} must number each state of each parent once."
            )
        effects.append(
            builder.normalize_probabilities(name, [parent], block[order.argsort()])
        )
    leak = builder.normalize_probabilities(name, [], leak)[0]
    builder.add_noisy_max(name, parents, leak, effects, np.arange(n_states)[::-1])


_CPT_READERS = {"cpt": _read_cpt, "deterministic": _read_deterministic}
_CHANCE_NODES = *_CPT_READERS, "noisymax"
