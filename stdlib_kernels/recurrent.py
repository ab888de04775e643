"""One layer and one direction of an RNN, a GRU or an LSTM. For the other direction, reverse the views of x and y.

The inputs of all steps go through one large matrix product first. In the steps that remain, the state is the
stationary operand, since it is the narrow one, and the recurrent weights stay in SBUF where they fit.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import kernellang as kl
import kernellang.isa as nisa
import kernellang.language as nl
from stdlib_kernels.arguments import Shape, Tensor, as_activation, as_operand_dtype, check_floats, refuse, wider
from stdlib_kernels.functions import activate
from stdlib_kernels.output import result_tensors
from stdlib_kernels.overlap import reads_first
from stdlib_kernels.products import matmul
from stdlib_kernels.tiling import PARTITIONS, length, my_box, tiles, wait_for_cores
from stdlib_kernels.transfers import load, store, transposed_pieces
from stdlib_kernels.views import broadcast

_RESIDENT_BYTES = 128 * 1024


@kl.jit
@reads_first()
def rnn(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None = None,
    h0: Tensor | None = None,
    activation: Any = "tanh",
    operand_dtype: Any = None,
    out: Sequence[Tensor] | None = None,
) -> tuple[Tensor, ...]:
    """`h = activation(x[t] @ w.T + h @ r.T + bias)` over `x` [T, B, I]. Gives every h as [T, B, H], and the last."""
    layer, function = _Layer(1, x, w, r, operand_dtype), as_activation(activation) or nl.copy

    def cell(gate_input: Callable[[int], Tensor], h: Tensor) -> list[Tensor]:
        return [activate(function, layer.gate(0, layer.operand(h), gate_input(0)))]

    return layer.run(cell, bias, {"h0": h0}, out)


@kl.jit
@reads_first()
def gru(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias_w: Tensor | None = None,
    bias_r: Tensor | None = None,
    h0: Tensor | None = None,
    linear_before_reset: bool = True,
    operand_dtype: Any = None,
    out: Sequence[Tensor] | None = None,
) -> tuple[Tensor, ...]:
    """As `torch.nn.GRU`, with the gates r, z, n. Without `linear_before_reset`, the reset gate scales h itself."""
    layer = _Layer(3, x, w, r, operand_dtype)
    _check_shapes(r.shape[:1], bias_r=bias_r)

    @functools.cache
    def bias_of(gate: int, height: int) -> Tensor:
        if bias_r is None:
            return nl.zeros((height, layer.size), nl.float32)
        return load(broadcast(bias_r[nl.ds(gate * layer.size, layer.size)], (height, layer.size)), nl.float32)

    def cell(gate_input: Callable[[int], Tensor], h: Tensor) -> list[Tensor]:
        def recurrent(gate: int, state: Sequence[Tensor]) -> Tensor:
            return layer.gate(gate, state, bias_of(gate, h.shape[0]))

        state = layer.operand(h)
        reset, update = (nl.sigmoid(nl.add(gate_input(gate), recurrent(gate, state))) for gate in range(2))
        if linear_before_reset:
            carried = nl.multiply(reset, recurrent(2, state))
        else:
            carried = recurrent(2, layer.operand(nl.multiply(reset, h)))
        new = nl.tanh(nl.add(gate_input(2), carried))
        return [nl.add(new, nl.multiply(update, nl.subtract(h, new)))]

    return layer.run(cell, bias_w, {"h0": h0}, out)


@kl.jit
@reads_first()
def lstm(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None = None,
    h0: Tensor | None = None,
    c0: Tensor | None = None,
    operand_dtype: Any = None,
    out: Sequence[Tensor] | None = None,
) -> tuple[Tensor, ...]:
    """As `torch.nn.LSTM`, with the gates i, f, g, o and its two biases summed. Gives every h, the last h and c."""
    layer = _Layer(4, x, w, r, operand_dtype)

    def cell(gate_input: Callable[[int], Tensor], h: Tensor, c: Tensor) -> list[Tensor]:
        state, functions = layer.operand(h), (nl.sigmoid, nl.sigmoid, nl.tanh, nl.sigmoid)
        i, f, g, o = (function(layer.gate(gate, state, gate_input(gate))) for gate, function in enumerate(functions))
        c = nl.add(nl.multiply(f, c), nl.multiply(i, g))
        return [nl.multiply(o, nl.tanh(c)), c]

    return layer.run(cell, bias, {"h0": h0, "c0": c0}, out)


class _Layer:
    """What the three cells share. A state is a float32 tile, [batch, H]."""

    def __init__(self, gates: int, x: Tensor, w: Tensor, r: Tensor, operand_dtype: Any) -> None:
        check_floats(x=x, w=w, r=r)
        if x.ndim != 3:
            refuse(f"x has shape {x.shape}", "it is [steps, batch, inputs]")
        self.size, self._x, self._w, self._r = r.shape[-1], x, w, r
        _check_shapes((gates * self.size, self.size), r=r)
        _check_shapes((gates * self.size, x.shape[2]), w=w)
        self._result_dtype = wider(x.dtype, wider(w.dtype, r.dtype))
        self._dtype = as_operand_dtype(operand_dtype, self._result_dtype)
        fit = len(tiles(self.size, PARTITIONS)) * r.shape[0] * self._dtype.itemsize <= _RESIDENT_BYTES
        self._weights: Callable[..., Tensor] = functools.cache(self._load_weights) if fit else self._load_weights

    def operand(self, h: Tensor) -> list[Tensor]:
        return transposed_pieces(h if h.dtype == self._dtype else nl.copy(h, self._dtype))

    def gate(self, gate: int, state: Sequence[Tensor], addend: Tensor) -> Tensor:
        """`addend + h @ r[gate].T`, where `state` is `operand(h)`."""
        result = nl.ndarray(addend.shape, nl.float32)
        for span in tiles(self.size, nl.tile_size.gemm_moving_fmax):
            sums = nl.ndarray((addend.shape[0], length(span)), nl.float32, nl.psum)
            for number, piece in enumerate(state):
                weights = self._weights(gate * self.size + span.start, length(span), number * PARTITIONS, len(piece))
                nisa.nc_matmul(sums, piece, weights)
            nisa.tensor_tensor(result[:, span], sums, addend[:, span], nl.add)
        return result

    def run(
        self, cell: Callable[..., list[Tensor]], bias: Tensor | None, initial: dict[str, Tensor | None], out: Any
    ) -> tuple[Tensor, ...]:
        """`cell(gate_input, *states)` gives the next states, h first. The cores divide the batch."""
        steps, batch, _ = self._x.shape
        _check_shapes(self._r.shape[:1], bias=bias)
        _check_shapes((batch, self.size), **initial)
        shapes = [(steps, batch, self.size), *[(batch, self.size)] * len(initial)]
        y, *finals = results = result_tensors(out, *((shape, self._result_dtype) for shape in shapes))
        inputs = nl.ndarray((steps, batch, self._r.shape[0]), nl.float32, nl.shared_hbm)
        matmul(self._x, self._w, bias, transpose_b=True, operand_dtype=self._dtype, out=inputs)
        wait_for_cores(inputs)
        mine = my_box((batch,))
        for rows in tiles(mine[0], PARTITIONS) if mine else ():
            shape = (length(rows), self.size)
            states = [nl.zeros(shape, nl.float32) if x is None else load(x[rows], nl.float32) for x in initial.values()]
            for step in range(steps):
                states = cell(functools.partial(self._load_input, inputs[step, rows]), *states)
                store(y[step, rows], states[0])
            for final, state in zip(finals, states, strict=True):
                store(final[rows], state)
        return results

    def _load_weights(self, output: int, outputs: int, first: int, depth: int) -> Tensor:
        return load(self._r[nl.ds(output, outputs), nl.ds(first, depth)].permute((1, 0)), self._dtype)

    def _load_input(self, inputs: Tensor, gate: int) -> Tensor:
        return load(inputs[:, nl.ds(gate * self.size, self.size)])


def _check_shapes(shape: Shape, **tensors: Tensor | None) -> None:
    for name, tensor in tensors.items():
        if tensor is not None:
            check_floats(**{name: tensor})
            if tensor.shape != shape:
                advice = (
                    "w is [gates * H, inputs], r is [gates * H, H], a bias is [gates * H] and a state is [batch, H]"
                )
                refuse(f"{name} has shape {tensor.shape}, and must have shape {shape}", advice)
