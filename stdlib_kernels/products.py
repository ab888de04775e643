"""Matrix products.

The tensor engine contracts over the partitions, so both operands are viewed with K first: `left` is [K, M] and stands
still, `right` is [K, N] and moves. A block of the result is summed from panels of the two, which stay in SBUF.
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import kernellang as kl
import kernellang.isa as nisa
import kernellang.language as nl
from stdlib_kernels.arguments import (
    Shape,
    Tensor,
    TileFunction,
    as_activation,
    as_int,
    as_operand_dtype,
    check_floats,
    check_tensors,
    common_shape,
    refuse,
    wider,
)
from stdlib_kernels.blocks import merge_rows, view_each
from stdlib_kernels.functions import activate
from stdlib_kernels.output import Destination
from stdlib_kernels.overlap import reads_first
from stdlib_kernels.product_plans import (
    LONGEST_LOAD,
    Blocking,
    choose_blocking,
    is_turned,
    load_costs,
    moving_width,
    spatial_plan,
)
from stdlib_kernels.tiling import PARTITIONS, box_of_core, boxes, ceil_div, has_one_stream, length, my_box, tiles
from stdlib_kernels.transfers import load, load_operand
from stdlib_kernels.views import broadcast, merged_sizes, move_axis, strided


@kl.jit
@reads_first(in_place="extras")
def matmul(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None = None,
    activation: Any = None,
    transpose_a: bool = False,
    transpose_b: bool = False,
    operand_dtype: Any = None,
    out: Tensor | None = None,
    epilogue: TileFunction | None = None,
    extras: Sequence[Tensor] = (),
    block_m: int | None = None,
    block_n: int | None = None,
    block_k: int | None = None,
) -> Tensor:
    """`activation(a @ b + bias)`, with the shapes of `np.matmul`. The bias broadcasts to the result.

    Integers are taken only with `operand_dtype`. The block sizes count elements, and by default follow the SBUF.
    """
    (check_floats if operand_dtype is None else check_tensors)(a=a, b=b)
    natural = wider(*(x.dtype if x.dtype.kind == "float" else nl.float32 for x in (a, b)))
    dtype = as_operand_dtype(operand_dtype, natural)
    left = a.expand_dim(1) if a.ndim == 1 else a if transpose_a else _swapped(a)
    right = b.expand_dim(1) if b.ndim == 1 else _swapped(b) if transpose_b else b
    (depth, rows), columns = left.shape[-2:], right.shape[-1]
    if right.shape[-2] != depth:
        message = f"cannot multiply shapes {a.shape} and {b.shape}: one contracts {depth} and one {right.shape[-2]}"
        refuse(message, "check transpose_a and transpose_b")
    batch = common_shape(left.shape[:-2], right.shape[:-2])
    result = Destination(out, (*batch, *[rows] * (a.ndim > 1), *[columns] * (b.ndim > 1)), natural, epilogue, extras)

    # The bias is viewed as the result is. Where there is none, a view that is never read stands in.
    check_tensors(**({} if bias is None else {"bias": bias}))
    addend = broadcast(strided(a, (), ()) if bias is None else bias, result.shape, "bias")
    sides = view_each([result, addend], lambda x: x.reshape((*batch, rows, columns)))
    sides += [broadcast(x, (*batch, *x.shape[-2:])) for x in (left, right)]
    matrices = _fold_batch(_fold_batch(_Matrices(*merge_rows(sides, columns=2))).swapped()).swapped()

    op, (swap, box) = as_activation(activation), _divide(matrices.result, depth, dtype)
    if box is not None:
        mine = matrices.part(*box).swapped() if swap else matrices.part(*box)
        asked = (block_n, block_m, block_k) if swap else (block_m, block_n, block_k)
        chosen = choose_blocking(mine.left, mine.right, dtype, epilogue is not None)
        block = Blocking(*map(_block_size, asked, chosen, mine.sizes))
        _Product(_ProductSetup(block, dtype, bias is not None, op)).multiply_batch(mine)
    return result.tensor


@kl.jit
def gemv(
    w: Tensor,
    x: Tensor,
    bias: Tensor | None = None,
    activation: Any = None,
    operand_dtype: Any = None,
    out: Tensor | None = None,
    epilogue: TileFunction | None = None,
    extras: Sequence[Tensor] = (),
    **blocks: int | None,
) -> Tensor:
    """`activation(w @ x + bias)`, with `w` as [outputs, inputs]. `x` is [inputs], or [..., inputs] for several."""
    check_tensors(w=w, x=x)
    if w.ndim != 2 or x.shape[-1] != w.shape[1]:
        refuse(f"w has shape {w.shape} and x has shape {x.shape}", "w is [outputs, inputs], and x is [..., inputs]")
    product: Tensor = matmul.func(x, w, bias, activation, False, True, operand_dtype, out, epilogue, extras, **blocks)
    return product


class _Matrices(NamedTuple):
    """`result` and `bias` are [..., M, N], `left` is [..., K, M] and `right` is [..., K, N]."""

    result: Destination
    bias: Tensor
    left: Tensor
    right: Tensor

    @property
    def sizes(self) -> Blocking:
        return Blocking(self.left.shape[-1], self.right.shape[-1], self.left.shape[-2])

    def part(self, *box: int | slice) -> _Matrices:
        """What it takes to make that box of the result."""
        *batch, m, n = box
        k = slice(None)
        return _Matrices(self.result[box], self.bias[box], self.left[(*batch, k, m)], self.right[(*batch, k, n)])

    def swapped(self) -> _Matrices:
        """The same product, transposed."""
        return _Matrices(self.result.apply(_swapped), _swapped(self.bias), self.right, self.left)


class _ProductSetup(NamedTuple):
    """What all blocks of a product share."""

    block: Blocking
    dtype: nl.DType
    has_bias: bool
    activation: Any


class _Product:
    """Multiplies matrices block by block, and keeps what it loaded last in case the next block needs it too."""

    def __init__(self, recipe: _ProductSetup) -> None:
        self.recipe, self.dtype, self.block = recipe, recipe.dtype, recipe.block
        self._kept: dict[str, dict[Hashable, Any]] = {}

    def multiply_batch(self, matrices: _Matrices) -> None:
        batch, whole, block = matrices.left.shape[:-2], matrices.sizes, self.block
        is_small = block.depth <= PARTITIONS and block[:2] == whole[:2]
        together = LONGEST_LOAD // (max(whole[:2]) * ceil_div(whole.depth, block.depth)) if is_small else 1
        for box in boxes(batch, together):
            group = matrices.part(*box, slice(None), slice(None))
            indices = list(itertools.product(*map(range, map(length, box))))
            for role, stack in (("left", group.left), ("right", group.right)):
                if stack[indices[0]].offset != stack[indices[-1]].offset:  # else one matrix serves them all
                    self._load_together(role, stack, indices)
            for index in indices:
                self._multiply(group.part(*index, slice(None), slice(None)))

    def _load_together(self, role: str, stack: Tensor, indices: list[Shape]) -> None:
        """Small matrices, such as the heads of an attention layer, share a DMA and lie side by side in its tile."""
        self._kept[role] = {}
        for k in tiles(stack.shape[-2], self.block.depth):
            tile = load(move_axis(stack[..., k, :], -2, 0), self.dtype, stack.ndim - 1)
            for index, span in zip(indices, tiles(tile.shape[1], stack.shape[-1]), strict=True):
                self._kept[role][_identity(stack[index][k])] = [tile[:, span]]

    def _multiply(self, matrices: _Matrices) -> None:
        whole = matrices.sizes
        blocks = list(itertools.product(tiles(whole.rows, self.block.rows), tiles(whole.columns, self.block.columns)))
        by_rows, by_columns = load_costs(matrices.left, matrices.right, self.block)
        if by_columns <= by_rows:
            blocks.sort(key=lambda block: block[1].start)
        for m, n in blocks:
            self._multiply_block(*matrices.part(m, n))

    def _multiply_block(self, result: Destination, bias: Tensor, left: Tensor, right: Tensor) -> None:
        parts, depths = _parts(*result.shape), tiles(len(left), self.block.depth)
        loaded = self._kept.get("bias", {}).get(_identity(bias[parts[0]]))
        is_kept = any(
            _identity(x[depths[0]]) in self._kept.get(role, ()) for role, x in (("left", left), ("right", right))
        )
        if len(depths) > 1 and not is_kept:
            loaded = _stream_block(self.recipe, left, right, result, bias, loaded)
        else:
            panels = ((self._panel("left", left[k]), self._panel("right", right[k])) for k in depths)
            loaded = _sum_panels(self.recipe, panels, len(depths), result, bias, loaded)
        self._kept["bias"] = {_identity(bias[parts[-1]]): loaded}

    def _panel(self, role: str, matrix: Tensor) -> list[Tensor]:
        key = _identity(matrix)
        if key not in self._kept.get(role, ()):
            self._kept[role] = {key: _load_panel(matrix, self.dtype)}
        panel: list[Tensor] = self._kept[role][key]
        return panel


@kl.function
def _stream_block(
    recipe: _ProductSetup, left: Tensor, right: Tensor, result: Destination, bias: Tensor, loaded: Tensor | None
) -> Tensor | None:
    """A block of several panels, none of which the next block can use."""
    depths = tiles(len(left), recipe.block.depth)
    panels = ((_load_panel(left[k], recipe.dtype), _load_panel(right[k], recipe.dtype)) for k in depths)
    return _sum_panels(recipe, panels, len(depths), result, bias, loaded)


def _sum_panels(
    recipe: _ProductSetup,
    panels: Iterator[tuple[list[Tensor], list[Tensor]]],
    count: int,
    result: Destination,
    bias: Tensor,
    loaded: Tensor | None,
) -> Tensor | None:
    sums: list[Tensor] = []
    for lefts, rights in itertools.islice(panels, count - 1):
        sums = _add_products(recipe, lefts, rights, sums)
    lefts, rights = next(panels)
    return _finish_block(recipe, lefts, rights, sums, result, bias, loaded)


@kl.function
def _load_panel(matrix: Tensor, dtype: nl.DType) -> list[Tensor]:
    """A tile for each 128 of K. One DMA brings in several, side by side."""
    depth, width = matrix.shape
    whole, together = depth - depth % PARTITIONS, max(1, LONGEST_LOAD // width)
    if is_turned(matrix) and matrix.dtype == dtype:  # its runs lie along K, and it needs no staging
        together = depth
    panel = []
    for k in tiles(whole, together * PARTITIONS):
        stacked = load(move_axis(matrix[k].reshape_dim(0, (-1, PARTITIONS)), 1, 0), dtype, columns=2)
        panel += [stacked[:, span] for span in tiles(stacked.shape[1], width)]
    return panel if whole == depth else [*panel, load(matrix[whole:], dtype)]


def _parts(rows: int, columns: int) -> list[tuple[slice, slice]]:
    """The parts of a block that one matmul makes, column by column."""
    return [(m, n) for n in tiles(columns, moving_width()) for m in tiles(rows, PARTITIONS)]


def _totals(recipe: _ProductSetup, lefts: list[Tensor], rights: list[Tensor], sums: list[Tensor]) -> Iterator[Tensor]:
    """For each part, the product of two panels plus `sums`, which the panels before them gave."""
    for part, (m, n) in enumerate(_parts(lefts[0].shape[1], rights[0].shape[1])):
        goes_on = bool(sums) and recipe.block.fits_psum()
        total = sums[part] if goes_on else nl.ndarray((length(m), length(n)), nl.float32, buffer=nl.psum)
        for stationary, moving in zip(lefts, rights, strict=True):
            nisa.nc_matmul(total, stationary[:, m], moving[:, n])
        yield nl.add(sums[part], total) if sums and not goes_on else total


@kl.function
def _add_products(recipe: _ProductSetup, lefts: list[Tensor], rights: list[Tensor], sums: list[Tensor]) -> list[Tensor]:
    """The sums wait for the next panels in PSUM if they fit there, and else in SBUF."""
    moves = not sums and not recipe.block.fits_psum()
    return [nl.copy(total) if moves else total for total in _totals(recipe, lefts, rights, sums)]


@kl.function
def _finish_block(
    recipe: _ProductSetup,
    lefts: list[Tensor],
    rights: list[Tensor],
    sums: list[Tensor],
    result: Destination,
    bias: Tensor,
    loaded: Tensor | None,
) -> Tensor | None:
    """Adds the last panels, and stores the block. `loaded` is the first part's bias; it gives the last part's."""
    parts = _parts(*result.shape)
    held = None if loaded is None else _identity(bias[parts[0]])
    for part, total in zip(parts, _totals(recipe, lefts, rights, sums), strict=True):
        if recipe.has_bias:
            if held != _identity(bias[part]):
                held, loaded = _identity(bias[part]), load_operand(bias[part])
            total = nl.add(total, loaded, nl.float32)
        result[part].store(total if recipe.activation is None else activate(recipe.activation, total))
    return loaded


def _identity(view: Tensor) -> Hashable:
    return view.offset, view.shape, view.strides


def _swapped(x: Tensor) -> Tensor:
    return move_axis(x, -2)


def _block_size(given: int | None, chosen: int, whole: int) -> int:
    if given is not None and as_int(given, "a block size") < 1:
        refuse(f"a block size is {given}", "give a positive number of elements, best a multiple of 128")
    return min(given or chosen, whole)


def _fold_batch(matrices: _Matrices) -> _Matrices:
    """Where one `right` serves a whole batch axis, that axis becomes more rows of `left`, if the strides allow."""
    result, bias, left, right = matrices
    last, rows_first = left.ndim - 3, _swapped(left)
    if last < 0 or (right.strides[last] and right.shape[last] > 1):
        return matrices
    if len(merged_sizes([*result.views, bias, rows_first], (last, last + 1))) > 1:
        return matrices
    result, bias, rows_first = view_each([result, bias, rows_first], lambda x: x.flatten_dims(last, last + 1))
    return _Matrices(result, bias, _swapped(rows_first), right.select(last, 0))


def _divide(result: Destination, depth: int, dtype: nl.DType) -> tuple[bool, tuple[slice, ...] | None]:
    """Whether the operands swap places, so that the result is made transposed, and this core's box of the result."""
    *batch, rows, columns = shape = result.shape
    if has_one_stream():
        swap, share = spatial_plan(shape, depth, dtype.itemsize)
        return swap, box_of_core(share, shape)
    down, across = map(abs, result.views[0].strides[-2:])
    return rows > 1 and (columns == 1 or down < across), my_box(shape, (*[1] * len(batch), PARTITIONS, PARTITIONS // 2))
