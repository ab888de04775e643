"""Matmuls and transposes, and `+=`, which adds a product in PSUM."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

from kernellang import isa as nisa
from kernellang.ir import dtypes
from kernellang.ir.memory import PSUM
from kernellang.older.assignment import destination_for, kept_of, waiting_call
from kernellang.older.boxes import aligned, conditions_of
from kernellang.older.elementwise import accumulate, update
from kernellang.older.emission import OlderCall, Use, converted, in_sbuf, is_aligned, located, projected, row_length
from kernellang.older.indices import GridIndex, GridMask
from kernellang.older.instance import current_instance
from kernellang.older.number_types import promoted
from kernellang.older.placement import TRANSPOSE
from kernellang.older.tensor import OlderTensor, as_tile
from kernellang.tensor.tensor import NkiTensor
from kernellang.tracing.builder import fail

_VECTOR_SIDE = 32


class ProductCall(OlderCall):
    """Its axes are the contraction, then the free axes of the stationary tile, then those of the moving one."""

    kind = "product"
    space = PSUM
    held_as: dtypes.DType | None = dtypes.float32
    transposed_type: dtypes.DType | None = None

    def __init__(self, name: str, stationary: OlderTensor, moving: OlderTensor, mask: Any, **options: Any) -> None:
        if stationary.shape[0] != moving.shape[0]:
            message = f"{name}: the stationary tile has shape {stationary.shape}, and the moving one {moving.shape}"
            fail("illegal-operand", message, "the contraction runs over the partitions of both: [K, M] and [K, N]")
        self.options = options
        options["accumulate"] = False
        self.aligns_inputs = not options.get("tile_position")
        paired = int("perf_mode" in options)  # each partition then holds two rows
        rows, columns = stationary.shape[1 + paired :], moving.shape[1 + paired :]
        shape = (stationary.shape[0], math.prod(rows), *columns)
        left_axes = (0, *[None] * paired, *([1] if len(rows) == 1 else [None] * len(rows)))
        right_axes = (0, *[None] * paired, *range(2, len(shape)))
        multiply = functools.partial(_multiply, options)
        conditions = _conditions(mask, stationary, moving, left_axes, right_axes, shape)
        super().__init__(name, shape, conditions, multiply, Use(stationary, left_axes), Use(moving, right_axes))
        self.result = shape[1:], range(1, len(shape))
        if options.get("is_transpose") and self.instance.builder.rules.generation > 2:
            self.held_as, self.transposed_type = None, stationary.element

    def accepts(self, dst: OlderTensor) -> bool:
        if dst.buffer is not PSUM or dst.element.kind != "float" or dst.element is not dst.declaration.dtype:
            return False
        held = _held_type(dst, self.held_as)
        return held is (self.transposed_type or dtypes.float32)

    def product(self) -> OlderTensor:
        result = self.value(self.transposed_type or dtypes.float32)
        return result if result.ndim == 2 else result.reshape((result.shape[0], row_length(result)))

    def add_to(self, dst: OlderTensor) -> bool:
        """Emits it so that it adds to `dst`, if PSUM can do that."""
        use = Use(dst, self.result[1])
        self.check_bounds(use)
        states = set()
        for box in [None] if self.boxes is None else self.boxes:
            block, view = self.instance.at(self.site, located, dst, box and projected(box, use), self.held_as)
            states.add(block.sum_in(view) if not block.fill and (view.plain or is_aligned(view)) else "cannot")
        if "cannot" in states or len(states) > 1 or self.transposed_type:
            return False
        self.instance.pending = None
        self.options["accumulate"] = False if states == {"starts"} else None
        self.into(dst)
        self.options["accumulate"] = False
        return True


def _held_type(dst: OlderTensor, held_as: dtypes.DType | None) -> dtypes.DType:
    """The type of the tile behind `dst`, which is `held_as` if this use makes it."""
    block = dst.declaration.blocks.get(dst.offset * dst.itemsize // dst.declaration.block_bytes)
    return (held_as or dst.element) if block is None else block.tile.dtype


def _multiply(options: dict[str, Any], dst: NkiTensor, left: NkiTensor, right: NkiTensor) -> None:
    """The tensor engine reads floats from SBUF, and pairs float32 only with float32."""
    common = promoted(left.dtype, right.dtype)
    if left.dtype.kind != "float" or right.dtype.kind != "float" or 4 in (left.dtype.itemsize, right.dtype.itemsize):
        common = common if common.kind == "float" else dtypes.float32
        left, right = converted(left, common), converted(right, common)
    nisa.nc_matmul(dst, in_sbuf(left), in_sbuf(right), **options)


def _conditions(
    mask: Any, stationary: OlderTensor, moving: OlderTensor, left: Any, right: Any, shape: Any
) -> list[GridIndex]:
    """A grid in `mask=` limits the moving tile, or else whichever of the other two its sizes fit."""
    if type(mask) is not GridMask:
        return conditions_of(mask, shape)
    conditions = []
    for condition in mask.conditions:
        places = [(moving.shape, right), (stationary.shape, left), (shape[1:], range(1, len(shape)))]
        fitting = (
            place
            for place in places
            if len(place[0]) == condition.ndim
            and all(condition.shape[axis] == place[0][axis] for axis in condition.varying())
        )
        own, axes = next(fitting, places[0])
        conditions.append(aligned(condition, own).moved(axes, shape))
    return conditions


def nc_matmul(
    stationary: Any,
    moving: Any,
    *,
    is_stationary_onezero: bool = False,
    is_moving_onezero: bool = False,
    is_transpose: bool = False,
    tile_position: Sequence[int] = (),
    tile_size: Sequence[int] = (),
    perf_mode: str | None = None,
    mask: Any = None,
    **kwargs: Any,
) -> OlderTensor:
    """`stationary[K, M].T @ moving[K, N]`, in PSUM. An operand takes a mask as a key: `x[i < n]`."""
    if perf_mode not in (None, "", "double_row", "double_row_gen3"):
        fail("illegal-operand", f"perf_mode cannot be {perf_mode!r}", 'leave it out, or give "double_row_gen3"')
    options: dict[str, Any] = {
        "is_stationary_onezero": is_stationary_onezero,
        "is_moving_onezero": is_moving_onezero,
        "is_transpose": is_transpose,
        "tile_position": tile_position,
        "tile_size": tile_size,
        "perf_mode": perf_mode and nisa.matmul_perf_mode.double_row,
    }
    operands = as_tile(stationary, "stationary"), as_tile(moving, "moving")
    return ProductCall(
        "nisa.nc_matmul", *operands, mask, **{key: value for key, value in options.items() if value}
    ).product()


def matmul(x: Any, y: Any, *, transpose_x: bool = False, mask: Any = None, **kwargs: Any) -> OlderTensor:
    """`x @ y`, which transposes `x` first, or with `transpose_x` just `x.T @ y`. The result is in PSUM."""
    left, right = as_tile(x, "x"), as_tile(y, "y")
    if not transpose_x:
        if row_length(left) != right.shape[0]:
            message = f"nl.matmul: x has shape {left.shape}, and y has shape {right.shape}"
            fail("illegal-operand", message, "x @ y takes [M, K] and [K, N]; with transpose_x=True, x is [K, M]")
        swapped = _transpose("nl.matmul", left, None, None if type(mask) is GridMask else mask, nisa.engine.unknown)
        limits = kept_of(swapped)
        left = OlderCall("nl.matmul", swapped.shape, list(limits), nisa.tensor_copy, swapped).value(left.element)[...]
        left.limits = tuple(limits)
    return ProductCall("nl.matmul", left, right, mask).product()


def _swap(engine: nisa.engine, declared: dtypes.DType, dst: NkiTensor, data: NkiTensor) -> None:
    data = converted(data, declared)  # a product is held in float32
    if engine is nisa.engine.vector and data.ndim == 2 and max(data.shape) > _VECTOR_SIDE:
        for top, left in itertools.product(*(range(0, size, _VECTOR_SIDE) for size in data.shape)):
            rows = slice(top, min(top + _VECTOR_SIDE, data.shape[0]))
            columns = slice(left, min(left + _VECTOR_SIDE, data.shape[1]))
            nisa.nc_transpose(dst[columns, rows], data[rows, columns], engine)
    elif engine is nisa.engine.vector:
        nisa.nc_transpose(dst, data, engine)
    elif dst.buffer is PSUM:
        nisa.nc_transpose(dst, in_sbuf(data), nisa.engine.tensor)
    else:  # each 8-bit value lands in a 16-bit slot
        slots = NkiTensor((*dst.shape, 2), data.dtype, PSUM)[..., 0]
        nisa.nc_transpose(slots, in_sbuf(data), nisa.engine.tensor)
        nisa.tensor_copy(dst, slots)


class TransposeCall(OlderCall):
    def __init__(self, name: str, data: OlderTensor, mask: Any, engine: nisa.engine) -> None:
        super().__init__(name, data.shape, mask, functools.partial(_swap, engine, data.element), data)
        self.result = (row_length(data), data.shape[0]), (1 if data.ndim == 2 else None, 0)
        self.written = data.element
        if engine is not nisa.engine.vector:
            if data.element.kind == "float" and self.instance.builder.rules.generation == 2:
                self.space, self.written = PSUM, dtypes.float32
            elif data.itemsize > 1:
                self.space = PSUM
        if self.space is PSUM and self.written is dtypes.float32:
            self.held_as = self.written
        self.is_on_vector = engine is nisa.engine.vector
        if not self.is_on_vector:
            self.instance.unplaced.setdefault(TRANSPOSE, self.site)

    def accepts(self, dst: OlderTensor) -> bool:
        declaration, held = dst.declaration, _held_type(dst, self.held_as if dst.element.kind == "float" else None)
        return (
            held is self.written
            and dst.element is declaration.dtype
            and (dst.buffer is self.space or (self.is_on_vector and declaration.on_chip))
        )


def _transpose(name: str, data: Any, dtype: Any, mask: Any, engine: nisa.engine) -> OlderTensor:
    tile = as_tile(data, "data")
    if tile.ndim > 2 and (flat := tile.fitted((tile.shape[0], row_length(tile)))) is not None:
        mask = [condition.reshaped(flat.shape) for condition in conditions_of(mask, tile.shape)]
        tile = flat
    result = TransposeCall(name, tile, mask, engine).value(tile.element)
    if dtype is None or result.element == dtype:
        return result
    return OlderCall(name, result.shape, kept_of(result), nisa.tensor_copy, result).value(tile.element, dtype)


def transpose(x: Any, *, dtype: Any = None, mask: Any = None, **kwargs: Any) -> OlderTensor:
    """Swaps the partitions with the free elements. The mask is over the axes of `x`."""
    return _transpose("nl.transpose", x, dtype, mask, nisa.engine.unknown)


def nc_transpose(
    data: Any, *, mask: Any = None, dtype: Any = None, engine: nisa.engine = nisa.engine.unknown, **kwargs: Any
) -> OlderTensor:
    """Up to 128x128 on the tensor engine, into PSUM; or with `engine=nisa.vector_engine` in pieces of 32x32."""
    return _transpose("nisa.nc_transpose", data, dtype, mask, engine)


def _add_in_place(self: OlderTensor, value: Any) -> OlderTensor:
    current_instance("+=")
    call, dst = waiting_call(value), as_tile(self, "the destination")
    if isinstance(call, ProductCall) and dst.declaration is not value.declaration:
        if (producer := dst.declaration.producer) is not None:
            producer(dst.declaration)
        if (target := destination_for(call, dst)) is not None and call.add_to(target):
            return self
    kept = kept_of(value)
    is_product = type(value) is OlderTensor and (
        value.declaration.is_product or isinstance(value.declaration.producer, ProductCall)
    )
    (accumulate if is_product and dst.buffer is PSUM else update)("+=", "add", dst, value, kept)
    return self


for _name, _method in (("__iadd__", _add_in_place), ("__matmul__", matmul)):
    setattr(OlderTensor, _name, _method)
