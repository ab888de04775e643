"""The element-wise functions, and the operators of tiles. Each picks the instruction that the older compiler would."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from kernellang import isa as nisa
from kernellang import language as nl
from kernellang.ir import dtypes
from kernellang.ir.dtypes import DType
from kernellang.ir.memory import PSUM, Shape
from kernellang.isa.operators import ACTIVATIONS, BITWISE, COMPARISONS, WORDS, name_of
from kernellang.older import assignment
from kernellang.older.assignment import kept_of, pair
from kernellang.older.boxes import aligned, whole_box
from kernellang.older.emission import OlderCall, converted, in_sbuf, into_sbuf, located, refuse_shapes
from kernellang.older.indices import GridIndex, tabulated
from kernellang.older.instance import as_annotated, current_instance
from kernellang.older.number_types import is_number, promoted, type_of_number
from kernellang.older.placement import NO_BIAS
from kernellang.older.tensor import OlderTensor, TilePlusGrid, as_tile
from kernellang.tensor.tensor import NkiTensor
from kernellang.tracing.builder import fail

_LOGICAL = {
    "bitwise_and": "logical_and",
    "bitwise_or": "logical_or",
    "bitwise_xor": "logical_xor",
    "invert": "logical_not",
}
# NumPy's functions that today's instructions do not take.
_MORE_NAMES = {
    "amax": "maximum",
    "amin": "minimum",
    "remainder": "mod",
    "mean": "average",
    "all": "logical_and",
    "any": "logical_or",
}
# These have no instruction of their own, or one whose fit covers fewer arguments than the function does.
_COMPOSED = ("floor", "ceil", "trunc", "sin", "cos", "tan", "logical_not")


def _function_of(token: Any) -> str:
    name = name_of(token)
    return _MORE_NAMES.get(name, name)


def operator_name(token: Any, role: str = "op") -> str:
    """The function that `nl.add` or `np.add` names."""
    name = _function_of(token)
    if not hasattr(getattr(nl, name, None), "operator"):
        fail(
            "illegal-operand",
            f"{role} cannot be {token!r}",
            "pass a function of nl or of NumPy, such as nl.add or np.max",
        )
    return name


def current_operator(token: Any, role: str = "op") -> Any:
    return None if token is None else getattr(nl, operator_name(token, role))


def tile_or_number(value: Any, role: str) -> Any:
    return value if is_number(value) else as_tile(value, role)


def broadcast(name: str, values: Sequence[Any]) -> tuple[Shape, list[Any]]:
    """The tiles among the values, under their common shape."""
    tiles = [value for value in values if type(value) is OlderTensor]
    if not tiles:
        fail("illegal-operand", f"{name}: no operand is a tile", "calculate with plain numbers in Python")
    shape = tiles[0].shape
    if all(tile.shape == shape for tile in tiles):
        return shape, list(values)
    for candidates in (tiles, [tile.without_repeats() for tile in tiles]):
        ranked = [tile.shape for tile in candidates if tile.ndim == max(each.ndim for each in candidates)]
        spread = (max(tile.shape[0] for tile in tiles), *(max(sizes) for sizes in list(zip(*ranked, strict=True))[1:]))
        for shape in (spread, *(tile.shape for tile in candidates)):
            fitted = [_fitted(tile, shape) for tile in candidates]
            if not any(tile is None for tile in fitted):
                return shape, [fitted.pop(0) if type(value) is OlderTensor else value for value in values]
    refuse_shapes(name, *tiles)


def _fitted(tile: OlderTensor, shape: Shape) -> OlderTensor | None:
    if (repeated := tile.repeated(shape)) is not None:
        return repeated
    return tile.fitted(shape) if tile.ndim != len(shape) and tile.size == math.prod(shape) else None


def _column(view: Any) -> NkiTensor | None:
    """The view as a column, if each of its rows repeats one element."""
    if any(size > 1 and stride for size, stride in zip(view.shape[1:], view.strides[1:], strict=True)):
        return None
    return view if view.size == view.shape[0] else view.ap([(view.strides[0], view.shape[0]), (1, 1)])  # type: ignore[no-any-return]


def _as_bits(view: Any, dtype: DType) -> Any:
    """An integer tile or number in a type that is at least as wide. A cast would saturate where the signs differ."""
    if type(view) is not NkiTensor:
        return int(view) if float(view).is_integer() else float(view)
    if view.dtype.itemsize < dtype.itemsize or view.dtype is dtypes.bool_:
        view = converted(view, dtypes.int32 if dtype is dtypes.uint32 and view.dtype.numpy.kind == "i" else dtype)
    return view if view.dtype is dtype else view.view(dtype)


def _working_type(dst: NkiTensor, *operands: Any) -> DType:
    """The type in which a bitwise function works: that of `dst` if it has all the bits."""
    widest = max((each.dtype for each in operands if type(each) is NkiTensor), key=lambda each: each.itemsize)
    if dst.dtype.kind == "int" and dst.dtype.itemsize >= widest.itemsize:
        return dst.dtype
    return widest if widest.itemsize == 4 else dtypes.int32


def combine(function: str, engine: nisa.engine, dst: NkiTensor, left: Any, right: Any) -> None:
    """`dst = left op right`: by `tensor_scalar` where a side is a number or a column, and else by `tensor_tensor`."""
    op = getattr(nl, function)
    if function in BITWISE:
        if (dtype := _working_type(dst, left, right)) is not dst.dtype:
            combine(function, engine, wide := NkiTensor(dst.shape, dtype), left, right)
            nisa.tensor_copy(dst, wide)
            return
        left, right = _as_bits(left, dtype), _as_bits(right, dtype)
    elif function == "power" or engine is nisa.engine.gpsimd:
        left, right = in_sbuf(left), in_sbuf(right)
    if type(left) is not NkiTensor or type(right) is not NkiTensor:
        data, number = (left, right) if type(left) is NkiTensor else (right, left)
        nisa.tensor_scalar(
            dst, data, op, number if function in BITWISE else float(number), data is right, engine=engine
        )
        return
    is_exact = function in BITWISE or (left.dtype in WORDS and right.dtype in WORDS)
    if is_exact and function in ("add", "subtract", "multiply") and engine is nisa.engine.unknown:
        # Only the gpsimd engine keeps all 32 bits, and it cannot reach PSUM.
        left, right = in_sbuf(left), in_sbuf(right)
        if dst.buffer is PSUM and dst.dtype in WORDS:
            nisa.tensor_tensor(exact := NkiTensor(dst.shape, dst.dtype), left, right, op)
            nisa.tensor_copy(dst, exact)
            return
    if dst.size > dst.shape[0] and not is_exact and engine is nisa.engine.unknown:
        for data, other in ((left, right), (right, left)):
            if (column := _column(other)) is not None:
                nisa.tensor_scalar(dst, data, op, converted(column, dtypes.float32), data is not left)
                return
    nisa.tensor_tensor(dst, left, in_sbuf(right) if left.storage.space is PSUM else right, op, engine)


def _promoted(*values: Any) -> DType:
    return promoted(*[each.element if type(each) is OlderTensor else type_of_number(each) for each in values])


def binary_call(
    name: str, function: str, x: Any, y: Any, mask: Any, engine: nisa.engine = nisa.engine.unknown
) -> tuple[OlderCall, DType]:
    """The instruction, and the type of its result."""
    shape, (left, right) = broadcast(name, (tile_or_number(x, "x"), tile_or_number(y, "y")))
    dtype = _promoted(left, right)
    if dtype is dtypes.bool_:
        function = _LOGICAL.get(function, function)
    if function in COMPARISONS or function in _LOGICAL.values():
        dtype = dtypes.bool_
    elif function == "divide" and dtype.kind != "float":
        dtype = dtypes.float32
    elif function == "subtract" and dtype is dtypes.bool_:
        dtype = dtypes.int32
    elif function in BITWISE and dtype.kind != "int":
        tiles = [each.element for each in (left, right) if type(each) is OlderTensor]
        if any(each.kind == "float" for each in tiles):
            fail(
                "illegal-operand",
                f"{name} works on integers, not {dtype}",
                "reinterpret the tile with .view(nl.uint32)",
            )
        dtype = max(tiles, key=lambda each: each.itemsize)
    call = OlderCall(name, shape, mask, functools.partial(combine, function, engine), left, right)
    return into_sbuf(call) if function == "power" or engine is nisa.engine.gpsimd else call, dtype


def _named(function: Callable[..., OlderTensor], name: str) -> Callable[..., OlderTensor]:
    function.__name__ = function.__qualname__ = function.operator = name  # type: ignore[attr-defined]
    function.__doc__ = (getattr(nl, name).__doc__ or "").replace(", which the hardware lacks", "")
    return function


def binary(name: str) -> Callable[..., OlderTensor]:
    def function(x: Any, y: Any, dtype: Any = None, mask: Any = None, **kwargs: Any) -> OlderTensor:
        call, promoted_type = binary_call(f"nl.{name}", name, x, y, mask)
        return call.value(promoted_type, dtype)

    return _named(function, name)


def _apply(function: str, dst: NkiTensor, x: NkiTensor) -> None:
    if function == "negative":
        nisa.tensor_scalar(dst, x, nl.multiply, -1.0)
    elif function == "reciprocal":
        nisa.reciprocal(dst, x)
    elif function == "invert" and dst.dtype is x.dtype:
        nisa.tensor_scalar(dst, x, nl.invert)
    elif function == "invert":
        nisa.tensor_copy(dst, nl.invert(x))
    elif function == "rsqrt":
        nisa.tensor_scalar(dst, in_sbuf(x), nl.rsqrt)
    else:
        nisa.activation(dst, getattr(nl, function), x)


def unary(name: str) -> Callable[..., OlderTensor]:
    def function(x: Any, *, dtype: Any = None, mask: Any = None, **kwargs: Any) -> OlderTensor:
        tile = as_tile(x, "x")
        own = _LOGICAL.get(name, name) if tile.element is dtypes.bool_ else name
        if own in _COMPOSED:
            call = OlderCall(f"nl.{name}", tile.shape, mask, lambda dtype, x: getattr(nl, own)(x, dtype), tile)
            call.makes_tile = True
        else:
            call = OlderCall(f"nl.{name}", tile.shape, mask, functools.partial(_apply, own), tile)
            if own not in ("negative", "reciprocal", "invert", "rsqrt", "abs"):
                call.instance.unplaced.setdefault(NO_BIAS, call.site)
        default = dtypes.bool_ if own == "logical_not" else tile.element
        if own == "negative" and default is dtypes.bool_:
            default = dtypes.int32
        return (into_sbuf(call) if own == "rsqrt" else call).value(default, dtype)

    assert name in ACTIVATIONS or name in _COMPOSED or name in ("negative", "invert")
    return _named(function, name)


def copy(src: Any, *, mask: Any = None, dtype: Any = None, **kwargs: Any) -> OlderTensor:
    """A copy of a tile in SBUF or PSUM."""
    tile = as_tile(src, "src")
    return OlderCall("nl.copy", tile.shape, mask, nisa.tensor_copy, tile).value(tile.element, dtype)


copy.operator = "copy"  # type: ignore[attr-defined]


def where(condition: Any, x: Any, y: Any, *, dtype: Any = None, mask: Any = None, **kwargs: Any) -> OlderTensor:
    """`x` where the condition, a tile, is nonzero, else `y`. Each of the two is a tile or a number."""
    shape, operands = broadcast(
        "nl.where", (as_tile(condition, "condition"), tile_or_number(x, "x"), tile_or_number(y, "y"))
    )
    types = [each.element for each in operands[1:] if type(each) is OlderTensor]
    if not any(each.kind == "float" for each in types):
        types += [type_of_number(each) for each in (x, y) if is_number(each) and not (types and _holds(types[0], each))]
    call = OlderCall("nl.where", shape, mask, lambda dtype, chosen, x, y: nl.where(chosen, x, y, dtype), *operands)
    call.makes_tile = True
    return call.value(functools.reduce(promoted, types), dtype)


def _holds(integers: DType, number: Any) -> bool:
    low, high = (0, 1) if integers is dtypes.bool_ else (np.iinfo(integers.numpy).min, np.iinfo(integers.numpy).max)
    return float(number).is_integer() and bool(low <= number <= high)


def update(name: str, function: str, dst: OlderTensor, value: Any, mask: list[GridIndex]) -> None:
    """`dst = dst op value`, in place. `mask` is over the axes of the value."""
    dst, value = as_tile(dst, "the destination").without_repeats(), tile_or_number(value, "the value")
    if type(value) is OlderTensor:
        given = value
        value = _fitted(given if given.shape == dst.shape else given.without_copies(), dst.shape)
        if value is None:  # equal counts still pair across ranks, though no view gives them one shape
            if mask or given.ndim == dst.ndim or (given.size, given.shape[0]) != (dst.size, dst.shape[0]):
                refuse_shapes(name, dst, given)
            run = functools.partial(combine, function, nisa.engine.unknown)
            OlderCall(name, dst.shape, None, run, dst, given).now(dst)
            return
        mask = [each.reshaped(dst.shape) if given.size == dst.size else aligned(each, dst.shape) for each in mask]
    call = binary_call(name, function, dst, value, mask)[0]
    if call.accepts(dst):
        call.now(dst)
    else:
        dst[...] = call.value(dst.element)


def accumulate(name: str, function: str, dst: OlderTensor, value: OlderTensor, mask: list[GridIndex]) -> None:
    """`dst = dst op value` where `dst` has been written, and `dst = value` elsewhere."""
    dst, value, mask = pair(name, as_tile(dst, "the destination"), value, mask, False)
    probe = OlderCall(name, dst.shape, list(mask), print, dst)
    boxes = [whole_box(dst.shape)] if probe.boxes is None else probe.boxes
    places = (probe.instance.at(probe.site, located, dst, box) for box in boxes)
    answers = [block.written_in(view) for block, view in places]
    if all(answer is True for answer in answers) or (dst.shape != value.shape and any(map(np.any, answers))):
        update(name, function, dst, value, mask)
    elif not any(map(np.any, answers)):
        assignment.copy(name, dst, value, mask)
    else:
        written = np.zeros(dst.shape, np.int8)
        for box, answer in zip(boxes, answers, strict=True):
            written[tuple(itertools.starmap(slice, box))] = answer
        update(name, function, dst, value, [*mask, tabulated(dst.shape, written - 1)])
        assignment.copy(name, dst, value, [*mask, tabulated(dst.shape, -written)])


def _broadcasts_partitions(one: OlderTensor, other: OlderTensor) -> bool:
    counts = {*one.shape[:1], *other.shape[:1]}
    return len(counts) > 1 and 1 in counts and not (one.blocks or other.blocks)


def _operator(function: str, reverse: bool = False) -> Callable[[OlderTensor, Any], Any]:
    def method(self: OlderTensor, other: Any) -> Any:
        if function == "add" and type(other) is GridIndex:
            return TilePlusGrid(self, other)
        if function in COMPARISONS and type(other) is GridIndex:
            return NotImplemented  # the grid then says why this is no mask
        if function in ("equal", "not_equal") and not (is_number(other) or isinstance(other, OlderTensor | GridIndex)):
            return NotImplemented
        if type(other) is OlderTensor and _broadcasts_partitions(self, other):
            message = f"AWS's compiler does not let an operator broadcast shapes {self.shape} and {other.shape}"
            current_instance("an operator").warn("illegal-operand", message, f"call nl.{function}, or .broadcast_to")
        left, right = (other, self) if reverse else (self, other)
        call, dtype = binary_call(f"nl.{function}", function, left, right, None)
        return as_annotated(call.value(dtype))

    return method


def _in_place(function: str) -> Callable[[OlderTensor, Any], OlderTensor]:
    def method(self: OlderTensor, other: Any) -> OlderTensor:
        update(f"nl.{function}", function, self, other, kept_of(other))
        return self

    return method


def _floor_divide(x: Any, y: Any) -> OlderTensor:
    quotient = binary("divide")(x, y, dtypes.float32)
    return unary("floor")(quotient, dtype=_promoted(x, y))


def _floor_divide_in_place(self: OlderTensor, other: Any) -> OlderTensor:
    self[...] = _floor_divide(self, other)
    return self


def _ufunc(self: OlderTensor, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
    """An operator arrives here if a NumPy scalar is on its left. Other calls are the user's own."""
    name = _function_of(ufunc)
    if method == "__call__" and isinstance(inputs[0], np.generic | np.ndarray):
        if name == "floor_divide":
            return _floor_divide(*inputs)
        if name in (*_ARITHMETIC.values(), *_ORDER.values()):
            return _operator(name, reverse=True)(self, inputs[0])
    current_instance(f"np.{ufunc.__name__}")
    has_own = method == "__call__" and hasattr(getattr(nl, name, None), "operator")
    advice = f"call nl.{name}" if has_own else "call a function of nl, such as nl.sum or nl.max"
    fail("traced-value", f"NumPy cannot compute on {self.describe()}: its functions serve only as op=", advice)


