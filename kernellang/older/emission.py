"""Turns a call of the older API into instructions of today's: one for each box that its mask leaves.

t[i, j] = nl.exp(x[i, j], mask=i < 100)    ->    nisa.activation(t[0:100], nl.exp, x[0:100])
"""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from kernellang import isa as nisa
from kernellang import language as nl
from kernellang.ir.dtypes import DType
from kernellang.ir.memory import ON_CHIP, PSUM, SBUF, Shape, Space, View
from kernellang.isa.partitions import first_partition, free_axes, start_step
from kernellang.older.boxes import Box, boxes_of, conditions_of, cut_along, whole_box
from kernellang.older.declaration import BlockTile, Declaration, Write
from kernellang.older.indices import GridIndex, tabulated
from kernellang.older.instance import current_instance
from kernellang.older.number_types import element_type
from kernellang.older.tensor import OlderTensor
from kernellang.tensor.tensor import NkiTensor
from kernellang.tracing.builder import fail

_MOST_FREE_AXES = 4
Axes = Sequence[int | None]
"""For each axis of an operand, the instruction's axis that it follows, or None if a mask leaves it whole."""
Later = list[tuple[NkiTensor, NkiTensor]]
"""The destination and the source of each copy that is to follow the instruction."""


class Use(NamedTuple):
    """An operand that does not simply follow the instruction's axes, or that is written."""

    tensor: OlderTensor
    axes: Axes | None = None
    is_written: bool = False


def by_rows(tensor: OlderTensor, is_written: bool = False) -> Use:
    """An operand of which a mask takes only partitions away."""
    return Use(tensor, (0, *[None] * (tensor.ndim - 1)), is_written)


