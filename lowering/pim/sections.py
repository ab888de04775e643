"""The PIM's section of a binary: the chosen tilings. Products and instructions follow from those and the IR."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any, NoReturn

from backends.pim.system import BANKS, System
from kernellang.errors import Finding, KernelError
from kernellang.runtime.device import Section
from lowering.pim.gemv import ORDERS
from lowering.pim.layout import Extent, Layout, ceil_div
from lowering.pim.products import Tilings
from lowering.pim.tiling import Share, Tiling, divided

NAME, VERSION = "pim-tilings", 1


def write(tilings: Tilings) -> dict[str, Section]:
    records = [
        {
            "extent": extent,
            "may_split": may_split,
            "shares": [[each.layout.abreast, each.layout.splits, each.layout.width, each.order] for each in tiling],
        }
        for (extent, may_split), tiling in tilings.items()
    ]
    return {NAME: Section(VERSION, json.dumps(records).encode())}


def _refuse(message: str, advice: str = "compile and save it anew") -> NoReturn:
    raise KernelError(Finding(code="bad-binary", message=message, help=advice)) from None


def _tiling(system: System, extent: Extent, may_split: bool, shares: list[Any]) -> Tiling:
    tiling = []
    for (device, *start, part), (*numbers, order) in zip(divided(system, extent), shares, strict=True):
        layout = Layout(part, *numbers)
        is_counted = all(type(number) is int and number > 0 for number in (*extent, *numbers))
        if not is_counted or order not in ORDERS or layout.channels > system.channels_of(device):
            raise ValueError(f"device {device} cannot hold {layout} in the order {order!r}")
        if (layout.splits > 1 and not may_split) or layout.width > ceil_div(part.outputs, BANKS):
            raise ValueError(f"{layout} does not suit its matrix")
        tiling.append(Share(device, start[0], start[1], layout, order))
    return tuple(tiling)


def read(sections: Mapping[str, Section], system: System) -> Tilings:
    if NAME not in sections:
        _refuse(f"the file has no section {NAME!r}")
    if sections[NAME].version > VERSION:
        message = (
            f"the section {NAME!r} has version {sections[NAME].version}, and this kernellang reads up to {VERSION}"
        )
        _refuse(message, "it was saved by a newer release: upgrade kernellang")
    tilings = Tilings(system)
    try:
        for record in json.loads(sections[NAME].contents):
            key = Extent(*record["extent"]), bool(record["may_split"])
            tilings[key] = _tiling(system, *key, record["shares"])
    except (LookupError, TypeError, ValueError, ArithmeticError, RecursionError) as problem:
        _refuse(f"the section {NAME!r} holds no tilings for this machine: {problem}")
    return tilings
