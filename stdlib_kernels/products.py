"""Matrix products.

The tensor engine contracts over the partitions, so both operands are viewed with K first: `left` is [K, M] and stands
still, `right` is [K, N] and moves. A block of the result is summed from panels of the two, which stay in SBUF.
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Sequence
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
from stdlib_kernels.output import Output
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
from stdlib_kernels.tiling import PARTITIONS, box_of_core, boxes, ceil_div, is_spatial, length, my_box, tiles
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
    result = Output(out, (*batch, *[rows] * (a.ndim > 1), *[columns] * (b.ndim > 1)), natural, epilogue, extras)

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
        product = _Product(dtype, Blocking(*map(_block_size, asked, chosen, mine.sizes)), bias is not None, op)
        product.multiply_batch(mine)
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

    result: Output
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


class _Product:
    """Multiplies matrices block by block, and keeps what it loaded last in case the next block needs it too."""

    def __init__(self, dtype: nl.DType, block: Blocking, has_bias: bool, activation: Any) -> None:
        self.dtype, self.block, self.has_bias, self.activation = dtype, block, has_bias, activation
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

    def _multiply_block(self, result: Output, bias: Tensor, left: Tensor, right: Tensor) -> None:
        depth, stays_in_psum = left.shape[0], self.block.fits_psum()
        parts = list(itertools.product(tiles(right.shape[1], moving_width()), tiles(left.shape[1], PARTITIONS)))
        sums: dict[int, Tensor] = {}
        earlier: dict[int, Tensor] = {}
        for k in tiles(depth, self.block.depth):
            lefts, rights = self._keep("left", left[k], self._panel), self._keep("right", right[k], self._panel)
            for part, (n, m) in enumerate(parts):
                if k.start == 0 or not stays_in_psum:
                    sums[part] = nl.ndarray((length(m), length(n)), nl.float32, buffer=nl.psum)
                for stationary, moving in zip(lefts, rights, strict=True):
                    nisa.nc_matmul(sums[part], stationary[:, m], moving[:, n])
                total = nl.add(earlier[part], sums[part]) if part in earlier else sums[part]
                if k.stop == depth:
                    result[m, n].store(self._finish(total, bias[m, n]))
                elif not stays_in_psum:
                    earlier[part] = total if part in earlier else nl.copy(total)

    def _panel(self, matrix: Tensor) -> list[Tensor]:
        """A tile for each 128 of K. One DMA brings in several, side by side."""
        depth, width = matrix.shape
        whole, together = depth - depth % PARTITIONS, max(1, LONGEST_LOAD // width)
        if is_turned(matrix) and matrix.dtype == self.dtype:  # its runs lie along K, and it needs no staging
            together = depth
        panel = []
        for k in tiles(whole, together * PARTITIONS):
            stacked = load(move_axis(matrix[k].reshape_dim(0, (-1, PARTITIONS)), 1, 0), self.dtype, columns=2)
            panel += [stacked[:, span] for span in tiles(stacked.shape[1], width)]
        return panel if whole == depth else [*panel, load(matrix[whole:], self.dtype)]

    def _finish(self, total: Tensor, bias: Tensor) -> Tensor:
        if self.has_bias:
            total = nl.add(total, self._keep("bias", bias, load_operand), nl.float32)
        return total if self.activation is None else activate(self.activation, total)

    def _keep(self, role: str, view: Tensor, load_from: Any) -> Any:
        key = _identity(view)
        if key not in self._kept.get(role, ()):
            self._kept[role] = {key: load_from(view)}
        return self._kept[role][key]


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


def _divide(result: Output, depth: int, dtype: nl.DType) -> tuple[bool, tuple[slice, ...] | None]:
    """Whether the operands swap places, so that the result is made transposed, and this core's box of the result."""
    *batch, rows, columns = shape = result.shape
    if is_spatial():
        swap, share = spatial_plan(shape, depth, dtype.itemsize)
        return swap, box_of_core(share, shape)
    down, across = map(abs, result.views[0].strides[-2:])
    return rows > 1 and (columns == 1 or down < across), my_box(shape, (*[1] * len(batch), PARTITIONS, PARTITIONS // 2))
