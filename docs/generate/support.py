"""A table of what each target does with some small programs, found by compiling them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

import kernellang as kl
from docs.generate.markdown import table

TARGETS = ("trn1", "trn2", "trn3", "jax", "spatial", "pim")
_REFUSALS = ("unsupported", "too-many-cores")


def _outcome(build: Callable[[], Any], target: str) -> str:
    """Any other error is a fault of the program, and is not to be published as a lack of support."""
    with kl.target(target):
        try:
            placement = build().placement
        except kl.KernelError as error:
            if error.code not in _REFUSALS:
                raise
            return "no"
    if target != "pim":
        return "yes"
    return "banks" if any(record.where == "device" for record in placement) else "host"


def support_table(title: str, programs: Mapping[str, Callable[[], Any]]) -> str:
    """`programs` compile for the current target. Those that fare alike on every target share a row."""
    rows: dict[tuple[str, ...], list[str]] = {}
    for name, build in programs.items():
        rows.setdefault(tuple(map(functools.partial(_outcome, build), TARGETS)), []).append(name)
    by_size = sorted(rows.items(), key=lambda row: -len(row[1]))
    return table([title, *(f"`{each}`" for each in TARGETS)], ([", ".join(names), *row] for row, names in by_size))
