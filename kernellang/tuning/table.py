"""What a sweep gives: its rows, as text, CSV, JSON and a plot."""

from __future__ import annotations

import csv
import io
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from kernellang.callsite import refuse, user_facing
from kernellang.files import PICTURES, PathLike, checked_suffix, new_figure, save_figure, write_atomically
from kernellang.profiling.units import aligned

if TYPE_CHECKING:
    from matplotlib.figure import Figure

SUFFIXES = (".csv", ".json", *PICTURES)
_UNITS = {"seconds": "modelled seconds", "cycles": "modelled cycles", "joules": "modelled joules"}
_WIDE_RANGE = 16  # an axis whose values span this factor is logarithmic


@dataclass(frozen=True, repr=False)
class Sweep:
    """A row for each point, in the grid's order: its `keys`, the profile's figures, and `error`, None if it worked."""

    keys: Sequence[str]
    rows: list[dict[str, Any]]

    @user_facing
    def plot(self, x: str | None = None, y: str = "seconds", by: str | Sequence[str] | None = None) -> Figure:
        """`y` against `x` where the point worked, with a line for each value of `by` and of other keys that vary."""
        varying = [key for key in self.keys if len({str(row[key]) for row in self.rows}) > 1]
        named = [by] if isinstance(by, str) else list(by or ())
        x = x or next((key for key in varying if key not in named and key != "target"), self.keys[0])
        for name in (x, y, *named):
            if name not in self.rows[0]:
                refuse("bad-option", f"the sweep has no column {name!r}", f"it has {', '.join(self.rows[0])}")
        grouped = list(dict.fromkeys([*named, *(key for key in varying if key != x and x in self.keys)]))
        lines: dict[str, list[tuple[Any, Any]]] = {}
        for row in self.rows:
            if row["error"] is None and row[x] is not None and row[y] is not None:
                label = ", ".join(f"{key} = {row[key]}" for key in grouped)
                lines.setdefault(label, []).append((_coordinate(row[x]), _coordinate(row[y])))
        figure = new_figure(7, 4.2)
        axes = figure.subplots()
        for label, pairs in lines.items():
            ordered = pairs if any(isinstance(at, str) for at, _ in pairs) else sorted(pairs)
            axes.plot(*zip(*ordered, strict=True), marker="o", label=_literal(f" {label}"))
        columns = list(zip(*(pair for pairs in lines.values() for pair in pairs), strict=True)) or [(), ()]
        if _is_wide(columns[0]):
            axes.set_xscale("log", base=2)
        if _is_wide(columns[1]):
            axes.set_yscale("log")
        axes.set(xlabel=_literal(_UNITS.get(x, x)), ylabel=_literal(_UNITS.get(y, y)))
        axes.grid(alpha=0.3)
        if grouped and lines:
            axes.legend()
        return figure

    @user_facing
    def save(self, path: PathLike) -> None:
        """Writes the rows to a .csv or .json file, or `plot()` to a .png, .svg or .pdf."""
        suffix = checked_suffix(path, SUFFIXES, "a sweep")
        if suffix in PICTURES:
            save_figure(self.plot(), path)
        elif suffix == ".json":
            write_atomically(path, json.dumps(self.rows, indent=2, default=str).encode())
        else:
            text = io.StringIO()
            lines = [list(self.rows[0]), *(row.values() for row in self.rows)]
            csv.writer(text).writerows([_cell(value) for value in line] for line in lines)
            write_atomically(path, text.getvalue().encode())

    def _cells(self) -> list[list[str]]:
        shown = [key for key in self.rows[0] if any(row[key] is not None for row in self.rows)]
        return [shown, *([_shown(row[key]) for key in shown] for row in self.rows)]

    def __repr__(self) -> str:
        return "\n".join(aligned(self._cells()))

    def _repr_html_(self) -> str:
        from kernellang.profiling.page import render

        return render("notebook_sweep.html", rows=self._cells())


def _cell(value: Any) -> Any:
    """A spreadsheet would take text that starts with one of these for a formula."""
    if value is None or isinstance(value, int | float):
        return value
    return f"'{value}" if str(value).lstrip(" ").startswith(("=", "+", "-", "@", "\t", "\r")) else str(value)


def _shown(value: Any) -> str:
    return "" if value is None else f"{value:.4g}" if isinstance(value, float) else str(value)


def _literal(text: str) -> str:
    """Matplotlib reads what lies between dollar signs as mathematics."""
    return text.replace("$", r"\$")


def _coordinate(value: Any) -> Any:
    return value if type(value) in (int, float) else _literal(str(value))


def _is_wide(values: Sequence[Any]) -> bool:
    is_positive = bool(values) and all(not isinstance(value, str) and value > 0 for value in values)
    return is_positive and max(values) >= _WIDE_RANGE * min(values)
