"""Entry points: the only way from `kernellang` to `lowering`, `backends` or another package's machine."""

from __future__ import annotations

import functools
import importlib.util
from pathlib import Path
from typing import Any

from kernellang.callsite import refuse

_ROOT = Path(__file__).resolve().parents[2]


@functools.cache
def _entries(group: str) -> dict[str, Any]:
    from importlib.metadata import entry_points

    entries = {entry.name: entry for entry in entry_points(group=group)}
    if not entries:
        refuse("bad-install", "kernellang is on the path but not installed", "run `pip install .` in its checkout")
    return entries


def plugin_names(group: str) -> list[str]:
    return sorted(_entries(group))


def load_plugin(group: str, name: str) -> Any:
    for package in ("lowering", "backends"):
        spec = importlib.util.find_spec(package)
        if spec is None or spec.origin is None or Path(spec.origin).resolve().parent != _ROOT / package:
            found = spec and (spec.origin or next(iter(spec.submodule_search_locations or ()), None))
            refuse(
                "bad-install",
                f"kernellang's own package {package!r} is hidden by {found}",
                f"rename your {package!r}, or run from a folder that does not hold it",
            )
    return _entries(group)[name].load()
