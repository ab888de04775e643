"""A sweep's source as bytes: to send to another process, and to tell whether it has changed."""

from __future__ import annotations

import contextlib
import hashlib
import importlib.metadata
import io
import re
import site
import sys
import sysconfig
import types
from collections.abc import Iterator
from typing import Any

import cloudpickle

from kernellang.profiling.record import Frame
from kernellang.runtime.constant_text import constant_text
from kernellang.targets import arrays

_CLASS_TOKEN = re.compile("[0-9a-f]{32}")  # cloudpickle draws one for each class that it sends by value


def _users_modules() -> list[types.ModuleType]:
    """Those that are neither installed nor ours, from packages that are all Python."""
    installed = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
    modules = {name: each for name, each in list(sys.modules.items()) if isinstance(each, types.ModuleType)}
    files = {name: object.__getattribute__(each, "__dict__").get("__file__") for name, each in modules.items()}
    left_out = {"__main__", "kernellang"} | {
        name.partition(".")[0]
        for name, file in files.items()
        if isinstance(file, str)
        and (file.startswith(installed) or not file.endswith(".py") or Frame(file, 0).in_library)
    }
    packages = {name.partition(".")[0] for name, file in files.items() if file} - left_out
    packages = {name for name in packages if not any(importlib.metadata.distributions(name=name))}  # editable installs
    return [
        module for name, module in modules.items() if name.partition(".")[0] in packages and module.__name__ == name
    ]


@contextlib.contextmanager
def users_modules_by_value() -> Iterator[None]:
    """A worker that imported them would miss this process's changes to them, and see later edits of their files."""
    already = cloudpickle.list_registry_pickle_by_value()
    modules = [module for module in _users_modules() if module.__name__ not in already]
    for module in modules:
        cloudpickle.register_pickle_by_value(module)
    try:
        yield
    finally:
        for module in modules:
            cloudpickle.unregister_pickle_by_value(module)


class _SteadyPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Leaves out what differs between processes: addresses, the order of sets, shared texts and line numbers."""

    def persistent_id(self, value: Any) -> Any:
        if type(value) is str:
            return b"" if _CLASS_TOKEN.fullmatch(value) else ascii(value).encode()
        if isinstance(value, types.CodeType):
            return [constant_text(value), value.co_varnames, value.co_freevars]
        if type(value) in (set, frozenset):
            return sorted(map(digest_of, value))
        if not isinstance(value, type) and (kind := arrays.kind_of(value)) is not None:
            is_readable = kind in ("numpy", "jax", "torch")
            if kind == "numpy" and value.dtype.hasobject:
                return None
            contents = arrays.to_numpy(value).tobytes() if is_readable else b""
            return f"{kind} {value.dtype} {list(value.shape)} {hashlib.sha256(contents).hexdigest()}"
        return None


def digest_of(value: Any) -> bytes:
    """Of all that a worker would be sent."""
    file = io.BytesIO()
    _SteadyPickler(file).dump(value)
    return hashlib.sha256(file.getbuffer()).digest()
