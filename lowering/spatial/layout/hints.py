"""Reads the user's hints on where a tile lies."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from kernellang.errors import KernelError
from kernellang.ir.memory import Buffer
from kernellang.ir.program import Program
from kernellang.targets.device import Hint
from lowering.spatial.layout.layouts import Layout, column_layout, parse_layout, row_layout

_NAMED = {"row": row_layout, "column": column_layout}
_LOCATIONS = ("lm", "dram")


def apply_hints(
    hints: Sequence[Hint], program: Program, shared_as: Mapping[Buffer, Buffer]
) -> tuple[dict[Buffer, Layout], set[Buffer]]:
    """The hinted layouts, and the tiles that are to stay in DRAM between their uses."""
    layouts: dict[Buffer, Layout] = {}
    in_dram = set()
    for hint in hints:
        tiles = [tile for tile in shared_as if tile.name == hint.trigger]
        if not tiles:
            names = ", ".join(sorted({tile.name for tile in shared_as if tile.name.isidentifier()})) or "none"
            message = f"the hint for {hint.trigger!r} matches no tile of {program.name}"
            advice = f"a hint selects an on-chip tile by its name= (here: {names}); a tensor in HBM follows its tiles"
            raise KernelError(program.site.finding("bad-hint", message, advice))
        for tile in tiles:
            if hint.location not in (None, *_LOCATIONS):
                message = f"{hint.location!r} is no location for {tile.name}"
                raise KernelError(tile.site.finding("bad-hint", message, f"choose {' or '.join(_LOCATIONS)}"))
            if hint.location == "dram":
                in_dram.add(shared_as[tile])
            if hint.layout is not None:
                layout = _hinted(tile, hint.layout)
                if layouts.setdefault(shared_as[tile], layout) != layout:
                    message = f"two hints give {tile.name} different layouts"
                    raise KernelError(tile.site.finding("bad-hint", message, "all cores share one layout for a tile"))
    return layouts, in_dram


def _hinted(tile: Buffer, text: str) -> Layout:
    try:
        return _NAMED[text](tile.shape) if text in _NAMED else parse_layout(text, tile.shape)
    except ValueError as problem:
        message = f"{tile.name}, of shape {tile.shape}, cannot have the layout {text}: {problem}"
        advice = f'give "row", "column" or factors; its row layout is {row_layout(tile.shape)}'
        raise KernelError(tile.site.finding("bad-hint", message, advice)) from None
