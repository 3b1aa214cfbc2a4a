"""Formatting helpers for error messages."""

from collections.abc import Collection, Hashable, Iterable
from difflib import get_close_matches
from itertools import islice


def format_items(items: Collection[object], max_items: int = 8) -> str:
    """Format the first `max_items` items and the count of the others."""
    text = ", ".join(map(repr, islice(items, max_items)))
    return (
        text
        if len(items) <= max_items
        else f"{text} and {len(items) - max_items:,} more"
    )


def format_bytes(size: int) -> str:
    """Format a byte count, which may exceed the range of floats."""
    units = "bytes", "KiB", "MiB", "GiB", "TiB", "PiB"
    power = max(size.bit_length() - 1, 0) // 10
    if power >= len(units):
        return f"2^{size.bit_length() - 1} bytes"
    return f"{size / 1024**power:.4g} {units[power]}"


def suggest_name(given: object, known: Iterable[object]) -> str:
    """Return a suggestion of the name in `known` that is closest to `given`."""
    spellings = {str(name).casefold(): name for name in known}
    matches = get_close_matches(str(given).casefold(), spellings, n=1, cutoff=0)
    return f"Did you mean {spellings[matches[0]]!r}?"


def check_option(parameter: str, given: object, options: Collection[object]) -> None:
    """Raise `ValueError` unless `given` is one of `options`."""
    if not (isinstance(given, Hashable) and given in options):
        raise ValueError(
            f"{parameter} must be one of {format_items(options)}; got {given!r}. "
            f"{suggest_name(given, options)}"
        )
