"""Tile and block grids: views of a tensor, new storage, keys, and a core's share of a coordinate."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, TypeVar

from kernellang.errors import Finding, KernelAssertionError, KernelError
from kernellang.ir.memory import HBM, ON_CHIP, SBUF, Shape, Space, row_major
from kernellang.isa.rules.transfers import TRANSPOSE_AXES
from kernellang.tensor.grid import GridElementOffset, NkiBlockGrid, NkiGrid, NkiTileGrid, wrong_type, wrong_value
from kernellang.tensor.grid_axis import GridAxis
from kernellang.tensor.grid_data import fitted_to_partitions, laid_out_like
from kernellang.tensor.run_time import RunTimeValue
from kernellang.tensor.tensor import NkiTensor
from kernellang.tracing.builder import current

Grid = TypeVar("Grid", bound=NkiGrid)
Like = TypeVar("Like", NkiTensor, NkiTileGrid, NkiBlockGrid, NkiGrid)


def tiles(source: NkiTensor | NkiGrid, *, tile_shape: Shape | None = None) -> NkiTileGrid:
    """A view of a tensor as a grid of tiles, which cover its last dimensions. Tiles at the edges are cut short.

    A grid of blocks loses its grouping, and with `tile_shape` a grid is tiled anew.
    """
    if isinstance(source, NkiTileGrid) and tile_shape is None:
        return source
    return NkiTileGrid(*_tiled("nl.tiles", source, tile_shape))


def blocks(source: NkiTensor | NkiGrid, *, tile_shape: Shape | None = None, block_shape: Shape) -> NkiBlockGrid:
    """As `tiles`, with the tiles grouped into blocks. `block_shape` counts tiles."""
    origin, axes, untiled = _tiled("nl.blocks", source, tile_shape)
    return NkiBlockGrid(origin, _grouped("nl.blocks", axes, untiled, block_shape), untiled)


def alloc_tiles(
    *, tile_shape: Shape, element_shape: Shape, buffer: Space, dtype: Any, address: Any = None, name: str | None = ""
) -> NkiTileGrid:
    """A new grid of tiles, with nothing written in it. On chip, its rows of tiles share their partitions."""
    axes, untiled = _planned("nl.alloc_tiles", tile_shape, element_shape)
    return _allocated(NkiTileGrid, axes, untiled, dtype, as_memory("nl.alloc_tiles", buffer), name, address)


def alloc_blocks(
    *,
    tile_shape: Shape,
    block_shape: Shape,
    element_shape: Shape,
    buffer: Space,
    dtype: Any,
    address: Any = None,
    name: str | None = "",
) -> NkiBlockGrid:
    """As `alloc_tiles`, with the tiles grouped into blocks."""
    axes, untiled = _planned("nl.alloc_blocks", tile_shape, element_shape)
    axes = _grouped("nl.alloc_blocks", axes, untiled, block_shape)
    return _allocated(NkiBlockGrid, axes, untiled, dtype, as_memory("nl.alloc_blocks", buffer), name, address)


def empty_like(
    x: Like,
    dtype: Any = None,
    buffer: Space | None = None,
    name: str | None = "",
    transpose_axes: Shape | None = None,
    address: Any = None,
) -> Like:
    """A new tensor or grid like `x`, by default of its dtype and in its memory. Nothing is written in it.

    A grid's cells are packed without their gaps. `transpose_axes` gives the shape that `nisa.dma_transpose` writes.
    """
    partitions = current("nl.empty_like").rules.partitions
    if not isinstance(x, NkiTensor | NkiGrid):
        wrong_type(f"nl.empty_like: x must be a tensor or a grid, not {type(x).__name__}", "use nl.ndarray")
    space = x.buffer if buffer is None else as_memory("nl.empty_like", buffer)
    if isinstance(x, NkiGrid):
        axes = x.axes
        if transpose_axes is not None:
            _check_transpose(transpose_axes, [min(axis.tile, axis.extent) for axis in x.tiled_axes], space, partitions)
            axes = transposed(x, transpose_axes)
        return _allocated(type(x), axes, x.untiled, dtype or x.dtype, space, name, address)
    if transpose_axes is not None:
        _check_transpose(transpose_axes, x.shape, space, partitions)
        return _storage(tuple(x.shape[axis] for axis in transpose_axes), dtype or x.dtype, space, name, address)
    if space not in ON_CHIP:
        return _storage(x.shape, dtype or x.dtype, space, name, address)
    return laid_out_like(_storage(fitted_to_partitions(x, partitions).shape, dtype or x.dtype, space, name, address), x)


def grid_element_offset(offset: Any) -> GridElementOffset:
    """A key that counts the source's elements from the start of a grid, not its cells."""
    if isinstance(offset, NkiTensor) and offset.size != 1:
        wrong_value(f"nl.grid_element_offset: the offset has shape {offset.shape}", "give a tile of one element")
    if not isinstance(offset, RunTimeValue):
        if type(offset) is not int:
            wrong_type(f"nl.grid_element_offset: the offset is {offset!r}", "give an int or a run-time scalar")
        if offset < 0:
            wrong_value(f"nl.grid_element_offset: the offset is {offset}", "count it from the start of the grid")
    return GridElementOffset(offset)


