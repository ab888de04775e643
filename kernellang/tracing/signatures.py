"""What makes two calls of a `kl.function` alike."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import dis
import enum
import functools
import inspect
import operator
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from kernellang.ir.dtypes import DType
from kernellang.ir.memory import HBM, PSUM, Buffer
from kernellang.tensor.tensor import NkiTensor
from kernellang.tracing.builder import Builder

_EXACT = frozenset({int, bool, str, type(None), type(...), DType})
_PACKAGES = ("kernellang", "stdlib_kernels", "lowering")
_WORD = 4  # bytes: a view can take another type only where it is aligned for that


class Opaque(Exception):
    """An argument that cannot be compared with another call's, or a result that cannot be copied for one."""


class Signature:
    """`buffers` has each buffer of the arguments once, and `starts` the byte at which its first view starts.

    `key` is equal for calls that differ only in their buffers and, in HBM, in those starts.
    """

    def __init__(self, builder: Builder, tree: Any) -> None:
        self.tree = tree
        self.buffers: dict[Buffer, int] = {}
        self.starts: list[int] = []
        self._builder = builder
        self._records: dict[int, int] = {}
        self._parts: list[Any] = [builder.accumulator_lost]
        self._add(tree)
        self.key = tuple(self._parts)

    def _add(self, value: Any) -> None:
        kind: Any = type(value)
        parts = self._parts
        if kind is NkiTensor and id(value) not in self._records:
            self._records[id(value)] = len(self._records)
            self._add_tensor(value)
        elif kind in _EXACT or isinstance(value, enum.Enum):
            parts += kind, value
        elif isinstance(value, float | np.generic | np.dtype | slice | range):
            parts += kind, repr(value)  # 0.0 is not -0.0, and NaN is NaN
        elif kind is list or kind is dict or (isinstance(value, tuple) and not hasattr(value, "__dict__")):
            parts += kind, len(value)
            for item in (*value, *value.values()) if kind is dict else value:
                self._add(item)
        elif id(value) in self._records:
            parts += "again", self._records[id(value)]
        elif (names := _frozen_fields(kind)) is not None and _has_only(value, names):
            self._records[id(value)] = len(self._records)
            parts.append(kind)
            for name in names:
                self._add(getattr(value, name))
        elif _is_part_of_the_language(value):
            parts.append(value)
        else:
            raise Opaque

    def _add_tensor(self, tensor: NkiTensor) -> None:
        storage, start = tensor.storage, tensor.offset * tensor.dtype.itemsize
        if tensor.dynamic is not None or not tensor.scope.open:
            raise Opaque
        number = self.buffers.get(storage)
        if number is None:
            if storage.address is not None or storage in self._builder.unstarted or not storage.size:
                raise Opaque
            number = self.buffers[storage] = len(self.starts)
            self.starts.append(start)
            space = storage.space
            self._parts += storage.shape, storage.dtype, id(space), storage.data is None
            self._parts.append(start % _WORD if space in HBM else start)
            if space is PSUM:
                summed = storage.summed
                self._parts += storage.written, summed if summed is None else frozenset(summed.items())
                self._parts.append(frozenset(storage.overwritten.items()))
        self._parts += number, tensor.shape, tensor.strides, tensor.dtype, start - self.starts[number]


@functools.lru_cache(maxsize=1024)
def _frozen_fields(kind: Any) -> tuple[str, ...] | None:
    is_frozen = dataclasses.is_dataclass(kind) and kind.__dataclass_params__.frozen  # type: ignore[union-attr]
    return tuple(field.name for field in dataclasses.fields(kind)) if is_frozen else None


def _has_only(record: Any, fields: tuple[str, ...]) -> bool:
    """What a cached property has stored follows from the fields."""
    others = getattr(record, "__dict__", {}).keys() - fields
    return all(isinstance(getattr(type(record), name, None), functools.cached_property) for name in others)


def _is_part_of_the_language(value: Any) -> bool:
    """Whether it is a function that one of our modules has by name. Those keep no state."""
    module = getattr(value, "__module__", None) if callable(value) else None
    if module is None or module.partition(".")[0] not in _PACKAGES:
        return False
    return getattr(sys.modules.get(module), getattr(value, "__name__", ""), None) is value


def with_tensors(tree: Any, change: Callable[[NkiTensor], Any]) -> Any:
    """A copy of the tree with each tensor changed. A tensor or a record that stands in it twice is copied once."""
    records: dict[int, Any] = {}

    def copied(value: Any) -> Any:
        kind: Any = type(value)
        if kind is NkiTensor:
            if id(value) not in records:
                records[id(value)] = change(value)
            return records[id(value)]
        if kind is list or kind is tuple:
            return kind([copied(item) for item in value])
        if kind is dict:
            return {name: copied(item) for name, item in value.items()}
        if isinstance(value, tuple) and hasattr(kind, "_make"):
            return kind._make(map(copied, value))
        if (names := _frozen_fields(kind)) is None:
            return value
        if id(value) not in records:
            records[id(value)] = record = copy.copy(value)
            for name in names:
                object.__setattr__(record, name, copied(getattr(value, name)))
        return records[id(value)]

    return copied(tree)


def nodes(tree: Any) -> Iterator[Any]:
    """The tree and all that it holds. A list or a dict that is changed gives other objects.

    A record is entered once, since a fused formula's terms are reached along exponentially many paths.
    """
    pending, entered = [tree], set[int]()
    while pending:
        yield (value := pending.pop())
        kind: Any = type(value)
        if isinstance(value, list | tuple):
            pending += value
        elif isinstance(value, dict):
            pending += (*value, *value.values())
        elif (names := _frozen_fields(kind)) and id(value) not in entered:
            entered.add(id(value))
            pending += [getattr(value, name) for name in names]


def free_variables(helper: Any) -> list[Any]:
    """What the variables of its closure, and the globals that its code names, are bound to now. For a user's helper,
    also those of the user's functions among them."""
    values: list[Any] = []
    for function in _functions_behind(helper, values):
        values += map(function.__globals__.get, _names(function.__code__, "LOAD_GLOBAL"))
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # not yet assigned
                values.append(cell.cell_contents)
    return values


def reads_offsets(helper: Any) -> bool:
    """Whether a user's helper may ask where a tensor starts. The library's only compare two starts."""
    functions = _functions_behind(helper, free_variables(helper)) if _is_users(helper) else ()
    return any("offset" in _names(each.__code__, "LOAD_ATTR") for each in functions)


def _functions_behind(helper: Any, values: list[Any]) -> Iterator[types.FunctionType]:
    """The list may grow meanwhile."""
    if isinstance(helper, types.FunctionType):
        yield helper
    seen = {helper}
    for value in values if _is_users(helper) else ():
        function = inspect.unwrap(value) if isinstance(value, types.FunctionType) else None
        if _is_users(function) and function not in seen:
            seen.add(function)
            yield function  # type: ignore[misc]


def _is_users(value: Any) -> bool:
    return isinstance(value, types.FunctionType) and str(value.__module__).partition(".")[0] not in _PACKAGES


@functools.lru_cache(maxsize=1024)
def _names(code: types.CodeType, opname: str) -> frozenset[str]:
    inner = (_names(each, opname) for each in code.co_consts if isinstance(each, types.CodeType))
    return frozenset(step.argval for step in dis.get_instructions(code) if step.opname == opname).union(*inner)


def are_same(first: list[Any], second: list[Any]) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))
