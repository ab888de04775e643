"""Everything outside its arguments that a kernel can read, and a quick test that none of it has changed.

From the kernel, the walk follows globals, closures, defaults, callees, classes, instances, containers and arrays.
Of a module it watches the attributes that the walked code names. It does not enter the code of the standard library
or of the array libraries.
"""

from __future__ import annotations

import array
import collections
import contextvars
import dis
import functools
import hashlib
import operator
import os
import sys
import types
import weakref
from collections.abc import Callable, Iterable, Mapping, MappingView
from pathlib import Path
from typing import Any

import numpy as np

from kernellang.runtime.arrays import attributes, has_dict, is_mutable_array, to_numpy
from kernellang.tensor.records import NKIObject

# Objects from these hold machinery, not settings, and lead to most of the process.
_MACHINERY = frozenset(
    {"kernellang", "jax", "jaxlib", "numba", "_pytest", "pluggy", "hypothesis", "IPython", "ipykernel"}
    | {"logging", "threading", "asyncio", "concurrent", "typing"}
)
_LIBRARIES = _MACHINERY | {"numpy", "ml_dtypes", "torch", "scipy", "pytest"}
# With one of these, code can reach an attribute that it never spells out.
_REFLECTION = frozenset({"getattr", "hasattr", "vars", "__dict__", "attrgetter", "asdict", "astuple"})
_ATOMS = (int, float, complex, bytes, bool, type(None), range)
_MISSING = object()


def _is_library(module: object) -> bool:
    if not isinstance(module, str) or module.startswith("kernellang.cli"):
        return False
    package = module.partition(".")[0]
    if package not in sys.stdlib_module_names:
        return package in _LIBRARIES
    # A user's file may have the name of a standard module, such as profile.py.
    file = getattr(sys.modules.get(package), "__file__", None)
    return package in sys.modules and (file is None or file.startswith(os.path.dirname(os.__file__)))


