"""Constant folding, done while the graph is built, so that one rule serves constant and run-time operands alike."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

import kernellang as kl
from kernellang.ir.dtypes import find_dtype
from kernellang.targets.arrays import Array
from lowering.graph.builder import Graph, Like, Unsupported, carrier, is_wide, result_dtype
from lowering.graph.scalars import SCALARS
from lowering.graph.steps import GraphStep, MapStep, replace_values, values_in
from lowering.graph.values import Number, Tensor, Value

# A result that outgrows both its operands and this is made on the device, and not stored in the program.
_LARGEST_TABLE = 1 << 18
_STEPWISE = ("round", "floor", "ceil", "trunc")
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


# The kernels that shape arithmetic and the preparation of weights are made of, for any dtype. Any other is launched.
_KERNELS: dict[str, Callable[..., Any]] = {
    "concatenate": lambda xs, axis=0: np.concatenate(xs, axis),
    "gather": lambda table, indices: table[indices],
    "scatter": _scatter,
    "pad": _pad,
    "cumsum": lambda x, axis=-1: np.cumsum(_widened(x), axis),
    "argmax": lambda x, axis=-1: np.argmax(_widened(x), axis),
    "matmul": lambda a, b, operand_dtype=None: np.matmul(_widened(a), _widened(b)),
}


class FoldingGraph(Graph):
    def __init__(self) -> None:
        super().__init__()
        self._reached: Value | None = None
        self._maps: dict[Tensor, MapStep] = {}

    def map(self, function: str, *operands: Value | Number, dtype: Any = None) -> Value:
        values = values_in(operands)
        shape = np.broadcast_shapes(*(value.shape for value in values))
        dtype = result_dtype(function, values, dtype)
        if not math.prod(shape):
            return self.constant(np.empty(shape, dtype))
        if function == "multiply" and len(values) == 2 and dtype == np.float32:
            for x, gate in (values, values[::-1]):
                if self._is_sigmoid(gate, x):  # exporters spell it out, and the PIM's banks have a table for the whole
                    return self.map("silu", x)
        if function in _STEPWISE or (function == "cast" and np.dtype(dtype).kind in "iu"):
            self._round_quotients(values[0].tensor)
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

    def _is_sigmoid(self, gate: Value, x: Value) -> bool:
        step = self._maps.get(gate.tensor)
        return step is not None and step.function == "sigmoid" and gate.through(step.reads()[0]) == x

    def _round_quotients(self, tensor: Tensor) -> None:
        """The last bit of this tensor is about to decide a whole step, so divisions before it must be exact."""
        left = [tensor]
        while left:
            if (step := self._maps.pop(left.pop(), None)) is not None:
                step.function = "divide_rounded" if step.function == "divide" else step.function
                left += [value.tensor for value in step.reads()]

    def reduce(self, op: str, x: Value, axes: Sequence[int] | None = None, keepdims: bool = False) -> Value:
        if x.data is None or not x.size:
            return super().reduce(op, x, axes, keepdims)
        with np.errstate(all="ignore"):
            result = _REDUCERS[op](_widened(x.data), axes if axes is None else tuple(axes), keepdims=keepdims)
            return self.constant(np.asarray(result).astype(x.dtype))

    def call_several(self, kernel: Callable[..., Any], *args: Any, like: Sequence[Like], **kwargs: Any) -> list[Value]:
        return self._folded(kernel, args, kwargs, like) or super().call_several(kernel, *args, like=like, **kwargs)

    def update(self, kernel: Callable[..., Any], x: Value, *args: Any, **kwargs: Any) -> Value:
        folded = self._folded(kernel, (x, *args), kwargs, [(x.shape, x.dtype)])
        return folded[0] if folded else super().update(kernel, x, *args, **kwargs)

    def _folded(self, kernel: Any, args: Any, kwargs: dict[str, Any], like: Sequence[Like]) -> list[Value]:
        """The results, if they are constants."""
        if not any(math.prod(shape) for shape, _ in like):
            return [self.constant(np.empty(*each)) for each in like]
        values = values_in(args)
        if not _known(values) or not _worth_storing(*like[0], values):
            return []
        with np.errstate(all="ignore"):
            if function := _KERNELS.get(kernel.__name__):
                results = function(*replace_values(args, lambda value: value.data), **kwargs)
            else:
                with kl.target("trn3"):
                    results = kernel(*replace_values(args, _carried), **kwargs)
            pairs = zip(results if len(like) > 1 else [results], like, strict=True)
            return [self.constant(np.reshape(x, shape), dtype, _name(values)) for x, (shape, dtype) in pairs]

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

    def _add(self, step: GraphStep) -> None:
        for value in step.reads():
            check_fits(value)
        if isinstance(step, MapStep):
            self._maps[step.results[0]] = step
            dtypes = [*(value.dtype for value in step.reads()), step.results[0].dtype]
            if wide := list(filter(is_wide, dtypes)):
                _check_range(np.array([each for each in step.operands if isinstance(each, int)], object), wide[0])
        super()._add(step)


def check_fits(value: Value) -> None:
    """A constant of 64-bit integers that goes to the device has to fit in 32."""
    if is_wide(value.dtype) and value.size and value.data is not None:
        _check_range(_distinct(value), value.dtype)


def _check_range(data: Array, dtype: np.dtype[Any]) -> None:
    limits = np.iinfo(carrier(dtype).numpy)
    outside = data[(data < limits.min) | (data > limits.max)]
    if outside.size:
        raise Unsupported(f"{dtype} is carried as {carrier(dtype)}, which cannot hold the constant {outside[0]}")


def _carried(value: Value) -> Array:
    if not value.size:
        raise Unsupported(f"an operand of shape {value.shape} is empty")
    check_fits(value)
    return np.array(value.data, carrier(value.dtype).numpy, ndmin=1)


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
