"""Shapes in place of a sweep's arrays: from texts such as "float32[128, n]", from tuples, and from large arrays."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from kernellang.callsite import refuse
from kernellang.ir.dtypes import find_dtype
from kernellang.runtime.ports import Port, dtype_name
from kernellang.targets import arrays

_SPEC = re.compile(r"\s*(\w+)\s*\[([^][]*)\]\s*")
_LARGEST_SENT = 1024  # elements: only a small array can decide a shape, and so the time


class _HostShape(Port):
    """Stands for a host array, which a machine may have to lay out in every call."""


def declared_inputs(source: Any, keys: Collection[str]) -> dict[str, str]:
    """An ONNX model's inputs as texts, if the grid has one of the sizes that they name."""
    from kernellang.frontends.onnx_file import read_onnx

    inputs = [each for each in read_onnx(source)[1].graph.inputs if not each.is_initializer()]
    sizes = [list(map(str, each.shape or ())) for each in inputs]
    if not any(size in keys for listed in sizes for size in listed):
        return {}
    return {
        str(each.name): f"{each.dtype.numpy().name}[{', '.join(listed)}]"
        for each, listed in zip(inputs, sizes, strict=True)
        if each.dtype is not None
    }


def shrunk(leaf: Any, path: str) -> Any:
    kind = arrays.kind_of(leaf)
    if kind is None or (kind in ("numpy", "torch") and np.prod(leaf.shape) <= _LARGEST_SENT):
        return None if kind is None else leaf
    return _shape_type(leaf)(tuple(leaf.shape), _host_dtype(leaf))


def _shape_type(array: Any) -> type[Port]:
    return _HostShape if isinstance(array, _HostShape) or arrays.kind_of(array) in ("numpy", "torch", "jax") else Port


def as_profiled(leaf: Any, path: str) -> Any:
    """A host array again for each that was shrunk."""
    return arrays.valueless(leaf.shape, leaf.dtype) if isinstance(leaf, _HostShape) else None


def _host_dtype(array: Any) -> np.dtype[Any]:
    dtype = arrays.dtype_of(array.dtype)
    return dtype.host if dtype else np.dtype(dtype_name(array.dtype))


def in_place_of(old: Any, new: Any) -> Any:
    """A tuple of sizes stands for an array like the sample's."""
    spec = _spec(old)
    if type(new) not in (tuple, list) or (spec is None and arrays.kind_of(old) is None):
        return new
    return _shape_type(old)(tuple(new), spec[0] if spec else _host_dtype(old))


def _spec(value: Any) -> tuple[np.dtype[Any], list[str]] | None:
    """The dtype and the sizes of a text such as "float32[128, n]"."""
    if not isinstance(value, str) or len(value) > 200 or (match := _SPEC.fullmatch(value)) is None:
        return None
    name = match[1].lower()
    dtype = np.dtype(name) if name in ("int64", "float64") else getattr(find_dtype(name), "host", None)
    if re.search(r"[^\w\s,]", match[2]):
        if dtype is None:
            return None
        refuse("bad-argument", f"a size in {value!r} is neither a whole number nor a name", "write float32[128, n]")
    if dtype is None:
        refuse("bad-argument", f"{value!r} does not start with a dtype", "write it as float32[128, n]")
    return dtype, re.findall(r"\w+", match[2])


def _shapes_in(tree: Any) -> list[list[str]]:
    if (spec := _spec(tree)) is not None:
        return [spec[1]]
    items = tree.values() if type(tree) is dict else tree if type(tree) in (tuple, list) else ()
    return [shape for item in items for shape in _shapes_in(item)]


def has_shapes(tree: Any) -> bool:
    return bool(_shapes_in(tree))


def named_sizes(tree: Any) -> set[str]:
    return {size for shape in _shapes_in(tree) for size in shape if not size.isdecimal()}


def with_shapes(tree: Any, point: Mapping[str, Any]) -> Any:
    if (spec := _spec(tree)) is not None:
        return Port(tuple(int(size) if size.isdecimal() else point[size] for size in spec[1]), spec[0])
    if type(tree) is dict:
        return {key: with_shapes(item, point) for key, item in tree.items()}
    return type(tree)(with_shapes(item, point) for item in tree) if type(tree) in (tuple, list) else tree