class OlderCall:
    """`run(dst, *operands)` emits the instruction for one box of `shape`, on the tensors of today's API.

    An operand is a tensor of that shape, a `Use`, a `GridIndex` or a constant. Attributes that callers may set:
    `result`, the result's shape and axes; `space`, its memory; `accepts`, whether it can be written straight into a
    view; `is_dma`, if partitions need no alignment; `makes_tile`, if `run` is given a dtype and returns a new tile;
    `shares_sums`, if it shares the engine's accumulators with other instructions.
    """

    kind: Write = "other"
    space: Space = SBUF
    is_dma = makes_tile = is_typed = is_random = shares_sums = False
    aligns_inputs = True
    whole_axes: Shape = ()
    held_as: DType | None = None
    fold_into: Callable[[OlderTensor], None] | None = None

    def __init__(self, name: str, shape: Shape, mask: Any, run: Callable[..., Any], *operands: Any) -> None:
        self.name = name
        self.instance = current_instance(name)
        self.instance.flush()
        self.site = self.instance.site()
        self.shape = shape
        self.run = run
        self.operands = [Use(each) if type(each) is OlderTensor else each for each in operands]
        self.result: tuple[Shape, Axes | None] = shape, None
        self.conditions = mask if type(mask) is list else conditions_of(mask, shape)
        uses = [each for each in self.operands if type(each) is Use]
        for tensor, axes, _ in uses:
            if tensor.limits:
                self.conditions += [limit.moved(axes or range(len(shape)), shape) for limit in tensor.limits]
        self.boxes = boxes_of(self.conditions, shape) if self.conditions else None
        for use in uses:
            if use.tensor.overhangs:
                self.check_bounds(use)
            if (producer := use.tensor.declaration.producer) is not None and self.boxes != []:
                producer(use.tensor.declaration)
        self.versions = [(use.tensor.declaration, use.tensor.declaration.version) for use in uses]

    def accepts(self, dst: OlderTensor) -> bool:
        return dst.declaration.on_chip

    def check_bounds(self, use: Use) -> None:
        for box in [whole_box(self.shape)] if self.boxes is None else self.boxes:
            _check_bounds(self.name, use.tensor, projected(box, use))

    def kept(self) -> list[GridIndex]:
        """The conditions under which an element of the result is written."""
        shape, axes = self.result
        if self.boxes is None or axes is None:
            return [] if self.boxes is None else self.conditions
        if not self.boxes:
            return conditions_of(False, shape)
        places = [axes.index(axis) if axis in axes else None for axis in range(len(self.shape))]
        stays = [{places[axis] is not None for axis in each.varying()} for each in self.conditions]
        if {True, False} not in stays:
            return [
                each.moved(places, shape) for each, own in zip(self.conditions, stays, strict=True) if False not in own
            ]
        written = np.full(shape, -1)
        for box in self.boxes:
            written[tuple(slice(None) if axis is None else slice(*box[axis]) for axis in axes)] = 0
        return [tabulated(shape, written)]

    def value(self, default: DType, dtype: Any = None) -> OlderTensor:
        """The result. The instruction waits until the next one, in case it is assigned."""
        self.is_typed = dtype is not None
        shape = self.result[0]
        if shape[0] > self.instance.builder.rules.partitions:
            limit = self.instance.builder.rules.partitions
            message = f"{self.name}: a tile of shape {shape} needs {shape[0]} partitions, and the chip has {limit}"
            fail("illegal-operand", message, f"loop over dimension 0 in tiles of at most nl.tile_size.pmax ({limit})")
        declaration = Declaration(
            self.instance, self.site, shape, default if dtype is None else element_type(dtype), self.space
        )
        declaration.producer, declaration.kept = self, self.kept()
        declaration.copied_axes = self._copied_axes()
        self.instance.pending = pending = functools.partial(self, declaration)
        self._waiting = weakref.ref(pending)
        return OlderTensor(declaration)

    def _copied_axes(self) -> Shape:
        """An element-wise result repeats where all its operands do, as that of `nl.exp(t[i, 0])` with `nl.mgrid`."""
        uses = [each for each in self.operands if type(each) is Use]
        if not uses or not (0 in uses[0].tensor.strides or uses[0].tensor.declaration.copied_axes):
            return ()
        if self.result[1] is not None or self.whole_axes or self.is_random or GridIndex in map(type, self.operands):
            return ()
        axes = set(range(1, len(self.shape))).difference(*(each.varying() for each in self.conditions))
        return tuple(axes.intersection(*(use.tensor.copied_axes() for use in uses if use.axes is None)))

    def is_waiting(self) -> bool:
        return self._waiting() is not None

    def __call__(self, declaration: Declaration) -> None:
        """Emits it into the tile that stands for its result."""
        declaration.producer, known = None, (declaration.kept, declaration.copied_axes)
        if any(operand.version != version for operand, version in self.versions):
            message = f"the result of {self.name} has been added to a sum, and its operands have changed since"
            fail("unsupported", message, "copy the result before adding it", self.site.note("it was computed here"))
        if self.makes_tile and self.boxes is None:
            self.instance.at(self.site, self._adopt, declaration)
        else:
            self.into(OlderTensor(declaration))
        (declaration.kept, declaration.copied_axes), declaration.is_product = known, self.kind == "product"

    def _adopt(self, declaration: Declaration) -> None:
        tile = self.run(declaration.dtype, *self._inputs(None, []))
        block = declaration.blocks[0] = BlockTile(
            tile if tile.shape == declaration.shape else tile.reshape(declaration.shape), None
        )
        block.note(block.tile, "other")

    def into(self, dst: OlderTensor | None) -> None:
        """Emits it with that destination, which has the result's shape if there is a mask."""
        if dst is not None:
            self.instance.at(self.site, self._emit_all, Use(dst, self.result[1], True))
        else:
            self.instance.at(self.site, self._emit_all, None)

    def now(self, dst: OlderTensor | None) -> None:
        """For an instruction that names its destination."""
        if dst is not None:
            if dst.limits:
                self.conditions = [*self.conditions, *dst.limits]
                self.boxes = boxes_of(self.conditions, self.shape)
            if dst.overhangs:
                self.check_bounds(Use(dst, self.result[1]))
            if (producer := dst.declaration.producer) is not None:
                producer(dst.declaration)
        self.into(dst)

    def _emit_all(self, dst: Use | None) -> None:
        if dst is not None and len(self.shape) > 1 + _MOST_FREE_AXES and not self.is_dma:
            self._loop_over_extra_axes(dst)
        if self.boxes is None:
            self._emit(dst, None)
            return
        if dst is not None and len(self.boxes) > 1:
            self._prepare_for_boxes(dst)
        for box in self.boxes:
            self._emit(dst, box)

    def _loop_over_extra_axes(self, dst: Use) -> None:
        """An engine steps through a few free axes only. The shortest of the others become instructions of their own."""
        uses = [dst, *(each for each in self.operands if type(each) is Use)]
        patterns = (View(None, use.tensor.element, use.tensor.shape, use.tensor.strides, 0) for use in uses)  # type: ignore[arg-type]
        is_too_many = max(len(free_axes(pattern)) for pattern in patterns) > _MOST_FREE_AXES
        if is_too_many and (dst.axes is not None or dst.tensor.shape == self.shape):
            kept = [axis for axis in dst.axes or range(len(self.shape)) if axis and axis not in self.whole_axes]
            long = [axis for axis in kept if self.shape[axis] > 1]
            extra = sum(size > 1 for size in self.shape[1:]) - _MOST_FREE_AXES
            looped = sorted(long, key=self.shape.__getitem__)[:extra]
            self.boxes = cut_along([whole_box(self.shape)] if self.boxes is None else self.boxes, looped)

    def splits_results(self) -> bool:
        """Whether elements that are needed together lie in different boxes."""
        axes = range(len(self.shape)) if self.result[1] is None else self.result[1]
        apart = [axis for axis in axes if axis is not None and axis not in self.whole_axes]
        if len(apart) == len(self.shape):
            return False
        places = [tuple(box[axis] for axis in apart) for box in self.boxes or ()]
        return any(_overlap(one, other) for number, one in enumerate(places) for other in places[:number])

    def _prepare_for_boxes(self, dst: Use) -> None:
        """An instruction reads all that it needs before it writes, so no box may see what an earlier one wrote."""
        assert self.boxes is not None
        if self.splits_results():
            advice = "give it a mask that keeps one range of each axis, or fill the rest with nisa.affine_select"
            fail("unsupported", f"{self.name} cannot take a mask that cuts the elements of one result apart", advice)
        declaration, written = dst.tensor.declaration, dst.tensor
        for number, use in enumerate(self.operands):
            if type(use) is Use and use.tensor.declaration is declaration and not use.is_written:
                tensor = use.tensor
                if (tensor.offset, tensor.strides, use.axes) != (written.offset, written.strides, dst.axes):
                    copy = OlderTensor(Declaration(self.instance, self.site, tensor.shape, tensor.element, SBUF))
                    for box in self.boxes:
                        source = self._aligned(use, box, []) if tensor.buffer is PSUM else self._view(use, box)
                        _move(self._view(Use(copy, use.axes, True), box), source)
                    self.operands[number] = use._replace(tensor=copy)

    def _emit(self, dst: Use | None, box: Box | None) -> None:
        later: Later = []
        operands = self._inputs(box, later)
        if dst is None:
            self.run(*operands)
        elif self.makes_tile:
            tile = self.run(dst.tensor.element, *operands)
            _move(self._view(dst, box) if dst.tensor.buffer is SBUF else self._aligned(dst, box, later), tile)
        else:
            self.run(self._aligned(dst, box, later), *operands)
        for view, tile in later:
            _move(view, tile)

    def _inputs(self, box: Box | None, later: Later) -> list[Any]:
        operands, starts = list[Any](), {}
        for number, each in enumerate(self.operands):
            if type(each) is Use:
                view = self._aligned(each, box, later)
                if view.storage.space is SBUF and not each.is_written and (each.axes is None or None not in each.axes):
                    starts[number] = 0 if view.plain else first_partition(view)
                each = view
            elif type(each) is GridIndex and box is not None:
                each = each.within(box)
            operands.append(each)
        if not self.is_dma and self.aligns_inputs and len(set(starts.values())) > 1:
            for number in (number for number, start in starts.items() if start):
                operands[number] = nl.copy(operands[number])
        return operands

    def _aligned(self, use: Use, box: Box | None, later: Later) -> NkiTensor:
        """An engine starts only at certain partitions, so other views go through a tile of their own, by DMA."""
        view = self._view(use, box)
        if view.plain or view.storage.space not in ((PSUM,) if self.is_dma else ON_CHIP) or is_aligned(view):
            return view
        if box is None or not projected(box, use)[0][0]:
            if view.buffer is PSUM:
                return view
            message = f"{self.name}: an operand starts at partition {first_partition(view)}, which may not compile"
            self.instance.warn(
                "illegal-operand", message, "engines start at partition 0, 32, 64 or 96: move it with nisa.dma_copy"
            )
        elif self.shares_sums:
            message = f"{self.name} cannot carry sums between calls if its mask starts at partition {box[0][0]}"
            fail("unsupported", message, "hide the elements with nisa.affine_select, or reduce in one call")
        tile = NkiTensor(view.shape, view.dtype)
        if view.buffer is PSUM:
            return self._through_sbuf(use, view, tile, later)
        nisa.dma_copy(tile, view)
        if use.is_written:
            later.append((view, tile))
        return tile

    def _through_sbuf(self, use: Use, view: NkiTensor, tile: NkiTensor, later: Later) -> NkiTensor:
        """No DMA reaches PSUM, so the view is first copied to SBUF together with the partitions before it."""
        skipped, step = view.offset * view.dtype.itemsize // view.storage.partition_bytes, view.strides[0]
        pattern = [(step, skipped + view.shape[0]), *zip(view.strides[1:], view.shape[1:], strict=True)]
        block, _ = located(use.tensor, None if self.boxes is None else projected(self.boxes[0], use))
        taller = block.tile.ap(pattern, view.offset - skipped * step, dtype=view.dtype)
        held = nl.copy(taller)
        nisa.dma_copy(tile, held[skipped:])
        if not use.is_written:
            return tile
        block.note(taller, "restored")
        result = tile if self.space is SBUF else NkiTensor(view.shape, view.dtype, PSUM)
        later += [(tile, result)] * (result is not tile) + [(held[skipped:], tile), (taller, held)]
        return result

    def _view(self, use: Use, box: Box | None) -> NkiTensor:
        return lowered(
            use.tensor,
            box and projected(box, use),
            self.kind if use.is_written else None,
            self.held_as if use.is_written else None,
        )


