"""Figures and names as every view writes them."""

from __future__ import annotations

import math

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


def printable(text: str) -> str:
    """Control characters and lone surrogates as escapes, so that they reach neither a terminal nor an encoder."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else each.encode("unicode_escape").decode() for each in text)
