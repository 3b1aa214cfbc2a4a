"""Colours, sizes and text properties that all plots use."""

from typing import Any

# Blue and orange remain distinct under the common kinds of colour blindness.
TEXT_COLOR = "#1c2733"
EDGE_COLOR = "#6b7785"
PRIMARY_COLOR, PRIMARY_BAR, PRIMARY_FILL = "#2f6fa8", "#a9cdee", "#eef5fc"
ACCENT_COLOR, ACCENT_BAR, ACCENT_FILL = "#d9660b", "#fbc48e", "#fff5ea"

# Sizes are in points.
FONT_SIZE = 10
LINE_HEIGHT = 15
PADDING = 5

#: Text properties under which a label such as "$5 to $10" is not parsed as mathtext.
PLAIN_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}
