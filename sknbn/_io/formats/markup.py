"""An XML parser that records line numbers, and neither expands nor fetches entities."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NoReturn
from xml.parsers import expat
from xml.sax.saxutils import escape

import numpy as np

from ..._model.types import Floats
from .scanner import parse_float

MAX_DEPTH = 100
#: The characters that XML can hold.
XML_CHARACTER = r"[\t\n\r -\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]"
XML_DECLARATION = '<?xml version="1.0" encoding="UTF-8"?>'


@dataclass(slots=True)
class Element:
    """An element. Its tag and the names of its attributes are in lower case."""

    tag: str
    attributes: dict[str, str]
    line: int
    children: list["Element"] = field(default_factory=list)
    text_chunks: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        """The stripped text of an element that must have no children."""
        if self.children:
            raise ValueError(
                f"<{self.tag}> should hold text, but holds <{self.children[0].tag}>. "
                "If that is part of a name or a label, write its < as &lt;."
            )
        return "".join(self.text_chunks).strip()

    def get_children(self, *tags: str) -> list["Element"]:
        """Return the children whose tag is in `tags`."""
        return [child for child in self.children if child.tag in tags]

    def get_child(self, tag: str) -> "Element":
        """Return the only child with `tag`, or raise `ValueError`."""
        if len(matches := self.get_children(tag)) != 1:
            raise ValueError(f"<{self.tag}> needs one <{tag}>; it has {len(matches)}.")
        return matches[0]

    def read_numbers(self, tag: str) -> Floats:
        """Return the numbers in the child with `tag`."""
        return np.fromiter(
            map(parse_float, self.get_child(tag).text.split()), np.float64
        )

    @contextmanager
    def add_line_to_errors(self) -> Iterator[None]:
        """Prefix the message of a `ValueError` with this element's line."""
        try:
            yield
        except ValueError as error:
            raise ValueError(f"Line {self.line}: {error}") from error


def parse_xml(data: bytes) -> Element:
    """Return the root of a document, which declares its own encoding."""
    parser, stack = expat.ParserCreate(), [Element("", {}, 0)]

    def start_element(tag: str, attributes: dict[str, str]) -> None:
        if len(stack) > MAX_DEPTH:
            raise ValueError(f"The elements are nested over {MAX_DEPTH} deep.")
        attributes = {name.lower(): value for name, value in attributes.items()}
        element = Element(tag.lower(), attributes, parser.CurrentLineNumber)
        stack[-1].children.append(element)
        stack.append(element)

    def reject_entity(name: str, *_: object) -> NoReturn:
        raise ValueError(f"The entity {name[:30]!r} is not expanded. Use its value.")

    parser.buffer_text = parser.specified_attributes = True
    parser.StartElementHandler = start_element
    parser.EndElementHandler = lambda _: stack.pop()
    parser.CharacterDataHandler = lambda text: stack[-1].text_chunks.append(text)
    parser.EntityDeclHandler = parser.SkippedEntityHandler = reject_entity
    try:
        parser.Parse(data, True)
    except expat.ExpatError as error:
        raise ValueError(
            f"Line {error.lineno}: This is not valid XML "
            f"({expat.ErrorString(error.code)}). {_suggest_cause(data)}"
        ) from error
    except (ValueError, LookupError) as error:  # the latter for an unknown encoding
        raise ValueError(f"Line {parser.CurrentLineNumber}: {error}") from error
    return stack[0].children[0]


def _suggest_cause(data: bytes) -> str:
    if b"aGrUM" in data:
        return (
            "Unless it is truncated, a name, label or description holds <, & or ]]>, "
            "which pyAgrum does not escape. Write them as &lt;, &amp; and ]]&gt;, or "
            "have pyAgrum save as .net."
        )
    return (
        "Is it truncated, is a < or & not escaped, or does it declare the wrong "
        "encoding?"
    )


def escape_text(text: str) -> str:
    """Escape `text` for XML, including whitespace that some parsers collapse."""
    text = escape(text, {'"': "&quot;"})
    return re.sub(r"[\t\n\r]|(?<= ) ", lambda match: f"&#{ord(match[0])};", text)
