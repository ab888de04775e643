"""One core's convolution, as a sum over the taps of the kernel: of matrix products, or of scaled windows.

`x` is [channels, images, *spatial] and the result likewise. The images count as an axis with a single tap.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import kernellang.isa as nisa
import kernellang.language as nl
from stdlib_kernels.arguments import Tensor
from stdlib_kernels.functions import activate
from stdlib_kernels.output import Output
from stdlib_kernels.tap_operands import MOVING_WIDTH, Operands, as_slices, single_taps
from stdlib_kernels.tiling import PARTITIONS, WIDTH, ceil_div, is_spatial, length, tiles
from stdlib_kernels.transfers import load
from stdlib_kernels.window_geometry import Axis
from stdlib_kernels.windows import Ranges, Sweep

_WORTH_TURNING = 16
"""From this many products in a sum, a stationary operand of few pixels saves more than turning the result costs."""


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
        dtype = nl.float32 if self._result.epilogue else self._result.tensor.dtype
        tile = activate(self._activation, sums, dtype, None if was_filled else self._bias)
        self._sweep.store(self._result, block, tile)


def multiply(
    result: Output, channels: slice, x: Tensor, w: Tensor, axes: Sequence[Axis], ending: Ending, dtype: nl.DType
) -> None:
    """Those channels of the result. `w` is [inputs, *taps, outputs], and each tap is a product over the inputs."""
    operands = Operands(x, w, axes, dtype)
    sweep, filled = operands.sweep, not operands.products  # no tap may reach a phase of a transposed convolution
    turns = is_spatial() and sweep.width <= PARTITIONS and operands.products >= _WORTH_TURNING
    # A NeuronCore leaves half of PSUM to the next block, so that its products need not wait for this one's stores.
    banks = nl.tile_size.psum_num_banks // (1 if is_spatial() else 2)
    for slab in tiles(w.shape[-1], PARTITIONS * (banks // ceil_div(sweep.width, nl.tile_size.psum_fmax))):
        spans = tiles(length(slab), PARTITIONS)
        targets = [
            _Target(result, nl.ds(channels.start + slab.start + at.start, length(at)), ending, sweep) for at in spans
        ]
        for block, pairs in operands.of_each_block(slab):
            if turns and length(slab) >= MOVING_WIDTH:
                sums = _with_pixels_stationary(pairs, sweep.columns(block), length(slab))
            else:
                sums = [target.start(block, nl.psum, filled) for target in targets]
                for weights, pixels in pairs:
                    for total, span in zip(sums, spans, strict=True):
                        nisa.nc_matmul(total, weights[:, span], pixels)
            for target, total in zip(targets, sums, strict=True):
                target.finish(block, total, filled)


def _with_pixels_stationary(operands: Iterable[tuple[Tensor, Tensor]], columns: int, outputs: int) -> list[Tensor]:
    """The spatial chip's time goes with the stationary operand, so few pixels take that part, and are turned back."""
    turned = nl.ndarray((columns, outputs), nl.float32, nl.psum)
    for weights, pixels in operands:
        nisa.nc_matmul(turned, pixels, weights)
    turned, sums = nl.copy(turned), []
    for span in tiles(outputs, PARTITIONS):
        sums.append(nl.ndarray((length(span), columns), nl.float32))
        # The chip changes a layout at the smallest copy. In halves, that is here and not in each later window.
        for half in tiles(length(span), PARTITIONS // 2):
            nisa.dma_transpose(sums[-1][half], turned[:, span][:, half])
    return sums


def scale_and_add(result: Output, channels: slice, x: Tensor, w: Tensor, axes: Sequence[Axis], ending: Ending) -> None:
    """A depthwise convolution contracts nothing: each tap scales the window by a column of `w` [channels, *taps]."""
    sweep = Sweep(axes, WIDTH, x.dtype.itemsize)
    target = _Target(result, channels, ending, sweep)

    def load_weights(box: Ranges) -> Tensor:
        return load(w[(slice(None), *as_slices(box))], nl.float32, columns=len(box))

    weights_of = functools.cache(load_weights) if len(sweep.tap_boxes) == 1 else load_weights
    for block in sweep.blocks:
        total = target.start(block, nl.sbuf, is_filled=True)
        for box in sweep.tap_boxes:
            window, weights = sweep.load(x, block, box, 0.0, x.dtype), weights_of(box)
            for number, tap in enumerate(single_taps(box)):
                shifted = window.under(block, tap)
                nisa.scalar_tensor_tensor(total, shifted, nl.multiply, weights[:, number], nl.add, total)
        target.finish(block, total, was_filled=True)
