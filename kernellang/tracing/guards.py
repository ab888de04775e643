"""Everything outside its arguments that a kernel can read, and a quick test that none of it has changed.

From the kernel, the walk follows globals, closures, defaults, callees, classes, instances, containers and arrays.
Of a module it watches the attributes that the walked code names. It stops at the standard library and at the array
libraries, whose state is taken as fixed, except for the environment variables.
"""

from __future__ import annotations

import collections
import dis
import functools
import operator
import os
import sys
import types
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from kernellang.runtime.arrays import is_mutable_array, to_numpy
from kernellang.tracing.trees import attributes

_FIXED = sys.stdlib_module_names | {"kernellang", "numpy", "ml_dtypes", "jax", "jaxlib", "torch", "scipy", "numba"}
_ATOMS = (int, float, complex, str, bytes, bool, type(None), range)
_MISSING = object()


def _is_fixed(module: object) -> bool:
    return isinstance(module, str) and module.partition(".")[0] in _FIXED and not module.startswith("kernellang.cli")


@functools.lru_cache(maxsize=4096)
def _names(code: types.CodeType) -> tuple[frozenset[str], frozenset[str], frozenset[str]]:
    """The globals that the code loads, the modules that it imports, and every word that might name an attribute."""
    steps = list(dis.get_instructions(code))
    loaded = {step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
    imported = {step.argval for step in steps if step.opname == "IMPORT_NAME"}
    words = {*code.co_names, *(value for value in code.co_consts if isinstance(value, str) and value.isidentifier())}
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
    return [function.__code__, function.__defaults__, function.__kwdefaults__, *cells]


def _items(mapping: Mapping[Any, Any]) -> list[Any]:
    return [*mapping, *mapping.values()]


def _instance_state(value: object) -> list[Any]:
    return [type(value), *_items(attributes(value))]


def _array_state(array: Any) -> tuple[Any, ...]:
    return array.shape, array.dtype, to_numpy(array).tobytes()


def _file_state(path: Path) -> bytes | None:
    return path.read_bytes() if path.is_file() else None


class Guards:
    def __init__(self, roots: Iterable[Any], files: Iterable[Path]) -> None:
        self._bindings: list[tuple[Mapping[str, Any], str, Any]] = []
        self._members: list[tuple[Callable[[Any], list[Any]], Any, list[Any]]] = []
        self._values: list[tuple[Callable[[Any], Any], Any, Any]] = []
        self._seen: dict[int, Any] = {}
        self._bound: set[tuple[int, str]] = set()
        self._words: set[str] = set()
        self._namespaces: list[Mapping[str, Any]] = []
        self._pending = list(roots)
        while self._pending:
            while self._pending:
                self._visit(self._pending.pop())
            by_computed_name = not self._words.isdisjoint(("getattr", "vars", "__dict__"))
            for namespace in self._namespaces:
                for name in list(namespace) if by_computed_name else self._words & namespace.keys():
                    self._bind(namespace, name, follow=name in self._words)
        if not self._words.isdisjoint(("environ", "getenv")):
            self._watch_value(dict, os.environ)
        if not self._words.isdisjoint(("getattr", "hasattr")):
            for namespace in self._namespaces:
                self._watch_value(len, namespace)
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

    def _bind(self, namespace: Mapping[str, Any], name: str, follow: bool = True) -> None:
        value = namespace.get(name, _MISSING)
        if (id(namespace), name) not in self._bound:
            self._bound.add((id(namespace), name))
            self._bindings.append((namespace, name, value))
        if follow and id(value) not in self._seen and type(value) not in _ATOMS:
            self._pending.append(value)

    def _watch_members(self, members: Callable[[Any], list[Any]], owner: Any) -> None:
        now = members(owner)
        self._members.append((members, owner, now))
        self._pending += now

    def _watch_value(self, state: Callable[[Any], Any], owner: Any) -> None:
        self._values.append((state, owner, state(owner)))

    def _visit(self, value: Any) -> None:
        if type(value) in _ATOMS or id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if isinstance(value, types.FunctionType):
            self._visit_function(value)
        elif isinstance(value, types.ModuleType):
            if not _is_fixed(value.__name__):
                self._namespaces.append(vars(value))
        elif isinstance(value, type):
            if not _is_fixed(value.__module__):
                self._watch_members(_items, vars(value))
                self._pending += value.__bases__
        elif is_mutable_array(value):
            self._watch_value(_array_state, value)
        else:
            self._visit_instance(value)

    def _visit_function(self, function: types.FunctionType) -> None:
        namespace = function.__globals__
        if _is_fixed(namespace.get("__name__")):
            self._pending.append(getattr(function, "__wrapped__", None))
            return
        self._watch_members(_function_state, function)
        self._namespaces.append(vars(function))
        loaded, imported, words = _names(function.__code__)
        self._words |= words
        for name in list(namespace) if loaded & {"globals", "eval", "exec"} else ():
            self._bind(namespace, name, follow=name in words)
        for name in loaded:
            self._bind(namespace, name)
        package = namespace.get("__package__") or ""
        parents = [package.rsplit(".", up)[0] for up in range(package.count(".") + 1)] if package else []
        for name in imported:
            for module in (name, name.partition(".")[0], *(f"{parent}.{name}".rstrip(".") for parent in parents)):
                self._bind(sys.modules, module)

    def _visit_instance(self, value: Any) -> None:
        if isinstance(value, dict | types.MappingProxyType | collections.UserDict | collections.ChainMap):
            self._watch_members(_items, value)
        elif isinstance(value, list | set | bytearray | collections.deque | collections.UserList):
            self._watch_members(list, value)
        elif isinstance(value, tuple | frozenset):
            self._pending += value
        elif isinstance(value, functools.partial):
            self._pending += [value.func, value.args, value.keywords]
        elif isinstance(value, types.MethodType | types.BuiltinMethodType):
            self._pending += [value.__self__, getattr(value, "__func__", None)]
        elif isinstance(value, staticmethod | classmethod):
            self._pending.append(value.__func__)
        elif isinstance(value, property):
            self._pending.append(value.fget)
        if not _is_fixed(type(value).__module__):
            self._watch_members(_instance_state, value)
        elif isinstance(namespace := getattr(value, "__dict__", None), dict):
            self._namespaces.append(namespace)
            self._pending.append(namespace.get("__wrapped__"))
