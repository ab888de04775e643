"""A graph that computes at once whatever depends on constants alone, so that one rule serves both times."""

from __future__ import annotations

import contextlib
import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from kernellang.ir.dtypes import find_dtype
from kernellang.runtime.arrays import Array
from lowering.graph.builder import Graph, Like, Unsupported, carrier
from lowering.graph.scalars import SCALARS
from lowering.graph.steps import Map, Step, replace_values, values_in
from lowering.graph.values import Number, Value

# A result that outgrows both its operands and this is made on the device, and not stored in the program.
_LARGEST_TABLE = 1 << 18
_REDUCERS: dict[str, Any] = {"sum": np.sum, "mean": np.mean, "prod": np.prod, "max": np.max, "min": np.min}
_COMBINERS = {"add": np.add, "multiply": np.multiply, "max": np.maximum, "min": np.minimum}


def _scatter(table: Array, indices: Array, updates: Array, reduction: str | None = None) -> Array:
    result = table.copy()
    if reduction is None:
        result[indices] = updates
    else:
        _COMBINERS[reduction].at(result, indices, updates)
    return result


def _pad(x: Array, widths: Any, value: Number = 0, mode: Any = "constant") -> Any:
    return np.pad(x, widths, constant_values=value) if mode == "constant" else np.pad(x, widths, mode)


# The library's kernels that shape arithmetic and the preparation of weights are made of.
_KERNELS: dict[str, Callable[..., Any]] = {
    "concatenate": lambda xs, axis=0: np.concatenate(xs, axis),
    "gather": lambda table, indices: table[indices],
    "scatter": _scatter,
    "pad": _pad,
    "cumsum": lambda x, axis=-1: np.cumsum(_widened(x), axis),
    "argmax": lambda x, axis=-1: np.argmax(_widened(x), axis),
    "matmul": lambda a, b: np.matmul(_widened(a), _widened(b)),
}


class FoldingGraph(Graph):
    def __init__(self) -> None:
        super().__init__()
        self._reached: Value | None = None

    def map(self, function: str, *operands: Value | Number, dtype: Any = None) -> Value:
        values = values_in(operands)
        shape = np.broadcast_shapes(*(value.shape for value in values))
        if dtype is None:
            typed = [value.dtype for value in values if value.dtype != bool]
            dtype = typed[-1] if typed and not SCALARS[function].predicate else bool
        if not math.prod(shape):
            return self.constant(np.empty(shape, dtype))
        if not _known(values):
            return super().map(function, *operands, dtype=dtype)
        arrays = replace_values(operands, _distinct)
        if not _worth_storing(np.broadcast_shapes(*(np.shape(each) for each in arrays)), dtype, values):
            return super().map(function, *operands, dtype=dtype)
        with np.errstate(all="ignore"):
            if function == "bitcast":
                result = arrays[0].view(dtype)
            else:
                result = np.asarray(SCALARS[function].on_constants(*(_widened(each) for each in arrays))).astype(dtype)
        return self.constant(result, name=_name(values)).broadcast_to(shape)

    def reduce(self, op: str, x: Value, axes: Sequence[int] | None = None, keepdims: bool = False) -> Value:
        if x.data is None or not x.size:
            return super().reduce(op, x, axes, keepdims)
        with np.errstate(all="ignore"):
            result = _REDUCERS[op](_widened(x.data), axes if axes is None else tuple(axes), keepdims=keepdims)
            return self.constant(np.asarray(result).astype(x.dtype))

    def call(self, kernel: Callable[..., Any], *args: Any, like: Like, **kwargs: Any) -> Value:
        folded = self._folded(kernel, args, kwargs, like)
        return super().call(kernel, *args, like=like, **kwargs) if folded is None else folded

    def update(self, kernel: Callable[..., Any], x: Value, *args: Any, **kwargs: Any) -> Value:
        folded = self._folded(kernel, (x, *args), kwargs, (x.shape, x.dtype))
        return super().update(kernel, x, *args, **kwargs) if folded is None else folded

    def _folded(self, kernel: Any, args: Any, kwargs: dict[str, Any], like: Like) -> Value | None:
        if not math.prod(like[0]):
            return self.constant(np.empty(*like))
        values, function = values_in(args), _KERNELS.get(kernel.__name__)
        if function is None or not _known(values) or not _worth_storing(*like, values):
            return None
        options = {name: value for name, value in kwargs.items() if name in inspect.signature(function).parameters}
        with np.errstate(all="ignore"):
            result = np.asarray(function(*replace_values(args, lambda value: value.data), **options))
            return self.constant(result.astype(like[1], copy=False).reshape(like[0]), name=_name(values))

    def forbid(self, fault: Value, message: str) -> None:
        if self._reached is not None:
            fault = fault & self._reached
        if fault.data is None:
            super().forbid(fault, message)
        elif fault.data.any():
            raise ValueError(message)

    @contextlib.contextmanager
    def only_if(self, condition: Value) -> Iterator[None]:
        """The steps inside run in any case, but a fault in them counts only where the condition holds."""
        outer = self._reached
        self._reached = condition if outer is None else outer & condition
        try:
            yield
        finally:
            self._reached = outer

    def _add(self, step: Step) -> None:
        wide = [value for value in step.reads() if value.dtype.kind in "iu" and value.dtype.itemsize == 8]
        for value in wide:
            if value.size and value.data is not None:
                _check_fits(_distinct(value), value.dtype)
        if isinstance(step, Map):
            dtype = wide[0].dtype if wide else step.results[0].dtype
            if dtype.kind in "iu" and dtype.itemsize == 8:
                _check_fits(np.array([each for each in step.operands if isinstance(each, int)], object), dtype)
        super()._add(step)


def _check_fits(data: Array, dtype: np.dtype[Any]) -> None:
    limits = np.iinfo(carrier(dtype).numpy)
    outside = data[(data < limits.min) | (data > limits.max)]
    if outside.size:
        raise Unsupported(f"{dtype} is carried as {carrier(dtype)}, which cannot hold the constant {outside[0]}")


def _known(values: Sequence[Value]) -> bool:
    return all(value.tensor.data is not None or not value.size for value in values)


def _name(values: Sequence[Value]) -> str:
    return max(values, key=lambda value: value.size).tensor.name


def _distinct(value: Value) -> Any:
    """Its data, with size 1 on the axes along which it repeats."""
    data = value.data
    assert data is not None
    return data[(*(slice(None) if stride else slice(1) for stride in value.strides), ...)]


def _worth_storing(shape: Sequence[int], dtype: Any, operands: Sequence[Value]) -> bool:
    if math.prod(shape) <= max(_LARGEST_TABLE, sum(_distinct(value).size for value in operands)):
        return True
    types = (np.dtype(dtype), *(value.dtype for value in operands))
    return any(each.kind not in "iu" and find_dtype(each) is None for each in types)


def _widened(data: Any) -> Any:
    """Narrow floats as float32, which is how the device computes with them."""
    narrow = isinstance(data, np.ndarray) and data.dtype.itemsize < 4 and "float" in data.dtype.name
    return data.astype(np.float32) if narrow else data
