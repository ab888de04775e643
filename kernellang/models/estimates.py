"""The cost of a token from a configuration alone, over channels, pin rates and lengths of context."""

from __future__ import annotations

import dataclasses
import io
import itertools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from kernellang.errors import Finding, KernelError
from kernellang.models.configuration import Configuration
from kernellang.models.costs import Cost, profile_of, token_cost
from kernellang.models.programs import Programs, has_banks
from kernellang.models.room import fullest_share, require_room
from kernellang.runtime import targets
from kernellang.runtime.files import write_atomically

Row = dict[str, Any]
PLOT_SUFFIXES = (".png", ".svg", ".pdf")


def estimates(
    model: Configuration,
    target: targets.Target,
    contexts: Sequence[int],
    grid: Mapping[str, Sequence[Any]],
    *,
    by_layers: bool = False,
    precision: str | None = None,
) -> Iterator[Row]:
    """A row for each context on each machine of the grid, with caches of just that length. One has to fit.

    Several devices divide every matrix, as they do in a run. `by_layers` gives each whole layers instead.
    """
    if wrong := [context for context in contexts if not 0 < context <= model.context]:
        message, advice = f"the model has no context of {wrong[0]:,} tokens", f"give 1 to {model.context:,}"
        raise KernelError(Finding(code="bad-option", message=message, help=advice))
    points = (dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values()))
    machines, any_fits = [targets.target(target, **point) for point in points], False
    for machine, context in itertools.product(machines, contexts):
        row = _row(model, machine, context, by_layers, precision)
        any_fits |= row["fits"]
        yield row
    if not any_fits:
        largest = max(machines, key=lambda machine: getattr(machine.machine.description, "channels", 0))
        require_room(Programs(model, largest, min(contexts), precision), "--channels ")


def _row(model: Configuration, machine: targets.Target, context: int, by_layers: bool, precision: str | None) -> Row:
    system: Any = machine.machine.description
    row = {key: getattr(system, key, None) for key in ("channels", "pin_rate")} | {"context": context}
    devices = system.devices if by_layers and has_banks(machine) else 1
    if devices > 1:
        if system.channels % (each := system.channels_of(0)):
            message = f"layers are divided among equal devices, and {system.channels} channels do not make those"
            raise KernelError(Finding(code="bad-option", message=message, help=f"give a multiple of {each}"))
        machine = targets.target(machine, channels=each)
    programs = Programs(model, machine, context, precision)
    if (share := fullest_share(programs, devices)) > 1:
        return row | {"fits": False, "memory_share": None, "block_cycles": None, **Cost().figures()}
    cost = token_cost(programs, context)
    if cost.seconds is None:
        message = f"{machine.name} has no timing model"
        raise KernelError(Finding(code="unsupported", message=message, help="use pim, spatial or a trn target"))
    if devices > 1 and cost.joules is not None:  # one device works at a time, and the others stand by
        standby = (system.channels - system.channels_of(0)) * system.closed_milliwatts * 1e-3
        cost = dataclasses.replace(cost, joules=cost.joules + standby * cost.seconds)
    block_cycles = profile_of(programs.block(1, context)).cycles
    return row | {"fits": True, "memory_share": share, "block_cycles": block_cycles, **cost.figures()}


def save_plot(tables: Mapping[str, Sequence[Row]], path: Path) -> None:
    """Tokens a second against the context, in a panel for each model and pin rate."""
    from matplotlib.figure import Figure

    shown = {name: [row for row in rows if row["fits"]] for name, rows in tables.items()}
    rates = list(dict.fromkeys(row["pin_rate"] for rows in shown.values() for row in rows))
    figure = Figure(figsize=(5 * len(rates), 4 * len(shown)), layout="constrained")
    panels = figure.subplots(len(shown), len(rates), squeeze=False, sharey="row")
    for panel, (name, rate) in zip(panels.flat, itertools.product(shown, rates), strict=True):
        _draw(panel, sorted((row for row in shown[name] if row["pin_rate"] == rate), key=lambda row: row["context"]))
        panel.set_title(name if rate is None else f"{name}, {rate:g} Gb/s a pin", parse_math=False)
    picture = io.BytesIO()
    figure.savefig(picture, format=path.suffix.lower().removeprefix("."))
    write_atomically(path, picture.getvalue())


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
