"""Figures, names and tables as every view and command writes them. It imports nothing of ours."""

from __future__ import annotations

import math
from collections.abc import Sequence

_PREFIXES = {-3: "n", -2: "u", -1: "m", 0: "", 1: "k", 2: "M", 3: "G", 4: "T", 5: "P"}
_BINARY = ("B", "KiB", "MiB", "GiB", "TiB")


def quantity(value: float, unit: str) -> str:
    """With three digits and a prefix, as in `12.3 us`. The unit "B" takes binary prefixes, and "V" none."""
    if unit == "V":
        return f"{value:.3f} V"
    if unit == "B":
        power = min(int(math.log2(max(value, 1))) // 10, len(_BINARY) - 1)
        return f"{value / 1024**power:.4g} {_BINARY[power]}"
    rounded = float(f"{value:.3g}")
    power = min(max(math.floor(math.log10(rounded) / 3), -3), 0 if unit == "s" else 5) if rounded > 0 else 0
    return f"{round(rounded / 1000.0**power, 3):g} {_PREFIXES[power]}{unit}".rstrip()


def duration(seconds: float) -> str:
    return quantity(seconds, "s")


def signed(seconds: float) -> str:
    """Less than a nanosecond is no change."""
    return "" if abs(seconds) < 1e-9 else "+-"[seconds < 0] + duration(abs(seconds))


def microseconds(seconds: float) -> str:
    """For figures that are added up or compared in a column, where `duration` would mix units."""
    return f"{seconds * 1e6:,.2f} us"


def millijoules(joules: float) -> str:
    return f"{joules * 1e3:,.3f} mJ"


def printable(text: str) -> str:
    """Control characters and lone surrogates as escapes, so that they reach neither a terminal nor an encoder."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else each.encode("unicode_escape").decode() for each in text)


def aligned(rows: Sequence[Sequence[str]], right: Sequence[int] = ()) -> list[str]:
    """Columns, of which those numbered in `right` end flush."""
    cells = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    sides = [str.rjust if number in right else str.ljust for number in range(len(widths))]
    return [
        "  ".join(side(cell, width) for side, cell, width in zip(sides, row, widths, strict=True)).rstrip()
        for row in cells
    ]
