"""Type-preserving JSON serialization of parameters, labels and arrays.

None, booleans, numbers, strings and lists are stored as they are. Any other value is an
object with one key, its type tag, whose value is the result of the codec's `encode`.
"""

import datetime as dt
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from decimal import Decimal
from io import BytesIO
from typing import Any, NamedTuple
from zipfile import ZIP_STORED, ZipFile

import dateutil.tz
import networkx as nx
import numpy as np
import pandas as pd
import torch
from sklearn.frozen import FrozenEstimator

from .._model.messages import format_items
from .._model.serialization import get_state, is_stored
from .migrations import upgrade_estimator, upgrade_object

#: The default limit on a file's unpacked size minus its size on disk, in bytes.
MAX_GROWTH = 3 * 2**28


class DeserializationError(ValueError):
    """A file that is not loaded because of its format, version, size or types."""


class Codec(NamedTuple):
    """The conversion of one type to and from simpler serializable values."""

    value_type: Any
    encode: Callable[[Any], Any]
    decode: Callable[[Any], Any]


def _decode_graph(parts: list[Any]) -> nx.DiGraph:
    graph = nx.DiGraph()
    graph.add_nodes_from(parts[0])
    graph.add_edges_from(parts[1])
    return graph


def _decode_index(parts: list[Any]) -> pd.Index:
    labels, names = parts
    if len(names) > 1:
        return pd.MultiIndex.from_tuples(labels, names=names)
    return pd.Index(labels, name=names[0], tupleize_cols=False)


def _encode_timestamp(timestamp: pd.Timestamp) -> list[Any]:
    return [timestamp.isoformat(), timestamp.unit, _get_time_zone_name(timestamp.tz)]


def _get_time_zone_name(zone: Any) -> str | None:
    """Return the name by which pandas finds `zone`, or None if it has none."""
    if isinstance(zone, dateutil.tz.tzfile):
        # dateutil exposes the zone's file only in the repr: tzfile('.../Europe/Rome').
        match = re.search(r"'(?:.*zoneinfo/)?(.+)'", repr(zone))
        return match and f"dateutil/{match[1]}"
    return getattr(zone, "key", None) or getattr(zone, "zone", None)  # zoneinfo, pytz


def _decode_timestamp(parts: list[Any]) -> pd.Timestamp:
    text, unit, zone_name = parts
    try:
        timestamp = pd.Timestamp(text).as_unit(unit)
    except ValueError:  # pandas cannot parse a historical UTC offset with seconds
        timestamp = pd.Timestamp(dt.datetime.fromisoformat(text)).as_unit(unit)
    if zone_name is not None:
        # The UTC offset in `text` suffices if this machine does not have the zone.
        with suppress(KeyError, ValueError):
            converted = timestamp.tz_convert(zone_name)
            if converted.utcoffset() == timestamp.utcoffset():
                return converted
    return timestamp


def _decode_interval(parts: list[Any]) -> pd.Interval:
    left, right, closed = parts
    # pandas requires one zone, but an unnamed zone may give two UTC offsets.
    if getattr(left, "tz", None) is not None:
        right = right.tz_convert(left.tz)
    return pd.Interval(left, right, closed)


def _decode_bit_generator(state: dict[str, Any]) -> np.random.BitGenerator:
    classes = {cls.__name__: cls for cls in np.random.BitGenerator.__subclasses__()}
    bit_generator = classes[state["bit_generator"]]()
    bit_generator.state = state
    return bit_generator


def _decode_random_state(state: Any) -> np.random.RandomState:
    generator = np.random.RandomState(_decode_bit_generator(state))
    generator.set_state(state)
    return generator