_ARITHMETIC = {"add": "add", "sub": "subtract", "mul": "multiply", "truediv": "divide", "mod": "mod", "pow": "power"}
_ARITHMETIC |= {
    "and": "bitwise_and",
    "or": "bitwise_or",
    "xor": "bitwise_xor",
    "lshift": "left_shift",
    "rshift": "right_shift",
}
_ORDER = {"eq": "equal", "ne": "not_equal", "lt": "less", "le": "less_equal", "gt": "greater", "ge": "greater_equal"}
_METHODS: dict[str, Any] = {
    **{f"__{name}__": _operator(function) for name, function in (_ARITHMETIC | _ORDER).items()},
    **{f"__r{name}__": _operator(function, reverse=True) for name, function in _ARITHMETIC.items()},
    **{f"__i{name}__": _in_place(function) for name, function in _ARITHMETIC.items()},
    "__neg__": unary("negative"),
    "__abs__": unary("abs"),
    "__invert__": unary("invert"),
    "__array_ufunc__": _ufunc,
    "__pos__": copy,
    "__floordiv__": _floor_divide,
    "__rfloordiv__": lambda self, other: _floor_divide(other, self),
    "__ifloordiv__": _floor_divide_in_place,
    "astype": lambda self, dtype: copy(self, dtype=dtype),
}
for _name, _method in _METHODS.items():
    setattr(OlderTensor, _name, _method)
