"""The tensor of a grid's selection that has several rows of tiles, and how a DMA pairs its elements.

On chip, a grid of its own keeps each row of tiles on the same partitions, so its tensor runs in another order than
that of a like grid in HBM:

    HBM (256, 512)      ->      (2, 128, 512)      ->      (128, 2, 512), as in SBUF
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from kernellang.errors import KernelValueError
from kernellang.ir.memory import ON_CHIP, Shape
from kernellang.tensor.tensor import NkiTensor
from kernellang.tracing.builder import fail


class GridData(NkiTensor):
    """`stacked` rows of tiles, each of `rows` rows, which hold `element_shape`. A view of it is a plain tensor."""

    __slots__ = ("element_shape", "rows", "stacked")
    element_shape: Shape
    rows: int
    stacked: int


def as_grid_data(tensor: NkiTensor, element_shape: Shape, stacked: int, rows: int) -> GridData:
    data = object.__new__(GridData)
    for name in ("storage", "dtype", "shape", "strides", "offset", "index", "scope", "is_original", "dynamic", "plain"):
        setattr(data, name, getattr(tensor, name))
    data.element_shape, data.stacked, data.rows = element_shape, stacked, rows
    return data


def laid_out_like(tile: NkiTensor, *sources: Any) -> NkiTensor:
    """A new tile that was made element by element from a grid's rows of tiles holds such rows too."""
    for source in sources:
        if type(source) is GridData and source.size == tile.size and source.rows == tile.shape[0]:
            return as_grid_data(tile, source.element_shape, source.stacked, source.rows)
    return tile


def in_grid_order(*operands: Any) -> Sequence[Any]:
    """The operands of a DMA, viewed so that row-major order takes each tile of a grid to the same tile."""
    if GridData not in map(type, operands):
        return operands
    if not all(isinstance(each, NkiTensor) and each.size == operands[0].size for each in operands):
        return operands
    on_chip = [each for each in operands if each.buffer in ON_CHIP]
    if not on_chip:
        return operands
    tile = next((each for each in on_chip if type(each) is GridData), on_chip[0])
    return [_facing(each, tile) for each in operands]


def _facing(tensor: NkiTensor, other: NkiTensor) -> NkiTensor:
    """`other` is on chip."""
    if tensor.buffer in ON_CHIP:
        if type(other) is GridData and tensor.shape[0] != other.shape[0]:
            message = f"a grid's rows of tiles cannot be copied between shapes {tensor.shape} and {other.shape} on chip"
            fail("illegal-operand", message, "copy one row of tiles at a time", error=KernelValueError)
        return tensor
    if type(other) is GridData:
        is_logical = type(tensor) is GridData or tensor.shape == other.element_shape
        return _rows_first(tensor, other.stacked, other.rows) if is_logical else tensor
    if type(tensor) is GridData and other.shape[0] == tensor.rows and other.shape != tensor.shape:
        return _rows_first(tensor, tensor.stacked, tensor.rows)
    return tensor


def _rows_first(tensor: NkiTensor, stacked: int, rows: int) -> NkiTensor:
    for axis, size in enumerate(tensor.shape):
        if math.prod(tensor.shape[: axis + 1]) == stacked * rows and not size % rows:
            split = tensor.reshape_dim(axis, (size // rows, rows))
            return split.permute((axis + 1, *range(axis + 1), *range(axis + 2, split.ndim)))
    message = f"a tensor of shape {tensor.shape} does not hold {stacked} rows of tiles with {rows} rows each"
    fail("illegal-operand", message, "allocate one side with nl.empty_like(the other)", error=KernelValueError)


def fitted_to_partitions(tensor: Any, partitions: int) -> Any:
    """A grid's tensor in HBM as a tile holds it, if it is too tall to be loaded as it is."""
    if type(tensor) is GridData and tensor.shape[0] > partitions:
        return _rows_first(tensor, tensor.stacked, tensor.rows)
    return tensor


def ready_to_transpose(dst: Any, src: Any, axes: Any) -> tuple[Any, Any, Any]:
    """The operands of a `dma_transpose`. Beside several rows of tiles on chip, a matrix gets three axes too."""
    if isinstance(dst, NkiTensor) and isinstance(src, NkiTensor) and axes in (None, (1, 0)):
        if _is_stacked_transpose(dst, src):
            return dst, src.reshape_dim(1, dst.shape[1::-1]), None
        if _is_stacked_transpose(src, dst):
            return dst.reshape_dim(1, src.shape[1::-1]), src, None
    return dst, src, axes


def _is_stacked_transpose(tile: NkiTensor, matrix: NkiTensor) -> bool:
    is_stacked = type(tile) is GridData and tile.buffer in ON_CHIP and tile.ndim == 3
    return is_stacked and matrix.ndim == 2 and matrix.shape[::-1] == (tile.shape[0] * tile.shape[1], tile.shape[2])