# The first matching type is used, so a subclass must precede its base class.
CODECS = {
    "tuple": Codec(tuple, list, tuple),
    "set": Codec(set | frozenset, lambda x: sorted(x, key=repr), set),
    "dict": Codec(Mapping, lambda x: list(map(list, x.items())), dict),
    "graph": Codec(nx.DiGraph, lambda x: [list(x), list(x.edges())], _decode_graph),
    "list": Codec(range | nx.reportviews.OutEdgeView, list, list),
    "objects": Codec(
        np.ndarray,
        lambda x: [x.ravel().tolist(), x.shape],
        lambda parts: np.fromiter(parts[0], object).reshape(parts[1]),
    ),
    "index": Codec(pd.Index, lambda x: [x.tolist(), list(x.names)], _decode_index),
    "series": Codec(
        pd.Series, lambda x: [x.to_numpy(), x.index], lambda parts: pd.Series(*parts)
    ),
    "frame": Codec(
        pd.DataFrame,
        lambda x: [x.to_numpy(), x.index, x.columns],
        lambda parts: pd.DataFrame(*parts),
    ),
    "interval": Codec(
        pd.Interval, lambda x: [x.left, x.right, x.closed], _decode_interval
    ),
    "period": Codec(
        pd.Period,
        lambda x: [str(x.start_time), x.freqstr],
        lambda parts: pd.Period(*parts),
    ),
    "timestamp": Codec(pd.Timestamp, _encode_timestamp, _decode_timestamp),
    "duration": Codec(
        pd.Timedelta,
        lambda x: [x.value, x.unit],
        lambda parts: pd.Timedelta(parts[0]).as_unit(parts[1]),
    ),
    "timedelta": Codec(
        dt.timedelta,
        lambda x: [x.days, x.seconds, x.microseconds],
        lambda parts: dt.timedelta(*parts),
    ),
    "datetime": Codec(dt.datetime, dt.datetime.isoformat, dt.datetime.fromisoformat),
    "date": Codec(dt.date, dt.date.isoformat, dt.date.fromisoformat),
    "time": Codec(dt.time, dt.time.isoformat, dt.time.fromisoformat),
    "decimal": Codec(Decimal, str, Decimal),
    "bytes": Codec(bytes, bytes.hex, bytes.fromhex),
    "device": Codec(torch.device, str, torch.device),
    "generator": Codec(
        np.random.Generator,
        lambda x: x.bit_generator.state,
        lambda state: np.random.Generator(_decode_bit_generator(state)),
    ),
    "random_state": Codec(
        np.random.RandomState, lambda x: x.get_state(legacy=False), _decode_random_state
    ),
    "frozen": Codec(FrozenEstimator, lambda x: x.estimator, FrozenEstimator),
}


class Serializer:
    """Converts values to JSON, and writes arrays and skops objects to the archive."""

    def __init__(self, archive: ZipFile) -> None:
        self._archive, self._n_bytes = archive, 0

    def write(self, value: Any) -> Any:
        """Return the JSON representation of `value`."""
        if isinstance(value, np.number | np.bool_ | np.str_):
            value = value.item()
        if value is None or type(value) in (bool, int, float, str):
            return value
        if isinstance(value, list):
            return [self.write(item) for item in value]
        if isinstance(value, np.ndarray) and value.dtype != object:
            np.save(buffer := BytesIO(), value, allow_pickle=False)
            return {"array": self._add_member(buffer.getvalue(), "npy")}
        if is_stored(value):
            saved_name, state = get_state(value)
            return {
                "object": [saved_name, {k: self.write(v) for k, v in state.items()}]
            }
        for name, codec in CODECS.items():
            if isinstance(value, codec.value_type):
                return {name: self.write(codec.encode(value))}
        return {"skops": self._add_member(_dump_with_skops(value), "skops")}

    def _add_member(self, data: bytes, suffix: str) -> str:
        name = f"{len(self._archive.filelist)}.{suffix}"
        # Store further members uncompressed, so that `load` stays under `MAX_GROWTH`.
        self._n_bytes += len(data)
        compression = ZIP_STORED if self._n_bytes > MAX_GROWTH // 2 else None
        self._archive.writestr(name, data, compression)
        return name


class Deserializer:
    """Reconstructs values from JSON and the archive."""

    def __init__(self, archive: ZipFile, version: int, trusted: list[str]) -> None:
        self._archive, self._version = archive, version
        self._trusted = [*trusted, "numpy.dtype"]  # as in a KBinsDiscretizer
        names = (name for name in archive.namelist() if name.endswith(".skops"))
        required = {
            type_name
            for name in names
            for type_name in _get_untrusted_types(archive.read(name))
        }
        if untrusted := sorted(required - set(self._trusted)):
            raise DeserializationError(
                f"This file uses {format_items(untrusted)}, which could run code. If "
                f"you trust them, call sknbn.load(path, trusted={sorted(required)})."
            )

    def read(self, data: Any) -> Any:
        """Return the value that the JSON `data` represents."""
        if isinstance(data, list):
            return [self.read(item) for item in data]
        if not isinstance(data, dict):
            return data
        ((tag, parts),) = data.items()
        if tag == "array":
            return np.load(BytesIO(self._archive.read(parts)), allow_pickle=False)
        if tag == "skops":
            import skops.io

            return skops.io.loads(self._archive.read(parts), trusted=self._trusted)
        if tag == "object":
            saved_name, state = parts
            state = {key: self.read(value) for key, value in state.items()}
            return upgrade_object(saved_name, state, self._version)
        if tag == "estimator":
            return upgrade_estimator(self.read(parts), self._version)
        return CODECS[tag].decode(self.read(parts))


def _dump_with_skops(value: Any) -> bytes:
    """Serialize a user's object with skops, and verify that it loads."""
    import skops.io

    try:
        data = skops.io.dumps(value)
        skops.io.loads(data, trusted=_get_untrusted_types(data))
    except Exception as error:  # a user's object can raise any exception
        raise TypeError(
            f"Cannot save {value!r}: {error}. Its functions and classes must be "
            "importable by name, so not lambdas."
        ) from error
    return data


def _get_untrusted_types(data: bytes) -> list[str]:
    import skops.io

    return skops.io.get_untrusted_types(data=data)
