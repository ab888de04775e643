"""Running sums."""

from __future__ import annotations

import kernellang as kl
import kernellang.isa as nisa
import kernellang.language as nl
from stdlib_kernels.arguments import Tensor, as_axis, check_tensors
from stdlib_kernels.blocks import my_rows
from stdlib_kernels.output import result_tensor
from stdlib_kernels.overlap import reads_first
from stdlib_kernels.tiling import WIDTH, has_one_stream, tiles
from stdlib_kernels.transfers import load, store
from stdlib_kernels.views import move_axis


@kl.jit
@reads_first()
def cumsum(x: Tensor, axis: int = -1, out: Tensor | None = None) -> Tensor:
    """As `np.cumsum` along one axis. Integers sum exactly, and wrap at 32 bits."""
    check_tensors(x=x)
    axis = as_axis(axis, x.ndim)
    work = nl.float32 if x.dtype.kind == "float" else nl.uint32 if x.dtype.startswith("uint") else nl.int32
    out = result_tensor(out, x.shape, x.dtype if x.dtype.kind == "float" else work)
    for rows, target in my_rows(move_axis(x, axis), move_axis(out, axis)):
        carry = None
        for span in tiles(x.shape[axis], WIDTH):
            carry = _sum_piece(target[..., span], rows[..., span], work, carry)
    return out


@kl.function
def _sum_piece(target: Tensor, piece: Tensor, work: nl.DType, carry: Tensor | None) -> Tensor:
    """Gives the last column. The scan instruction is in float32, and on the spatial chip takes a column at a time."""
    sums = (_scan if work == nl.float32 and not has_one_stream() else _scan_by_doubling)(load(piece, work), carry)
    store(target, sums)
    return sums[:, -1:]


def _scan(tile: Tensor, carry: Tensor | None) -> Tensor:
    sums, zeros = nl.empty_like(tile), nl.zeros((tile.shape[0], 1), nl.float32).broadcast(1, tile.shape[1])
    nisa.tensor_tensor_scan(sums, tile, zeros, 0.0 if carry is None else carry, nl.add, nl.add)
    return sums


def _scan_by_doubling(tile: Tensor, carry: Tensor | None) -> Tensor:
    """After the pass with a shift of s, each element holds the sum of the 2s that end at it."""
    width, shift = tile.shape[1], 1
    while shift < width:
        nisa.tensor_copy(tile[:, shift:], nl.add(tile[:, shift:], tile[:, : width - shift]))
        shift *= 2
    return tile if carry is None else nl.add(tile, carry.broadcast(1, width))
