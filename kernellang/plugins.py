"""What is imported on demand: entry points, and the packages of an extra.

Entry points are the only way from `kernellang` to `lowering`, `backends` or another package's machine.
"""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import sys
from pathlib import Path
from typing import Any

from kernellang.callsite import refuse

_ROOT = Path(__file__).resolve().parents[1]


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
        _require_own(package)
    return _entries(group)[name].load()


def _require_own(package: str) -> None:
    """An editable install comes last in Python's search, even after a plain folder, which is a namespace package."""
    ours, spec = _ROOT / package, importlib.util.find_spec(package)
    found = None if spec is None else spec.origin
    if spec is not None and found is None:
        module = importlib.import_module(package)
        if str(ours) not in module.__path__:
            module.__path__ = [str(ours), *module.__path__]  # the user's modules in that folder stay importable
        loaded = (sys.modules.get(f"{package}.{path.stem}") for path in ours.iterdir())
        places = (each.__file__ or next(iter(each.__path__)) for each in loaded if each is not None)
        if (found := next((place for place in places if not Path(place).is_relative_to(ours)), None)) is None:
            return
    elif found is not None and Path(found).resolve().parent == ours:
        return
    message = f"kernellang's own package {package!r} is hidden by {found}"
    refuse("bad-install", message, f"rename your {package!r}, or run from a folder that does not hold it")


def import_extra(module: str, extra: str, user: str) -> Any:
    """A module that comes with the extra of that name. `user` says what needs it."""
    with contextlib.suppress(ImportError):
        return importlib.import_module(module)
    advice = f'run `pip install ".[{extra}]"` in the checkout of kernellang'
    refuse("bad-install", f"{user} needs {module}, which is not installed", advice)
