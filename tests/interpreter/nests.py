"""Random kernels of loops and `kl.function` helpers, in which tiles and tensors pass from call to call."""

from dataclasses import dataclass

import numpy as np
from hypothesis import strategies as st

import kernellang as kl
import kernellang.isa as nisa
import kernellang.language as nl
from tests.tiles import into, stored

SIZE, BLOCKS = 64, 4
SQUARE = (SIZE, SIZE)


def product(left, right):
    return nl.multiply(nl.matmul(left, right, transpose_x=True), 1 / SIZE, left.dtype)


def half_written(tile):
    new = nl.ndarray(SQUARE, tile.dtype)
    nisa.tensor_copy(new[:, :32], tile[:, 32:])
    return new


def through_hbm(tile):
    tensor = nl.ndarray(SQUARE, tile.dtype, buffer=nl.private_hbm)
    nl.store(tensor, tile)
    return nl.load(tensor.permute((1, 0)))


def punned(tile):
    new = nl.copy(tile)
    bits = new.view(nl.uint8)[:, ::4]
    nisa.tensor_scalar(bits, bits, nl.bitwise_and, 0xF0)
    return new


def gathered(table, rows):
    return nl.load(table.ap([[SIZE, SIZE], [1, SIZE]], vector_offset=rows))


def changed(tile, instruction, *args):
    instruction(*args)
    return tile


# Each takes the running tile, a tile of integers, a block of the input and of the output, and the pass's number.
ACTIONS = {
    "load": lambda tile, rows, x, out, at: nl.add(tile, nl.load(x)),
    "store": lambda tile, rows, x, out, at: changed(tile, nl.store, out, tile),
    "reload": lambda tile, rows, x, out, at: product(nl.load(out), tile),
    "multiply": lambda tile, rows, x, out, at: product(nl.load(x), tile),
    "square": lambda tile, rows, x, out, at: nl.add(tile, product(nl.load(x), nl.load(x))),
    "turn": lambda tile, rows, x, out, at: nl.copy(nl.transpose(tile)),
    "in place": lambda tile, rows, x, out, at: changed(tile, nisa.tensor_scalar, tile, tile, nl.multiply, 0.7),
    "column": lambda tile, rows, x, out, at: changed(tile, nisa.tensor_copy, tile[:, at : at + 1], tile[:, 40:41]),
    "unwritten": lambda tile, rows, x, out, at: half_written(tile),
    "select": lambda tile, rows, x, out, at: nl.where(nl.greater(nl.load(x), -2.0, nl.uint8), tile, half_written(tile)),
    "hbm": lambda tile, rows, x, out, at: through_hbm(tile),
    "pun": lambda tile, rows, x, out, at: punned(tile),
    "iota": lambda tile, rows, x, out, at: nl.add(tile, into(SQUARE, tile.dtype, nisa.iota, [[1, SIZE]], 70 * at)),
    "gather": lambda tile, rows, x, out, at: nl.add(tile, gathered(x, rows)),
    "scatter": lambda tile, rows, x, out, at: changed(
        tile, nl.store, out.ap([[SIZE, SIZE], [1, SIZE]], vector_offset=rows), tile
    ),
    "count": lambda tile, rows, x, out, at: changed(tile, nisa.tensor_scalar, rows, rows, nl.add, 1),
    "grow": lambda tile, rows, x, out, at: changed(tile, nisa.tensor_scalar, rows, rows, nl.multiply, 301),
    "sine": lambda tile, rows, x, out, at: into(SQUARE, tile.dtype, nisa.activation, nl.sin, tile),
}


def run(items, tile, rows, x, out, block, at):
    """An item is an action, or (how, passes, items): a plain loop, or one whose body is a helper."""
    for item in items:
        if isinstance(item, str):
            tile = ACTIONS[item](tile, rows, x[block], out[block], at)
            continue
        how, passes, inner = item
        for number in range(passes):
            moved = number % x.shape[0] if how.startswith("moving") else block
            if how.endswith("calls"):
                tile = helper(inner, tile, rows, x[moved : moved + 1], out[moved : moved + 1])
            else:
                tile = run(inner, tile, rows, x, out, moved, number)
    return tile


@kl.function
def helper(items, tile, rows, x, out):
    return run(items, tile, rows, x, out, 0, 1)


@dataclass(frozen=True)
class Nest:
    items: tuple
    dtype: str
    cores: int
    shared: bool
    seed: int

    def inputs(self):
        generator = np.random.default_rng(self.seed)
        x = generator.standard_normal((self.cores, BLOCKS, *SQUARE)) / 2
        rows = [generator.permutation(SIZE) if self.seed % 2 else generator.integers(0, 60, SIZE) for _ in x]
        return x.astype(self.dtype.numpy), np.array(rows, np.int32)[..., None]

    def trace(self):
        def kernel(x, rows):
            core, out = nl.program_id(0), nl.ndarray(x.shape, x.dtype, buffer=nl.shared_hbm)
            for block in range(BLOCKS):
                nl.store(out[core, block], nl.load(x[core, block]))
            tile, rows = nl.load(x[core, 0]), nl.load(rows[core])
            tile = run(self.items, tile, rows, x[core], out[0 if self.shared else core], 0, 0)
            nl.store(out[core, BLOCKS - 1], tile)
            return (out, stored(rows)) if self.cores == 1 else out

        with kl.options(checks={"race": "off", "uninitialized-read": "off"}):
            return kl.trace(kl.jit(kernel)[self.cores], *self.inputs())


def _loops(items):
    how = st.sampled_from(["moving passes", "still passes", "moving calls", "still calls"])
    return st.tuples(how, st.integers(1, BLOCKS), st.lists(items, min_size=1, max_size=3).map(tuple))


def nests(actions=tuple(ACTIONS)):
    action = st.sampled_from(actions)
    items = st.lists(_loops(action | _loops(action)) | action, min_size=1, max_size=3)
    return st.builds(
        Nest,
        items=st.tuples(_loops(action | _loops(action)), items).map(lambda pair: (pair[0], *pair[1])),
        dtype=st.sampled_from([nl.bfloat16, nl.float32, nl.float16]),
        cores=st.sampled_from([1, 1, 2]),
        shared=st.booleans(),
        seed=st.integers(0, 99),
    )
