"""What is imported on demand: entry points, and the packages of an extra.

Entry points are the only way from `kernellang` to `lowering`, `backends` or another package's machine.
"""

from __future__ import annotations

import contextlib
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


def import_extra(module: str, extra: str, user: str) -> Any:
    """A module that comes with the extra of that name. `user` says what needs it."""
    with contextlib.suppress(ImportError):
        return importlib.import_module(module)
    advice = f'run `pip install ".[{extra}]"` in the checkout of kernellang'
    refuse("bad-install", f"{user} needs {module}, which is not installed", advice)
