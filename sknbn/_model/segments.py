"""Array operations on segments and rows."""

import numpy as np

from .types import Floats, Integers


def expand_segments(lengths: Integers) -> tuple[Integers, Integers, Integers]:
    """Index the concatenation of segments with these `lengths`.

    Return each element's segment, its offset in that segment, and each segment's start.
    """
    starts = lengths.cumsum() - lengths
    segments = np.arange(len(lengths)).repeat(lengths)
    return segments, np.arange(len(segments)) - starts[segments], starts


def sum_other_entries(rows: Floats) -> Floats:
    """Return, for each entry, the sum of the other entries along the last axis.

    Subtracting the entry from the row sum would lose small terms to cancellation.
    """
    sums = np.zeros_like(rows)
    sums[..., 1:] += rows[..., :-1].cumsum(-1)
    sums[..., :-1] += rows[..., :0:-1].cumsum(-1)[..., ::-1]
    return sums