@functools.lru_cache(maxsize=4096)
def _names(code: types.CodeType) -> tuple[frozenset[str], frozenset[str], frozenset[str]]:
    """The globals that the code loads, the modules that it imports, and every word that might name an attribute."""
    steps = list(dis.get_instructions(code))
    loaded = {step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
    imported = {step.argval for step in steps if step.opname == "IMPORT_NAME"}
    words = {*code.co_names, *(value for value in code.co_consts if isinstance(value, str))}
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            for names, more in zip((loaded, imported, words), _names(inner), strict=True):
                names |= more
    return frozenset(loaded), frozenset(imported), frozenset(words)


def _cell(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _MISSING


def _function_state(function: types.FunctionType) -> list[Any]:
    cells = map(_cell, function.__closure__ or ())
    return [function.__code__, function.__defaults__, function.__kwdefaults__, *cells, *vars(function).values()]


def _items(mapping: Mapping[Any, Any]) -> list[Any]:
    return [*mapping, *mapping.values()]


def _instance_state(value: object) -> list[Any]:
    return [type(value), *_items(attributes(value))]


def _array_state(given: Any) -> tuple[Any, ...]:
    host = np.ascontiguousarray(to_numpy(given))
    contents = (
        host.tobytes()
        if host.dtype.hasobject or host.nbytes < 4096
        else hashlib.sha256(host.view(np.uint8).data).digest()
    )
    return host.shape, host.dtype, contents


def _file_state(path: Path) -> bytes | None:
    return hashlib.sha256(path.read_bytes()).digest() if path.is_file() else None


class Guards:
    def __init__(self, roots: Iterable[Any], files: Iterable[Path]) -> None:
        self._bindings: list[tuple[Mapping[str, Any], str, Any]] = []
        self._members: list[tuple[Callable[[Any], list[Any]], Any, list[Any]]] = []
        self._values: list[tuple[Callable[[Any], Any], Any, Any]] = []
        self._seen: dict[int, Any] = {}
        self._bound: set[tuple[int, str]] = set()
        self._words: set[str] = set()
        self._modules: list[types.ModuleType] = []
        self._held_arrays: list[tuple[str, Any]] = []
        self._pending = list(roots)
        while self._pending:
            while self._pending:
                self._visit(self._pending.pop())
            self._follow_words()
        if self._words & _REFLECTION:
            for module in self._modules:
                if not _is_library(module.__name__):
                    self._watch_value(len, vars(module))
        for path in files:
            self._watch_value(_file_state, path)

    def hold(self) -> bool:
        for namespace, name, value in self._bindings:
            if namespace.get(name, _MISSING) is not value:
                return False
        for members, owner, before in self._members:
            now = members(owner)
            if len(now) != len(before) or not all(map(operator.is_, now, before)):
                return False
        return all(state(owner) == before for state, owner, before in self._values)

    def facts(self, text: Callable[[Any], str]) -> list[str]:
        """All that is watched, as text that does not depend on the process. `text` describes constants and code."""

        def fact(value: Any) -> str:
            if type(value) in (tuple, frozenset):
                items = list(map(fact, value))
                return str(items if type(value) is tuple else sorted(items))
            if type(value) in _ATOMS or isinstance(value, str | types.CodeType | np.generic | np.dtype):
                return text(value)
            return str(getattr(value, "__qualname__", None) or type(value).__qualname__)

        bound = (f"{name} = {fact(value)}" for _, name, value in self._bindings)
        members = (fact((frozenset if isinstance(owner, set) else tuple)(now)) for _, owner, now in self._members)
        values = (fact(before) for state, _, before in self._values if state is not len)
        return sorted([*bound, *members, *values])

    def _follow_words(self) -> None:
        """Watches what the words met so far can name. Walking that may bring up more words."""
        words, reflects = self._words, bool(self._words & _REFLECTION)
        for module in self._modules:
            namespace, whole = vars(module), reflects and not _is_library(module.__name__)
            for name in (
                [name for name in namespace if not name.startswith("__")] if whole else words & namespace.keys()
            ):
                self._bind(namespace, name)
        if words & {"modules", "import_module", "__import__"}:
            for name in words & sys.modules.keys():
                self._bind(sys.modules, name)
        if "getenv" in words:
            self._reach(os.environ)
        for name, held in self._held_arrays:  # reading an array takes long, so one that no code names is spared
            if reflects or name in words:
                self._reach(held)

    def _reach(self, value: Any) -> None:
        if id(value) not in self._seen and type(value) not in _ATOMS:
            self._pending.append(value)

    def _bind(self, namespace: Mapping[str, Any], name: str) -> None:
        if (id(namespace), name) not in self._bound:
            self._bound.add((id(namespace), name))
            self._bindings.append((namespace, name, value := namespace.get(name, _MISSING)))
            self._reach(value)

    def _watch_members(self, members: Callable[[Any], list[Any]], owner: Any) -> None:
        now = members(owner)
        self._members.append((members, owner, now))
        self._pending += now

    def _watch_value(self, state: Callable[[Any], Any], owner: Any) -> None:
        self._values.append((state, owner, state(owner)))

    def _visit(self, value: Any) -> None:
        if type(value) in _ATOMS or id(value) in self._seen or value is sys.modules:
            return
        self._seen[id(value)] = value
        if type(value) is str:
            self._words.update((value, *value.split(".")) if len(value) < 200 else ())
        elif isinstance(value, types.FunctionType):
            self._visit_function(value)
        elif isinstance(value, types.ModuleType):
            self._modules += [value] if value is not sys else []
        elif isinstance(value, type):
            if not _is_library(value.__module__):
                self._watch_members(_items, vars(value))
                self._watch_members(lambda kind: [type(kind), *kind.__bases__], value)
        elif is_mutable_array(value):
            self._watch_value(_array_state, value)
            self._pending += value.flat if value.dtype == object else ()
        else:
            self._visit_contents(value)
            self._visit_attributes(value)

    def _visit_function(self, function: types.FunctionType) -> None:
        namespace = function.__globals__
        if _is_library(namespace.get("__name__")):
            self._pending += vars(function).values()  # what a decorator wraps, or a dispatcher has registered
            return
        self._watch_members(_function_state, function)
        loaded, imported, words = _names(function.__code__)
        self._words |= words
        computed = loaded & {"globals", "eval", "exec"}
        for name in (*loaded, *(name for name in list(namespace) if computed and not name.startswith("__"))):
            self._bind(namespace, name)
        package = namespace.get("__package__") or ""
        parents = [package.rsplit(".", up)[0] for up in range(package.count(".") + 1)] if package else []
        for name in imported:
            for module in (name, name.partition(".")[0], *(f"{parent}.{name}".rstrip(".") for parent in parents)):
                self._bind(sys.modules, module)

    def _visit_contents(self, value: Any) -> None:
        """What an object holds other than in attributes."""
        if isinstance(value, dict | types.MappingProxyType):
            self._watch_members(_items, value)
            self._pending += [value.default_factory] if isinstance(value, collections.defaultdict) else ()
        elif isinstance(value, list | set | collections.deque):
            self._watch_members(list, value)
        elif isinstance(value, bytearray | array.array | memoryview):
            self._watch_value(bytes, value)
        elif isinstance(value, tuple | frozenset):
            self._pending += value
        elif isinstance(value, contextvars.ContextVar):
            self._watch_members(lambda variable: [variable.get(_MISSING)], value)
        elif isinstance(value, weakref.ref):
            self._watch_members(lambda reference: [reference()], value)
        elif isinstance(value, MappingView):
            self._pending.append(getattr(value, "mapping", None))
        elif isinstance(value, operator.attrgetter):
            self._pending += ["attrgetter", value.__reduce__()[1]]
        elif isinstance(value, functools.partial):
            self._pending += [value.func, value.args, value.keywords]
        elif isinstance(value, types.MethodType | types.BuiltinMethodType):
            self._pending += [value.__self__, getattr(value, "__func__", None)]
        elif isinstance(value, staticmethod | classmethod):
            self._pending.append(value.__func__)
        elif isinstance(value, property):
            self._pending.append(value.fget)

    def _visit_attributes(self, value: Any) -> None:
        module, own = type(value).__module__, attributes(value)
        if _is_library(module) and module.partition(".")[0] in _MACHINERY and not isinstance(value, NKIObject):
            self._pending.append(own.get("__wrapped__"))
        elif own or has_dict(value) or not _is_library(module):
            self._members.append((_instance_state, value, _instance_state(value)))
            self._pending.append(type(value))
            for name, held in own.items():
                if is_mutable_array(held):
                    self._held_arrays.append((name, held))
                else:
                    self._pending.append(held)


class _Walk(Guards):
    def _watch_value(self, state: Callable[[Any], Any], owner: Any) -> None:
        """Reads no contents."""


def reachable(root: Any) -> list[Any]:
    """The objects that a function can read, other than through its arguments."""
    return list(_Walk([root], ())._seen.values())
