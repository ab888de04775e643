"""One core's convolution, as a sum over the taps of the kernel: of matrix products, or of scaled windows.

`x` is [channels, images, *spatial] and the result likewise. The images count as an axis with a single tap.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import kernellang.isa as nisa
import kernellang.language as nl
from stdlib_kernels.arguments import Tensor
from stdlib_kernels.output import Output
from stdlib_kernels.phases import by_phases, has_few_phases, phased_weights, space_to_depth
from stdlib_kernels.tiling import PARTITIONS, WIDTH, ceil_div, is_spatial, length, tiles
from stdlib_kernels.transfers import load
from stdlib_kernels.views import move_axis
from stdlib_kernels.window_geometry import SPATIAL_BAND, Axis
from stdlib_kernels.windows import Ranges, Sweep, Window, cover, largest_box

_RESIDENT_BYTES = 64 * 1024
"""Weights that take no more of a partition than this are loaded once for all pixels."""
_SHORT_STRIDE = 8
_MOVING_WIDTH = nl.tile_size.gemm_moving_fmax


class Ending(NamedTuple):
    """The bias of all output channels, and the activation."""

    bias: Tensor | None
    activation: Any


class _Target:
    """At most 128 output channels: where their sums start, and how they end in the result."""

    def __init__(self, result: Output, channels: slice, ending: Ending, sweep: Sweep) -> None:
        self._result, self._activation, self._sweep = result[channels], ending.activation or nl.copy, sweep
        self._bias = None if ending.bias is None else load(ending.bias[channels], nl.float32, columns=0)

    def start(self, block: Ranges, buffer: Any, is_filled: bool) -> Tensor:
        """A tile for the sums. Filled, it holds the bias, which then needs no addition of its own."""
        sums = nl.ndarray((self._result.shape[0], self._sweep.columns(block)), nl.float32, buffer)
        if is_filled:
            sums[...] = 0.0 if self._bias is None else self._bias.broadcast(1, sums.shape[1])
        return sums

    def finish(self, block: Ranges, sums: Tensor, was_filled: bool) -> None:
        # With no epilogue, the instruction that applies the activation also rounds to the result's type.
        tile = nl.ndarray(sums.shape, nl.float32 if self._result.epilogue else self._result.tensor.dtype)
        nisa.activation(tile, self._activation, sums, bias=None if was_filled else self._bias)
        self._sweep.store(self._result, block, tile)


def multiply(
    result: Output, channels: slice, x: Tensor, w: Tensor, axes: Sequence[Axis], ending: Ending, dtype: nl.DType
) -> None:
    """Those channels of the result. `w` is [inputs, *taps, outputs], and each tap is a product over the inputs."""
    phased, spatial = has_few_phases(w, axes), is_spatial()
    itemsize = dtype.itemsize + x.dtype.itemsize * (spatial and x.dtype != dtype)
    sweep = Sweep([*map(by_phases, axes)] if phased else axes, WIDTH if spatial else _MOVING_WIDTH, itemsize)
    parts = [space_to_depth(x, axes)] if phased else [x[inputs] for inputs in tiles(len(x), PARTITIONS)]
    depth = SPATIAL_BAND if phased else 0
    steps = [
        (number, box, _bundles(box, depth or len(part), w.shape[-1]))
        for (number, part), box in itertools.product(enumerate(parts), sweep.tap_boxes)
    ]
    products = sum(
        1 if _stacks(depth or len(parts[number])) else math.prod(map(len, taps))
        for number, _, each in steps
        for taps in each
    )
    shares_windows = spatial and len(steps) == 1 and any(axis.taps > axis.stride for axis in axes)
    regions = sweep.regions() if shares_windows else [(block, [block]) for block in sweep.blocks]

    @functools.lru_cache(maxsize=1)
    def window_of(number: int, region: Ranges, box: Ranges) -> Window:
        return sweep.load(parts[number], region, box, 0.0, dtype, depth)

    filled = not steps  # no tap may reach a phase of a transposed convolution
    # A NeuronCore leaves half of PSUM to the next block, so that its products need not wait for this one's stores.
    banks = nl.tile_size.psum_num_banks // (1 if spatial else 2)
    for slab in tiles(w.shape[-1], PARTITIONS * (banks // ceil_div(sweep.width, nl.tile_size.psum_fmax))):
        source = phased_weights(w[..., slab], axes) if phased else w[..., slab]
        weights_of: Callable[[int, Ranges], list[Tensor]] = functools.partial(_weights, source, dtype)
        if products * length(slab) * dtype.itemsize <= _RESIDENT_BYTES:
            weights_of = functools.cache(weights_of)
        spans = tiles(slice(channels.start + slab.start, channels.start + slab.stop), PARTITIONS)
        targets = [_Target(result, span, ending, sweep) for span in spans]
        for region, block in ((region, block) for region, blocks in regions for block in blocks):
            sums = [target.start(block, nl.psum, filled) for target in targets]
            for number, box, taps in ((number, box, taps) for number, box, bundles in steps for taps in bundles):
                window = window_of(number, region, box)
                for weights, pixels in zip(weights_of(number, taps), _pixels(window, block, taps), strict=True):
                    for total, outputs in zip(sums, tiles(length(slab), PARTITIONS), strict=True):
                        nisa.nc_matmul(total, weights[:, outputs], pixels)
            for target, total in zip(targets, sums, strict=True):
                target.finish(block, total, filled)


def scale_and_add(result: Output, channels: slice, x: Tensor, w: Tensor, axes: Sequence[Axis], ending: Ending) -> None:
    """A depthwise convolution contracts nothing: each tap scales the window by a column of `w` [channels, *taps]."""
    sweep = Sweep(axes, WIDTH, x.dtype.itemsize)
    target = _Target(result, channels, ending, sweep)

    def load_weights(box: Ranges) -> Tensor:
        return load(w[(slice(None), *_slices(box))], nl.float32, columns=len(box))

    weights_of = functools.cache(load_weights) if len(sweep.tap_boxes) == 1 else load_weights
    for block in sweep.blocks:
        total = target.start(block, nl.sbuf, is_filled=True)
        for box in sweep.tap_boxes:
            window, weights = sweep.load(x, block, box, 0.0, x.dtype), weights_of(box)
            for number, tap in enumerate(_each(box)):
                shifted = window.under(block, tap)
                nisa.scalar_tensor_tensor(total, shifted, nl.multiply, weights[:, number], nl.add, total)
        target.finish(block, total, was_filled=True)


def _stacks(channels: int) -> bool:
    """Whether several taps go into one product, one below the other. That takes a copy, but fills the partitions."""
    return channels <= (PARTITIONS // 2 if is_spatial() else PARTITIONS // 8)


def _bundles(box: Ranges, channels: int, outputs: int) -> list[Ranges]:
    """The taps in bundles whose weights are one tile."""
    most = PARTITIONS // channels if _stacks(channels) else WIDTH // min(outputs, _MOVING_WIDTH)
    return cover(box, largest_box([len(taps) for taps in box], lambda bundle: math.prod(bundle) <= most))


def _pixels(window: Window, block: Ranges, taps: Ranges) -> Iterable[Tensor]:
    """The moving operands of a bundle: the channels under each tap, by the outputs."""
    views, dtype = [window.under(block, tap) for tap in _each(taps)], window.tile.dtype
    if not _stacks(len(window.tile)) or len(views) == 1:
        return (_stack([view], dtype) for view in views) if is_spatial() else views
    if is_spatial():  # tap by tap, which keeps a channel in its PE
        return [_stack(views, dtype)]
    # One DMA stacks them channel by channel. It moves whole rows, and leaves a short stride to the tensor engine.
    view, depth = window.under(block, taps), len(window.tile) * len(views)
    *outer, (stride, count) = view.get_pattern()
    step = stride if len(block[-1]) > 1 and stride <= _SHORT_STRIDE else 1
    rows = view.ap([*outer, [stride // step, (count - 1) * step + 1]])
    stacked = nl.ndarray((depth, rows.size // depth), dtype)
    nisa.dma_copy(stacked, rows)
    return [stacked if step == 1 else stacked.reshape((depth, -1, rows.shape[-1]))[:, :, ::step]]


def _weights(w: Tensor, dtype: nl.DType, part: int, taps: Ranges) -> list[Tensor]:
    """The stationary operands that match `_pixels`."""
    if nl.is_sbuf(w.buffer):
        return [_stack([w[(slice(None), *_slices(tap))] for tap in _each(taps)], dtype)]
    block = w[(tiles(len(w), PARTITIONS)[part], *_slices(taps))]
    if _stacks(len(block)):
        return [load(move_axis(block, 0, -2) if is_spatial() else block, dtype)]
    tile = load(block, dtype, columns=block.ndim - 1)
    return [tile[:, span] for span in tiles(tile.shape[1], w.shape[-1])]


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
