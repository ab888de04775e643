"""`t[key] = value`. With a call on the right, that instruction writes into `t[key]`, and there is no copy."""

from __future__ import annotations

import functools
import math
import weakref
from typing import Any

from kernellang import isa as nisa
from kernellang.ir import dtypes
from kernellang.ir.memory import ON_CHIP, PSUM, SBUF, Shape, is_contiguous
from kernellang.ir.source import Site
from kernellang.older.boxes import aligned, conditions_of
from kernellang.older.declaration import Declaration, fill
from kernellang.older.emission import OlderCall, Use, in_sbuf, lowered, refuse_shapes
from kernellang.older.independence import note_overwrite
from kernellang.older.indices import GridIndex, GridMask
from kernellang.older.instance import current_instance
from kernellang.older.number_types import is_number
from kernellang.older.tensor import OlderTensor, as_tensor, as_tile
from kernellang.tensor.tensor import NkiTensor
from kernellang.tracing.builder import fail


def is_whole(tensor: OlderTensor) -> bool:
    """Whether it is all of one block, in order."""
    declaration = tensor.declaration
    if tensor.element is not declaration.dtype or tensor.overhangs or tensor.limits or tensor.dynamic or tensor.blocks:
        return False
    return tensor.size * tensor.itemsize == declaration.block_bytes and is_contiguous(tensor.shape, tensor.strides)


def waiting_call(value: Any) -> OlderCall | None:
    """The latest instruction, if this is its result and it has no destination yet."""
    if type(value) is not OlderTensor:
        return None
    call: OlderCall | None = value.declaration.producer
    return call if call is not None and call.is_waiting() and is_whole(value) else None


def kept_of(value: Any) -> list[GridIndex]:
    """The mask of the instruction that made the value, over the value's axes."""
    if type(value) is not OlderTensor or not value.declaration.kept or not is_whole(value):
        return []
    if waiting_call(value) is None:
        value.declaration.instance.flush()  # what waits may write to it
    return [condition.reshaped(value.shape) for condition in value.declaration.kept]


def destination_for(call: OlderCall, dst: OlderTensor) -> OlderTensor | None:
    """`dst` under the shape of the call's result, if the call can write there."""
    shape = call.result[0]
    if dst.shape != shape and 0 in dst.strides[1:]:
        dst = dst.without_repeats()
    if dst.size != math.prod(shape) or dst.shape[0] != shape[0] or dst.dynamic or dst.limits or not call.accepts(dst):
        return None
    if call.held_as and any(operand is dst.declaration for operand, _ in call.versions):
        return None  # reading it may make its tile, in the declared type
    if any(size > 1 and not stride for size, stride in zip(dst.shape, dst.strides, strict=True)):
        return None
    fitted = dst.fitted(shape)
    return dst if fitted is None and call.boxes is None and not dst.overhangs else fitted


def assign(dst: OlderTensor, value: Any) -> None:
    instance = current_instance("an assignment")
    if type(value) is OlderTensor and _is_same_view(dst, value):  # the second half of `t[key] += x`
        return
    dst = as_tile(dst, "the destination") if dst.declaration.on_chip else as_tensor(dst, "the destination")
    if not is_number(value):
        declaration = as_tensor(value, "the value").declaration
        if declaration.fill is not None:
            instance.flush()  # what waits may write to it
            if not declaration.blocks and _is_only_a_fill(value, dst):
                value = declaration.fill
    call = waiting_call(value)
    if call is not None and call.fold_into is not None:
        instance.pending = None
        call.fold_into(dst)
    elif call is not None and (target := _straight(call, dst, value)) is not None:
        call.check_bounds(Use(target, call.result[1]))
        dst.declaration.copied_axes = ()
        instance.pending = functools.partial(_finish, call, target, weakref.ref(value.declaration), instance.site())
    else:
        copy("the assignment", dst, value, kept_of(value))


def _is_only_a_fill(value: OlderTensor, dst: OlderTensor) -> bool:
    """Whether copying a tile that only has its initial value is the same as a memset of `dst`."""
    declaration = value.declaration
    if value.overhangs or value.limits or value.blocks or value.element is not declaration.dtype:
        return False
    is_exact = (
        declaration.fill == 0
        or value.element is dst.element
        or (value.element is dtypes.float32 and dst.element.kind == "float")
    )
    return is_exact and (value.size == dst.size or value.repeated(dst.shape) is not None)


def _is_same_view(one: OlderTensor, other: OlderTensor) -> bool:
    if one.declaration is not other.declaration or one.dynamic or other.dynamic:
        return False
    return (one.offset, one.shape, one.strides, one.element) == (
        other.offset,
        other.shape,
        other.strides,
        other.element,
    )


def _straight(call: OlderCall, dst: OlderTensor, value: OlderTensor) -> OlderTensor | None:
    """Where the call can write. A type that the user named, or one of integers, has to round the result first."""
    rounds = value.element is not dtypes.float32 and (call.is_typed or value.element.kind != "float")
    if (
        (rounds and value.element is not dst.element)
        or dst.declaration is value.declaration
        or dst.declaration.producer
    ):
        return None
    return destination_for(call, dst)