def _check_bounds(name: str, tensor: OlderTensor, box: Box) -> None:
    for index, size, axis in tensor.overhangs:
        low, high = index.within(box).extremes()
        if low < 0 or high >= size:
            label = tensor.declaration.label
            message = f"{name}: dimension {axis} of {label} has size {size}, and is indexed from {low} to {high}"
            fail("out-of-bounds", message, "correct the index, or hide the rest with mask=(index < size)")


def is_aligned(view: NkiTensor) -> bool:
    return not first_partition(view) % start_step(view.shape[0])


def _move(dst: NkiTensor, src: NkiTensor) -> None:
    if all(view.buffer in ON_CHIP and is_aligned(view) for view in (dst, src)) or PSUM in (dst.buffer, src.buffer):
        nisa.tensor_copy(dst, src)
    else:
        nisa.dma_copy(dst, src)


def projected(box: Box, use: Use) -> Box:
    if use.axes is None:
        return box
    return tuple(
        [(0, size) if axis is None else box[axis] for axis, size in zip(use.axes, use.tensor.shape, strict=True)]
    )


def _overlap(one: Box, other: Box) -> bool:
    return all(max(a[0], b[0]) < min(a[1], b[1]) for a, b in zip(one, other, strict=True))


def lowered(
    tensor: OlderTensor, box: Box | None = None, write: Write | None = None, held_as: DType | None = None
) -> NkiTensor:
    """That box of a tile, as a view of today's API. With `write`, it is about to be written."""
    declaration, strides = tensor.declaration, tensor.strides
    block, view = located(tensor, box, held_as)
    if declaration.on_chip:
        if block.fill is not None:
            declaration.settle(block, write not in (None, "some elements") and block.is_covered_by(view))
        if write is not None:
            block.note(view, write)
        elif not strides[0] and view.shape[0] > 1:
            return _spread(declaration, view)
    if write is not None:
        declaration.changed()
    return view


