"""Reading and writing of BIF, NET, XMLBIF and XDSL network files.

Each format is a module with `read_network`, which fills a `NetworkBuilder`,
`generate_lines`, and the `NAME_PATTERN` and `LABEL_PATTERN` that it can represent.
"""

import gzip
import io
import zlib
from collections import Counter
from numbers import Integral
from os import PathLike
from pathlib import Path
from typing import Any

from sklearn.utils import check_scalar

from ..._data.builder import FILE_TOLERANCE, NetworkBuilder
from ..._data.schema import Schema
from ..._distributions.network import Network
from ..._model.messages import check_option, format_bytes, format_items
from ..files import write_atomically
from . import bif, markup, net, xdsl, xmlbif
from .nodes import Node, make_nodes

MAX_BYTES = 2**26
FORMATS = {
    ".bif": bif,
    ".net": net,
    ".xdsl": xdsl,
    ".xmlbif": xmlbif,
    ".bifxml": xmlbif,
    ".xml": xmlbif,
}
# Hugin's .oobn is NET inside a class. It is read only, as we write no classes.
READ_FORMATS = FORMATS | {".oobn": net}
XML_ROOT_FORMATS = {"bif": xmlbif, "smile": xdsl}


def read(
    path: str | PathLike[str], encoding: str, max_bytes: int
) -> tuple[Schema, Network]:
    """Read a network from a file."""
    file_format = _get_format(path, READ_FORMATS)
    check_scalar(max_bytes, "max_bytes", Integral, min_val=1)
    try:
        data = _read_bytes(path, max_bytes)
        builder = NetworkBuilder(FILE_TOLERANCE, max_bytes)
        # Weka gives XMLBIF the suffix .bif too.
        if file_format in (bif, net) and not data.startswith(b"<"):
            file_format.read_network(_decode_text(data, encoding), builder)
        else:
            root = markup.parse_xml(data)
            check_option("The root element", root.tag, XML_ROOT_FORMATS)
            XML_ROOT_FORMATS[root.tag].read_network(root, builder)
        return builder.build()
    except (ValueError, EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise ValueError(f"Cannot read {path}: {error}") from error


def write(schema: Schema, network: Network, path: str | PathLike[str]) -> None:
    """Write a network to a file, if the format can represent its names and labels."""
    file_format, nodes = _get_format(path, FORMATS), make_nodes(schema, network)
    for texts in [node.name for node in nodes], *(node.states for node in nodes):
        ((text, count),) = Counter(texts).most_common(1)
        if count > 1:
            raise ValueError(
                "Network files store text, and two names or labels are both "
                f"{text!r} as text. Rename one, or use save."
            )
    if unsupported := _find_unsupported_texts(nodes, file_format):
        remedy = "Write it as .xmlbif (XMLBIF), which can."
        if _find_unsupported_texts(nodes, xmlbif):
            remedy = "Rename them, or use save."
        raise ValueError(
            f"{file_format.FORMAT_NAME} cannot hold the names or labels "
            f"{format_items(unsupported)} so that other programs read them. "
            f"{remedy}"
        )
    with (
        write_atomically(path) as temporary_path,
        _get_opener(path)(temporary_path, "wt", encoding="utf-8") as file,
    ):
        file.writelines(f"{line}\n" for line in file_format.generate_lines(nodes))


def _get_format(path: str | PathLike[str], formats: dict[str, Any]) -> Any:
    suffix = Path(str(path).lower().removesuffix(".gz")).suffix
    check_option("The file's suffix", suffix, formats)
    return formats[suffix]


def _get_opener(path: str | PathLike[str]) -> Any:
    return gzip.open if Path(path).suffix.lower() == ".gz" else open


def _read_bytes(path: str | PathLike[str], max_bytes: int) -> bytes:
    data = bytearray()
    with _get_opener(path)(path, "rb") as file:
        while len(data) <= max_bytes and (block := file.read(2**20)):
            data += block
    if len(data) > max_bytes:
        raise ValueError(
            f"The file has over {format_bytes(max_bytes)}. If you trust it, raise "
            "max_bytes."
        )
    return bytes(data)


def _decode_text(data: bytes, encoding: str) -> str:
    try:
        return (
            io.TextIOWrapper(io.BytesIO(data), encoding).read().removeprefix("\ufeff")
        )
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(
            f"Line {line} is not in {encoding}. Pass the file's encoding, as in "
            "encoding='latin-1'."
        ) from error


def _find_unsupported_texts(nodes: list[Node], file_format: Any) -> dict[str, None]:
    names = [
        node.name for node in nodes if not file_format.NAME_PATTERN.fullmatch(node.name)
    ]
    labels = [
        x
        for node in nodes
        for x in node.states
        if not file_format.LABEL_PATTERN.fullmatch(x)
    ]
    return dict.fromkeys(names + labels)