def contiguous_indices(extent: int, *, shard_id: int, num_shards: int) -> slice:
    """One of `num_shards` adjacent slices of `range(extent)`. The first ones take the remainder."""
    _check_shard("nl.contiguous_indices", extent, shard_id, num_shards)
    size, longer = divmod(extent, num_shards)
    start = shard_id * size + min(shard_id, longer)
    return slice(start, start + size + (shard_id < longer))


def interleaved_indices(extent: int, *, shard_id: int, num_shards: int) -> slice:
    """Every `num_shards`-th of `range(extent)`, from `shard_id` on, as a slice."""
    _check_shard("nl.interleaved_indices", extent, shard_id, num_shards)
    return slice(shard_id, extent, num_shards)


def _check_shard(function: str, extent: Any, shard_id: Any, num_shards: Any) -> None:
    if any(type(number) is not int for number in (extent, shard_id, num_shards)):
        wrong_type(f"{function} takes ints, not {extent!r}, {shard_id!r} and {num_shards!r}", "convert them with int()")
    if not 0 <= shard_id < num_shards <= extent:
        message = f"{function}: {extent} coordinates have no shard {shard_id} of {num_shards}"
        wrong_value(message, "no shard may be empty: keep 0 <= shard_id < num_shards <= extent")


def as_memory(function: str, buffer: Any) -> Space:
    if buffer not in (*ON_CHIP, *HBM):
        wrong_type(f"{function}: buffer={buffer!r} is not a memory", "pass nl.sbuf, nl.psum or nl.shared_hbm")
    return buffer  # type: ignore[no-any-return]


def _sizes(function: str, role: str, shape: Any) -> Shape:
    if type(shape) is not tuple or any(type(size) is not int for size in shape):
        wrong_type(f"{function}: {role} is {shape!r}", "write a tuple of Python ints, as in (128, 512)")
    if any(size < 1 for size in shape):
        wrong_value(f"{function}: {role} is {shape}", "every size must be at least 1")
    return shape


def _tile_sizes(function: str, tile_shape: Any, shape: Shape) -> Shape:
    """A size for every dimension, in which the untiled ones have 1."""
    sizes = _sizes(function, "tile_shape", tile_shape)
    if not 2 <= len(sizes) <= len(shape):
        advice = "a tile has at least two dimensions, and at most those of its source"
        wrong_value(f"{function}: shape {shape} cannot have tiles of shape {sizes}", advice)
    return (1,) * (len(shape) - len(sizes)) + sizes


def _planned(function: str, tile_shape: Any, element_shape: Any) -> tuple[tuple[GridAxis, ...], int]:
    shape = _sizes(function, "element_shape", element_shape)
    axes = tuple(map(GridAxis.dense, shape, _tile_sizes(function, tile_shape, shape), row_major(shape)))
    return axes, len(shape) - len(tile_shape)


def _tiled(function: str, source: Any, tile_shape: Any) -> tuple[NkiTensor, tuple[GridAxis, ...], int]:
    """The origin, the axes and the number of untiled ones, with every coordinate open."""
    if isinstance(source, NkiGrid):
        shape, tiled = source.element_shape, len(source.tile_shape)
        sizes = _tile_sizes(function, source.tile_shape if tile_shape is None else tile_shape, shape)
        if source.buffer in ON_CHIP and tile_shape is not None and len(tile_shape) != tiled:
            wrong_value(f"{function}: a tile of {source!r} has {tiled} dimensions", "on chip, keep a tile's rank")
        axes = tuple(_retiled(function, source, axis, size) for axis, size in zip(source.axes, sizes, strict=True))
        return source.origin, axes, len(shape) - (tiled if tile_shape is None else len(tile_shape))
    if not isinstance(source, NkiTensor):
        advice = "pass an array as an argument of the kernel, and tile that"
        wrong_type(f"{function}: the source must be a tensor or a grid, not {type(source).__name__}", advice)
    if tile_shape is None:
        wrong_type(f"{function}: a tensor needs a tile_shape", "add one, as in tile_shape=(128, 512)")
    sizes = _tile_sizes(function, tile_shape, source.shape)
    if source.is_indirect():
        wrong_value(f"{function}: the source has a run-time index", "tile the whole tensor, and index the grid")
    if not source.size:
        wrong_value(f"{function}: the source has shape {source.shape}", "skip a loop or a core with no work")
    if source.buffer in ON_CHIP and len(tile_shape) != source.ndim:
        advice = "on chip, a tile has every dimension of its source, since the first lies across the partitions"
        wrong_value(f"{function}: shape {source.shape} in {source.buffer} cannot have tiles of {tile_shape}", advice)
    if (fault := source.scope.fault) is not None:
        return _tiled(function, _folded(function, source, tile_shape, fault), tile_shape)
    axes = tuple(map(GridAxis.dense, source.shape, sizes, source.strides))
    return _first_element(source), axes, source.ndim - len(tile_shape)


