"""One core's convolution, as a sum over the taps of the kernel: of matrix products, or of scaled windows.

`x` is [channels, images, *spatial] and the result likewise. The images count as an axis with a single tap.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence

import kernellang.isa as nisa
import kernellang.language as nl
from stdlib_kernels.arguments import Tensor, TileFunction
from stdlib_kernels.output import Output
from stdlib_kernels.phases import by_phases, has_few_phases, phased_weights, space_to_depth
from stdlib_kernels.tiling import PARTITIONS, WIDTH, ceil_div, is_spatial, length, tiles
from stdlib_kernels.transfers import load
from stdlib_kernels.views import move_axis
from stdlib_kernels.window_geometry import SPATIAL_BAND, Axis
from stdlib_kernels.windows import Ranges, Sweep, Window, cover, largest_box

Finisher = Callable[[slice], TileFunction]
"""For some output channels, the function that turns their sums into results."""

_RESIDENT_BYTES = 64 * 1024
"""Weights that take no more of a partition than this are loaded once for all pixels."""
_MOVING_WIDTH = nl.tile_size.gemm_moving_fmax


def multiply(
    result: Output, channels: slice, x: Tensor, w: Tensor, axes: Sequence[Axis], finish: Finisher, dtype: nl.DType
) -> None:
    """Those channels of the result. `w` is [inputs, *taps, outputs], and each tap is a product over the inputs."""
    phased, spatial = has_few_phases(w, axes), is_spatial()
    itemsize = dtype.itemsize + x.dtype.itemsize * (spatial and x.dtype != dtype)
    sweep = Sweep([*map(by_phases, axes)] if phased else axes, WIDTH if spatial else _MOVING_WIDTH, itemsize)
    parts = [space_to_depth(x, axes)] if phased else [x[inputs] for inputs in tiles(len(x), PARTITIONS)]
    depth = SPATIAL_BAND if phased else 0
    steps = [
        (number, box, _bundles(box, depth or len(part)))
        for (number, part), box in itertools.product(enumerate(parts), sweep.tap_boxes)
    ]
    shares_windows = spatial and len(steps) == 1 and any(axis.taps > axis.stride for axis in axes)
    regions = sweep.regions() if shares_windows else [(block, [block]) for block in sweep.blocks]

    @functools.lru_cache(maxsize=1)
    def window_of(number: int, region: Ranges, box: Ranges) -> Window:
        return sweep.load(parts[number], region, box, 0.0, dtype, depth)

    # A NeuronCore leaves half of PSUM to the next block, so that its products need not wait for this one's stores.
    banks = nl.tile_size.psum_num_banks // (1 if spatial else 2)
    for slab in tiles(w.shape[-1], PARTITIONS * (banks // ceil_div(sweep.width, nl.tile_size.psum_fmax))):
        source = phased_weights(w[..., slab], axes) if phased else w[..., slab]
        weights_of: Callable[[int, Ranges], Tensor] = functools.partial(_weights, source, dtype)
        if sum(len(bundles) for *_, bundles in steps) * length(slab) * dtype.itemsize <= _RESIDENT_BYTES:
            weights_of = functools.cache(weights_of)
        spans = tiles(slice(channels.start + slab.start, channels.start + slab.stop), PARTITIONS)
        finishers = [finish(span) for span in spans]
        for region, block in ((region, block) for region, blocks in regions for block in blocks):
            allocate = nl.ndarray if steps else nl.zeros  # no tap may reach a phase of a transposed convolution
            sums = [allocate((length(span), sweep.columns(block)), nl.float32, nl.psum) for span in spans]
            for number, box, bundles in steps:
                for taps in bundles:
                    pixels, weights = _pixels(window_of(number, region, box), block, taps), weights_of(number, taps)
                    for total, outputs in zip(sums, tiles(length(slab), PARTITIONS), strict=True):
                        nisa.nc_matmul(total, weights[:, outputs], pixels)
            for span, total, finisher in zip(spans, sums, finishers, strict=True):
                sweep.store(result[span], block, finisher(total))


def scale_and_add(
    result: Output, channels: slice, x: Tensor, w: Tensor, axes: Sequence[Axis], finish: Finisher
) -> None:
    """A depthwise convolution contracts nothing: each tap scales the window by a column of `w` [channels, *taps]."""
    sweep, finisher = Sweep(axes, WIDTH, x.dtype.itemsize), finish(channels)

    def load_weights(box: Ranges) -> Tensor:
        return load(w[(slice(None), *_slices(box))], nl.float32, columns=len(box))

    weights_of = functools.cache(load_weights) if len(sweep.tap_boxes) == 1 else load_weights
    for block in sweep.blocks:
        total = nl.zeros((x.shape[0], sweep.columns(block)), nl.float32)
        for box in sweep.tap_boxes:
            window, weights = sweep.load(x, block, box, 0.0, x.dtype), weights_of(box)
            for number, tap in enumerate(_each(box)):
                shifted = window.under(block, tap)
                nisa.scalar_tensor_tensor(total, shifted, nl.multiply, weights[:, number], nl.add, total)
        sweep.store(result[channels], block, finisher(total))


def _bundles(box: Ranges, channels: int) -> list[Ranges]:
    """The taps in bundles that go into one product, since few channels would leave most of the partitions idle."""
    most = PARTITIONS // channels
    return cover(box, largest_box([len(taps) for taps in box], lambda bundle: math.prod(bundle) <= most))


def _pixels(window: Window, block: Ranges, taps: Ranges) -> Tensor:
    """The moving operand: the channels under each tap, by the outputs.

    One DMA stacks them channel by channel. On the spatial chip they go tap by tap, which keeps a channel in its PE.
    """
    if is_spatial():
        return _stack([window.under(block, tap) for tap in _each(taps)], window.tile.dtype)
    view, depth = window.under(block, taps), len(window.tile) * math.prod(map(len, taps))
    if depth == len(view):
        return view
    stacked = nl.ndarray((depth, view.size // depth), view.dtype)
    nisa.dma_copy(stacked, view)
    return stacked


def _weights(w: Tensor, dtype: nl.DType, part: int, taps: Ranges) -> Tensor:
    """The stationary operand, with its partitions in the order of `_pixels`."""
    if nl.is_sbuf(w.buffer):
        return _stack([w[(slice(None), *_slices(tap))] for tap in _each(taps)], dtype)
    block = w[(tiles(len(w), PARTITIONS)[part], *_slices(taps))]
    return load(move_axis(block, 0, -2) if is_spatial() else block, dtype)


def _stack(views: Sequence[Tensor], dtype: nl.DType) -> Tensor:
    """One below the other."""
    first, height = views[0], len(views[0])
    if len(views) == 1 and first.is_contiguous() and first.dtype == dtype:
        return first
    stacked = nl.ndarray((len(views) * height, first.size // height), dtype)
    for number, view in enumerate(views):
        nisa.dma_copy(stacked[nl.ds(number * height, height)], view)
    return stacked


def _each(box: Ranges) -> list[Ranges]:
    return cover(box, [1] * len(box))


def _slices(box: Ranges) -> list[slice]:
    return [slice(each.start, each.stop) for each in box]
