"""Random legal kernels: row tiles with a ragged edge, dealt to the cores, through a chain of random instructions.

Every step's result is an output. A step that IEEE arithmetic fixes to the last bit may feed later steps. One whose
last bits are the target's choice (a sum, a transcendental) works on clamped values and feeds nothing, so that a
harmless difference cannot grow into a large one.
"""

from dataclasses import dataclass

import ml_dtypes
import numpy as np
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import kernellang as kl
import kernellang.isa as nisa
import kernellang.language as nl

FLOATS = (nl.float32, nl.bfloat16, nl.float16, nl.float8_e4m3, nl.float8_e4m3fn, nl.float8_e5m2)
INTEGERS = (nl.int32, nl.uint32, nl.int16, nl.uint16, nl.int8, nl.uint8)
CLAMP = 4.0


def reversed_view(tile):
    rows, columns = tile.shape
    return tile.ap([[columns, rows], [-1, columns]], offset=columns - 1)


def through_stride(tile):
    wide = nl.zeros((tile.shape[0], 3 * tile.shape[1]), tile.dtype)
    nisa.tensor_copy(wide[:, 1::3], tile)
    return wide[:, 1::3]


def sliding_view(tile):
    rows, columns = tile.shape
    return tile.ap([[columns, rows], [1, 2], [1, columns // 2]])


VIEWS = {
    "whole": lambda tile: tile,
    "reversed": reversed_view,
    "strided": through_stride,
    "sliding": sliding_view,
    "permuted": lambda tile: tile.reshape_dim(1, (2, -1)).permute((0, 2, 1)),
    "broadcast": lambda tile: tile[:, 1:2].broadcast(1, tile.shape[1]),
}


def column(tile):
    return nl.copy(tile[:, 0:1], nl.float32)


def clamped(view, dtype=nl.float32):
    tile = nl.ndarray((view.shape[0], view.size // view.shape[0]), dtype)
    nisa.tensor_scalar(tile, view, nl.maximum, -CLAMP, op1=nl.minimum, operand1=CLAMP)
    return tile


def patch(dst, left, right, choice):
    nisa.tensor_copy(dst, left)
    nisa.tensor_copy(dst[:, choice % 2 :: 2], right[:, : dst.shape[1] // 2])


def slide(dst, left, right, choice):
    """Moves a tile's own elements along it."""
    nisa.tensor_copy(dst, left)
    nisa.tensor_copy(dst[:, 1:], nl.copy((dst[:, :-1], reversed_view(dst)[:, 1:])[choice % 2]))


def predicated(dst, left, right, choice):
    nisa.tensor_copy(dst, left)
    nisa.tensor_copy_predicated(dst, nl.copy(right, dst.dtype), nl.greater(right, 0.0, nl.uint8), bool(choice % 2))


def on_tensor_engine(tile):
    """It writes a byte into each 16 bits."""
    step = 2 if tile.dtype.itemsize == 1 else 1
    turned = nl.ndarray((tile.size // len(tile), step * len(tile)), tile.dtype, buffer=nl.psum)[:, ::step]
    nisa.nc_transpose(turned, tile)
    return nl.copy(turned)


def there_and_back(dst, left, right, choice):
    turned = reversed_view(on_tensor_engine(left))
    if left.dtype.itemsize == 1:  # DMA transposes no bytes
        back = on_tensor_engine(turned)
    else:
        nisa.dma_transpose(back := nl.ndarray(dst.shape, left.dtype), turned)
    nisa.tensor_copy(dst, back)


def gather(dst, left, right, choice):
    indices = nl.ndarray(dst.shape, nl.uint32)
    nisa.tensor_scalar(indices, right, nl.abs, None, op1=nl.minimum, operand1=dst.shape[1] - 1)
    nisa.tensor_copy(dst, nl.gather_flattened(left, indices))


def bits(dst, left, right, choice):
    words = nl.ndarray(dst.shape, nl.uint32)
    nisa.tensor_tensor(
        words, nl.copy(left, nl.int32), nl.copy(right, nl.uint32), (nl.multiply, nl.bitwise_xor)[choice % 2]
    )
    nisa.tensor_copy(dst, nl.right_shift(words, choice % 20).view(nl.int16)[:, choice % 2 :: 2])


def row_peak(dst, left, right, choice):
    peak = nl.ndarray((dst.shape[0], 1), nl.float32)
    nisa.tensor_reduce(peak, (nl.maximum, nl.minimum)[choice % 2], left, tuple(range(1, left.ndim)))
    nisa.tensor_scalar(dst, right, nl.subtract, peak)


def pick(choice, *options):
    return options[choice % len(options)]


OPERATORS = (nl.add, nl.subtract, nl.multiply, nl.maximum, nl.minimum, nl.less, nl.equal, nl.logical_or)
EXACT = {
    "copy": lambda dst, left, right, choice: nisa.tensor_copy(dst, left),
    "dma": lambda dst, left, right, choice: nisa.dma_copy(dst, left),
    "tensor": lambda dst, left, right, choice: nisa.tensor_tensor(dst, left, right, pick(choice, *OPERATORS)),
    "column": lambda dst, left, right, choice: nisa.tensor_scalar(dst, left, pick(choice, *OPERATORS), column(right)),
    "number": lambda dst, left, right, choice: nisa.tensor_scalar(
        dst, left, pick(choice, *OPERATORS), choice / 8, True
    ),
    "mask": lambda dst, left, right, choice: nisa.affine_select(
        dst, [[-1, dst.shape[1]]], 1, left, 3.0, nl.less, choice % 5
    ),
    "running": lambda dst, left, right, choice: nisa.tensor_tensor_scan(dst, left, right, 0.0, nl.maximum, nl.minimum),
    "patch": patch,
    "slide": slide,
    "predicated": predicated,
    "transpose": there_and_back,
    "gather": gather,
    "bits": bits,
    "peak": row_peak,
}


def product(dst, left, right, choice):
    dtype = pick(choice, nl.float32, nl.bfloat16, nl.float16)
    square, total = (nl.ndarray(shape, nl.float32, buffer=nl.psum) for shape in ((dst.shape[0],) * 2, dst.shape))
    turned = nl.copy(nl.transpose(clamped(left, dtype)))
    nisa.nc_matmul(square, turned, turned)
    for _ in range(2):
        nisa.nc_matmul(total, nl.copy(square), clamped(right))
    nisa.tensor_scalar(dst, total, nl.multiply, 1 / dst.size)


def normalise(dst, left, right, choice):
    powers, total = nl.ndarray(dst.shape, nl.float32), nl.ndarray((dst.shape[0], 1), nl.float32)
    nisa.activation_reduce(powers, nl.exp, clamped(left), nl.add, total, bias=column(clamped(right)))
    nisa.tensor_scalar(dst, powers, nl.multiply, nl.reciprocal(total))


def activate(dst, left, right, choice):
    function = pick(choice, nl.tanh, nl.sigmoid, nl.gelu, nl.silu, nl.erf, nl.softplus, nl.sin, nl.gelu_apprx_tanh)
    nisa.activation(dst, function, clamped(left), scale=0.75)


def decay(dst, left, right, choice):
    nisa.tensor_tensor_scan(dst, nl.multiply(clamped(left), 0.125), clamped(right), 1.0, nl.multiply, nl.add)


CLOSE = {"matmul": product, "normalise": normalise, "activate": activate, "decay": decay}


@dataclass(frozen=True)
class Step:
    name: str
    dtype: str
    view: str
    left: int
    right: int
    choice: int

    @property
    def exact(self):
        return self.name in EXACT


@dataclass(frozen=True)
class Case:
    cores: int
    rows: int
    height: int
    columns: int
    dtypes: tuple
    steps: tuple
    seed: int
    extremes: bool

    def inputs(self):
        """The first is [rows, columns]. The second is its transpose's shape, and is loaded through a permuted view."""
        generator = np.random.default_rng(self.seed)
        first, second = (values(generator, (self.rows, self.columns), dtype, self.extremes) for dtype in self.dtypes)
        return first, np.ascontiguousarray(second.T)

    def kernel(self):
        def body(first, second):
            outputs = [nl.ndarray(first.shape, step.dtype, buffer=nl.shared_hbm) for step in self.steps]
            for start in range(self.height * nl.program_id(0), self.rows, self.height * self.cores):
                rows = slice(start, min(start + self.height, self.rows))
                tiles = [nl.load(first[rows]), nl.load(second.permute((1, 0))[rows])]
                for step, output in zip(self.steps, outputs, strict=True):
                    dst = nl.ndarray(tiles[0].shape, step.dtype)
                    left, right = VIEWS[step.view](tiles[step.left % len(tiles)]), tiles[step.right % len(tiles)]
                    (EXACT | CLOSE)[step.name](dst, left, right, step.choice)
                    nl.store(output[rows], dst)
                    tiles += [dst] * step.exact
            return outputs

        return kl.jit(body)[self.cores]

    def check(self, kernel, target, atol=0.0):
        """Against the JAX lowering: exact steps to within `atol`, and the others by `kl.compare`."""
        inputs = self.inputs()
        with kl.target("jax"):
            references = kernel(*inputs)
        with target:
            results = kernel(*inputs)
        for step, ours, theirs in zip(self.steps, results, references, strict=True):
            assert ours.dtype == theirs.dtype
            if step.exact:
                assert_allclose(ours.astype(np.float64), theirs.astype(np.float64), 0, atol, err_msg=str(step))
        if not all(step.exact for step in self.steps):
            comparison = kl.compare(kernel, *inputs, target=target)
            for step, row in zip(self.steps, comparison.rows, strict=True):
                assert step.exact or row.mismatch is None, f"{step}\n{comparison}"


def values(generator, shape, dtype, extremes):
    """Ordinary values and, with `extremes`, the ends of the type's range among them."""
    ordinary = generator.standard_normal(shape) * 3
    if dtype.kind == "int":
        info = np.iinfo(dtype.numpy)
        ordinary, special = np.clip(np.round(ordinary * 4), info.min, info.max), [info.min, info.max, info.max - 1]
    else:
        info = ml_dtypes.finfo(dtype.numpy)
        special = [float(info.max), -float(info.max), float(info.max) / 2, 0.0, np.inf, -np.inf, np.nan]
        if info.smallest_normal > 1e-30:  # XLA flushes those of float32 and bfloat16
            special += [float(info.smallest_subnormal) * factor for factor in (1, -1, 3)]
    chosen = np.where(generator.random(shape) < 0.15 * extremes, generator.choice(special, shape), ordinary)
    return chosen.astype(dtype.numpy)


@st.composite
def steps(draw, dtypes):
    name = draw(st.sampled_from([*EXACT, *CLOSE]))
    dtype = draw(st.sampled_from(dtypes)) if name in EXACT else nl.float32
    numbers = [draw(st.integers(0, 63)) for _ in range(3)]
    return Step(name, dtype, draw(st.sampled_from(list(VIEWS))), *numbers)


def cases(dtypes=FLOATS + INTEGERS, max_cores=2, extremes=True):
    return st.builds(
        Case,
        cores=st.integers(1, max_cores),
        rows=st.integers(1, 150),
        height=st.sampled_from([128, 32, 16, 7]),
        columns=st.integers(1, 10).map(lambda half: 2 * half),
        dtypes=st.tuples(st.sampled_from(dtypes), st.sampled_from(dtypes)),
        steps=st.lists(steps(dtypes), min_size=2, max_size=6).map(tuple),
        seed=st.integers(0, 2**16),
        extremes=st.just(extremes),
    )
