"""Draws the rows of `estimates`."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from kernellang.files import new_figure, save_figure

Row = Mapping[str, Any]


def save_plot(tables: Mapping[str, Sequence[Row]], path: Path) -> None:
    """Tokens a second against the context, in a panel for each model and pin rate."""
    shown = {name: [row for row in rows if row["fits"]] for name, rows in tables.items()}
    rates = list(dict.fromkeys(row["pin_rate"] for rows in shown.values() for row in rows))
    figure = new_figure(5 * len(rates), 4 * len(shown))
    panels = figure.subplots(len(shown), len(rates), squeeze=False, sharey="row")
    for panel, (name, rate) in zip(panels.flat, itertools.product(shown, rates), strict=True):
        _draw(panel, sorted((row for row in shown[name] if row["pin_rate"] == rate), key=lambda row: row["context"]))
        panel.set_title(name if rate is None else f"{name}, {rate:g} Gb/s a pin", parse_math=False)
    save_figure(figure, path)


def _draw(panel: Any, rows: Sequence[Row]) -> None:
    def line(rows: Sequence[Row], key: str, style: str, colour: str, label: str | None) -> None:
        if rows and rows[0][key] is not None:
            panel.plot([row["context"] for row in rows], [row[key] for row in rows], style, color=colour, label=label)

    counts = sorted({row["channels"] for row in rows})
    for number, channels in enumerate(counts):
        own = [row for row in rows if row["channels"] == channels]
        line(own, "tokens_per_second", "o-", f"C{number}", f"{channels} channels" if channels else "device")
        line(own, "tokens_per_second_without_link", ".--", f"C{number}", None)
        if channels == counts[-1]:
            line(own, "host_only_tokens_per_second", "x:", "black", "host alone")
    panel.set(xlabel="tokens of context", ylabel="modelled tokens a second", yscale="log")
    panel.yaxis.set_major_formatter("{x:,g}")
    panel.grid(which="both", alpha=0.3)
    panel.legend(title="dashed: without the host link" if any(counts) else None, fontsize="small", ncols=2)