def _folded(function: str, tile: NkiTensor, tile_shape: Shape, fault: Finding) -> NkiGrid:
    """NKI's reference tiles an `nl.ndarray` with more rows than partitions. It becomes what `alloc_tiles` gives."""
    builder = current(function)
    misfit = builder.misfits.get(tile)
    if misfit is None or isinstance(misfit.real, NkiTensor) or not misfit.scope.open:
        raise KernelError(fault)
    if not misfit.is_settled:
        message = f"{fault.message}, so its rows of tiles are laid side by side here"
        advice = "allocate it with nl.alloc_tiles, nl.alloc_blocks or nl.empty_like of a grid"
        builder.launch.report(tile.storage.site, "unsupported", message, advice, severity="warning")
        with builder.hoisted(misfit.scope.depth):
            axes, _ = _planned(function, tile_shape, tile.shape)
            misfit.real = _allocated(NkiTileGrid, axes, 0, tile.dtype, tile.buffer, tile.name, None)
        misfit.is_settled = True
    grid: NkiGrid = misfit.real
    return grid


def _first_element(tensor: NkiTensor) -> NkiTensor:
    return tensor._derive((1, 1), (tensor.strides[0], 1), tensor.offset)


def _retiled(function: str, source: NkiGrid, axis: GridAxis, size: int) -> GridAxis:
    if size == axis.tile:
        new = axis.ungrouped()
    else:
        pattern = axis.pattern()
        new = GridAxis.dense(axis.extent, size, axis.stride) if pattern == [(axis.extent, axis.stride)] else None
    if new is None:
        advice = "its tiles are not adjacent in memory: select one cell or one row of tiles first"
        wrong_value(f"{function}: {source!r} cannot be cut into evenly spaced tiles of {size}", advice)
    return new


def _grouped(function: str, axes: Sequence[GridAxis], untiled: int, block_shape: Any) -> tuple[GridAxis, ...]:
    counts = _sizes(function, "block_shape", block_shape)
    if len(counts) != len(axes) - untiled:
        message = f"{function}: block_shape is {counts}, and a tile has {len(axes) - untiled} dimensions"
        wrong_value(message, "give a number of tiles for each dimension of a tile")
    return (*axes[:untiled], *map(GridAxis.grouped, axes[untiled:], counts))


def transposed(grid: NkiGrid, order: Shape) -> tuple[GridAxis, ...]:
    return (*grid.axes[: grid.untiled], *(grid.tiled_axes[axis] for axis in order))


def _check_transpose(order: Any, sizes: Sequence[int], space: Space, partitions: int) -> None:
    if type(order) is not tuple:
        wrong_type(f"transpose_axes is {order!r}", "write a tuple, as in (1, 0)")
    if order != TRANSPOSE_AXES.get(len(sizes)):
        message = f"nisa.dma_transpose cannot turn shape {tuple(sizes)} by axes {order}"
        wrong_value(message, "the axes are (1, 0), (2, 1, 0) or (3, 1, 2, 0), by the rank")
    if space is not SBUF:
        wrong_value(f"nisa.dma_transpose cannot write to {space}", "add buffer=nl.sbuf")
    if sizes[order[0]] > partitions:
        message = f"shape {tuple(sizes)} transposed needs {sizes[order[0]]} partitions, and sbuf has {partitions}"
        wrong_value(message, "transpose narrower tiles")


def _allocated(
    kind: type[Grid], like: Sequence[GridAxis], untiled: int, dtype: Any, space: Space, name: str | None, address: Any
) -> Grid:
    """In HBM the elements are compact. On chip the rows of tiles lie side by side, with room for whole tiles."""
    if space in HBM:
        shape = tuple(axis.extent for axis in like)
        packed = [
            GridAxis.dense(axis.extent, axis.tile, stride) for axis, stride in zip(like, row_major(shape), strict=True)
        ]
    else:
        counts = [-(-axis.extent // axis.tile) for axis in like]
        room = [axis.extent if count == 1 else count * axis.tile for axis, count in zip(like, counts, strict=True)]
        room[untiled], first = counts[untiled], like[untiled]
        shape, strides = (min(first.tile, first.extent), math.prod(room)), row_major(tuple(room))
        packed = [GridAxis.dense(axis.extent, axis.tile, stride) for axis, stride in zip(like, strides, strict=True)]
        packed[untiled] = GridAxis.dense(first.extent, first.tile, shape[1], strides[untiled])
    axes = tuple(new.grouped(old.group)._replace(is_open=old.is_open) for new, old in zip(packed, like, strict=True))
    return kind(_first_element(_storage(shape, dtype, space, name, address)), axes, untiled)


def _storage(shape: Shape, dtype: Any, space: Space, name: str | None, address: Any) -> NkiTensor:
    try:
        return NkiTensor(shape, dtype, space, name, address)
    except KernelError as error:
        raise KernelAssertionError(error.finding) from None