def _finish(call: OlderCall, dst: OlderTensor, result: weakref.ref[Declaration], site: Site) -> None:
    """If the result still has a name, it needs a tile of its own after all."""
    declaration = result()
    if declaration is None:
        call.into(dst)
    else:
        call(declaration)
        made_in, declaration.made_in = declaration.made_in, None  # the loop's pass may have ended since the assignment
        call.instance.at(site, copy, "the assignment", dst, OlderTensor(declaration), list(declaration.kept))
        declaration.made_in = made_in


def copy(name: str, dst: OlderTensor, value: Any, mask: Any, **options: Any) -> None:
    """Copies a tensor, with broadcasting, or fills with a number. `options` are those of a DMA, and ask for one."""
    if is_number(value):
        _fill(name, dst, value, mask)
        return
    source = as_tile(value, "the value") if as_tensor(value, "the value").declaration.on_chip else value
    is_dma = bool(options) or not (dst.declaration.on_chip and source.declaration.on_chip)
    if not is_dma and (dst.dynamic or source.dynamic):
        advice = "use nisa.tensor_copy_dynamic_src or nisa.tensor_copy_dynamic_dst"
        fail("illegal-operand", f"{name} cannot copy between tiles at an offset that a tile gives", advice)
    dst, source, mask = pair(name, dst, source, mask, is_dma)
    call = OlderCall(
        name, dst.shape, mask, functools.partial(transfer, **options) if is_dma else nisa.tensor_copy, source
    )
    call.is_dma = is_dma
    call.now(dst)
    if "dst_rmw_op" not in options:
        note_overwrite(dst, call.boxes)


def pair(
    name: str, dst: OlderTensor, source: OlderTensor, mask: Any, is_dma: bool
) -> tuple[OlderTensor, OlderTensor, list[GridIndex]]:
    """The two under one shape, and the mask's conditions over that. Without conditions, equal sizes will do."""
    if dst.shape == source.shape and 0 in dst.strides[1:]:
        narrow = dst.without_repeats()
        if source.copied_axes() >= {axis for axis, size in enumerate(narrow.shape) if size != dst.shape[axis]}:
            dst, source = narrow, source.rearranged(range(source.ndim), narrow.shape)
            mask = [aligned(each, dst.shape) for each in mask] if type(mask) is list else mask
    if dst.shape != source.shape:
        dst, source = (each if each.ndim else each.rearranged((), (1,)) for each in (dst, source))
        if 0 in dst.strides[1:]:
            dst = dst.without_repeats()
    if type(mask) is list:
        shape = source.shape
    else:
        own = mask.shape if type(mask) is GridMask else dst.shape
        shape = (
            source.shape if len(own) == source.ndim != dst.ndim or own == source.shape or not dst.ndim else dst.shape
        )
    if dst.size != source.size:
        wide = source.without_repeats().repeated(dst.shape)
        if wide is None:
            refuse_shapes(name, dst, source)
        conditions = (
            [aligned(each, dst.shape) for each in mask] if type(mask) is list else conditions_of(mask, dst.shape)
        )
        return dst, wide, conditions
    conditions = mask if type(mask) is list else conditions_of(mask, shape)
    if _is_transposed(dst.shape, source.shape) or (not is_dma and dst.shape[0] != source.shape[0]):
        refuse_shapes(name, dst, source)
    for each in (shape, dst.shape, source.shape):
        if (fitted := dst.fitted(each)) is not None and (other := source.fitted(each)) is not None:
            return fitted, other, [condition.reshaped(each) for condition in conditions]
    if any(condition.varying() for condition in conditions) or any(
        each.overhangs or each.limits for each in (dst, source)
    ):
        advice = "index both with the same grids"
        fail("unsupported", f"{name}: a mask cannot pair shapes {dst.shape} and {source.shape}", advice)
    return dst, source, [each.moved([None] * each.ndim, dst.shape) for each in conditions]


def _is_transposed(one: Shape, other: Shape) -> bool:
    """Equal counts pair across ranks, but two matrices of different shapes are a mistake."""
    sizes = [[size for size in shape if size != 1] for shape in (one, other)]
    return len(sizes[0]) == len(sizes[1]) and sizes[0] != sizes[1]


def transfer(dst: NkiTensor, src: NkiTensor, **options: Any) -> None:
    """A DMA, with a copy where one side is in PSUM."""
    if dst.storage.space is PSUM:
        nisa.dma_copy(tile := NkiTensor(dst.shape, dst.dtype, SBUF), src, **options)
        nisa.tensor_copy(dst, tile)
    else:
        nisa.dma_copy(dst, in_sbuf(src), **options)


def _fill(name: str, dst: OlderTensor, value: Any, mask: Any) -> None:
    dst = dst.without_repeats() if dst.ndim else dst.rearranged((), (1,))
    call = OlderCall(name, dst.shape, mask, fill, value)
    call.is_dma = dst.buffer not in ON_CHIP
    if value == 0 and dst.buffer is PSUM:
        if call.boxes is None and is_whole(dst) and dst.declaration.producer is None:
            dst.declaration.restart(dst.offset * dst.itemsize // dst.declaration.block_bytes)
            dst.declaration.changed()
            return
        call.kind = "zeros"
    call.now(dst)
    note_overwrite(dst, call.boxes)


def contents(tensor: OlderTensor) -> NkiTensor:
    """The view of today's API, with all that was to be written in it."""
    call = OlderCall("reading a tensor", tensor.shape, None, print, tensor)
    return call.instance.at(call.site, lowered, tensor)


OlderTensor._assign = assign
OlderTensor._contents = contents