def located(tensor: OlderTensor, box: Box | None, held_as: DType | None = None) -> tuple[BlockTile, NkiTensor]:
    declaration, shape, strides, offset, element = (
        tensor.declaration,
        tensor.shape,
        tensor.strides,
        tensor.offset,
        tensor.element,
    )
    if box is not None:
        shape = tuple([high - low for low, high in box])
        offset += sum([low * stride for (low, _), stride in zip(box, strides, strict=True)])
    number = 0
    if declaration.block_rank:
        number, offset = divmod(offset, declaration.block_bytes // element.itemsize)
    is_retyped = element is not declaration.dtype
    block = declaration.block(number, None if is_retyped else held_as)
    tile, dynamic = block.tile, tensor.dynamic
    if is_retyped and tile.dtype is not declaration.dtype:
        fail(
            "unsupported",
            f"{declaration.label} holds a product in float32, and has no bits of {declaration.dtype}",
            "copy it to SBUF first",
        )
    dtype = element if is_retyped else None
    if dynamic is None:
        if (
            not offset
            and shape == tile.shape
            and not is_retyped
            and all(size == 1 or own == whole for size, own, whole in zip(shape, strides, tile.strides, strict=True))
        ):
            return block, tile
        return block, tile.ap(list(zip(strides, shape, strict=True)), offset, dtype=dtype)
    rows = dynamic.tile.shape[0]
    used = (box[0] if box is not None and rows > 1 else (0, rows)), (0, 1)
    _check_bounds("an index", dynamic.tile, used)
    index = in_sbuf(lowered(dynamic.tile, used))
    steps = [(dynamic.scale, dynamic.length)]
    if declaration.on_chip:
        steps.insert(0, (strides[0], 1))
    along, pattern = tile.ap(steps, 0, dtype=dtype), list(zip(strides, shape, strict=True))
    if rows > 1:
        return block, along.ap(pattern, offset, vector_offset=index)
    return block, along.ap(pattern, offset, scalar_offset=index, indirect_dim=len(steps) - 1)


def _spread(declaration: Declaration, view: NkiTensor) -> NkiTensor:
    """A row that repeats over the partitions is copied to them, once until it changes."""
    key = view.storage, view.dtype, view.offset, view.shape, view.strides
    if key not in declaration.spread or declaration.placer is not None:
        sizes = (1, *(size if stride else 1 for size, stride in zip(view.shape[1:], view.strides[1:], strict=True)))
        row = view.ap(list(zip(view.strides, sizes, strict=True)))
        if not is_aligned(row) and row.buffer is SBUF:
            nisa.dma_copy(moved := NkiTensor(sizes, row.dtype), row)
            row = moved
        rows = nl.broadcast_to(row, (view.shape[0], *sizes[1:]))
        strides = [
            stride if size > 1 or not axis else 0
            for axis, (size, stride) in enumerate(zip(sizes, rows.strides, strict=True))
        ]
        declaration.spread[key] = (
            rows if rows.shape == view.shape else rows.ap(list(zip(strides, view.shape, strict=True)))
        )
    return declaration.spread[key]


def in_sbuf(view: Any) -> Any:
    """For an engine that cannot read PSUM."""
    return nl.copy(view) if type(view) is NkiTensor and view.storage.space is PSUM else view


def converted(view: Any, dtype: DType) -> Any:
    return nl.copy(view, dtype) if type(view) is NkiTensor and view.dtype is not dtype else view


def row_length(tensor: OlderTensor) -> int:
    return math.prod(tensor.shape[1:])


def refuse_shapes(name: str, *tensors: OlderTensor) -> NoReturn:
    shapes = " and ".join(str(tensor.shape) for tensor in tensors)
    advice = "sizes must be equal or 1; at a ragged edge, give both the full shape and add a mask"
    fail("illegal-operand", f"{name}: shapes {shapes} do not fit together", advice)


def into_sbuf(call: OlderCall) -> OlderCall:
    """Marks an instruction that cannot write PSUM."""
    call.accepts = lambda dst: dst.buffer is SBUF  # type: ignore[method-assign]
    return call
