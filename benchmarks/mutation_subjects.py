"""The correct kernels that the mutation study breaks, each with its arguments and its result by NumPy."""

import numpy as np

import kernellang.isa as nisa
import kernellang.language as nl


def softmax(x):
    """Ragged in both directions: it computes on whole tiles, with the spare columns filled and the spare rows not."""
    out = nl.ndarray(x.shape, x.dtype, buffer=nl.shared_hbm)
    for start in range(128 * nl.program_id(0), x.shape[0], 128 * nl.num_programs(0)):
        height, width = min(128, x.shape[0] - start), x.shape[1]
        tile, total = nl.ndarray((128, 64), x.dtype), nl.ndarray((128, 1), x.dtype)
        nisa.memset(tile[:, nl.ds(width, 64 - width)], -np.inf)
        nisa.dma_copy(tile[:height, nl.ds(0, width)], x[nl.ds(start, height)])
        nisa.tensor_scalar(tile, tile, nl.subtract, nl.max(tile, axis=1, keepdims=True))
        nisa.activation(tile, nl.exp, tile, reduce_op=nl.add, reduce_res=total, reduce_cmd=nisa.reduce_cmd.reset_reduce)
        nisa.tensor_scalar(tile, tile, nl.multiply, nl.reciprocal(total))
        nisa.dma_copy(out[nl.ds(start, height)], tile[:height, nl.ds(0, width)])
    return out


def matmul(left, right):
    """`left.T @ right`, with the last tile of the contraction padded with zeros."""
    out = nl.ndarray((left.shape[1], right.shape[1]), nl.float32, buffer=nl.shared_hbm)
    for column in range(0, right.shape[1], 32):
        width = min(32, right.shape[1] - column)
        total = nl.ndarray((left.shape[1], 32), nl.float32, buffer=nl.psum)
        for start in range(0, left.shape[0], 128):
            depth = min(128, left.shape[0] - start)
            stationary, moving = nl.zeros((128, left.shape[1]), nl.float32), nl.zeros((128, 32), nl.float32)
            nisa.dma_copy(stationary[:depth], left[nl.ds(start, depth)])
            nisa.dma_copy(moving[:depth, :width], right[nl.ds(start, depth), nl.ds(column, width)])
            nisa.nc_matmul(total, stationary, moving)
        nl.store(out[:, nl.ds(column, width)], nl.copy(total)[:, :width])
    return out


def centre(x):
    """Each core sums half of the columns; the halves meet in shared HBM."""
    me, half = nl.program_id(0), x.shape[1] // 2
    sums = nl.ndarray((128, 2), x.dtype, buffer=nl.shared_hbm)
    out = nl.ndarray(x.shape, x.dtype, buffer=nl.shared_hbm)
    tile = nl.load(x[:, nl.ds(me * half, half)])
    nl.store(sums[:, nl.ds(me, 1)], nl.sum(tile, axis=1, keepdims=True))
    nisa.core_barrier(sums, (0, 1))
    mean = nl.sum(nl.load(sums), axis=1, keepdims=True)
    nisa.tensor_scalar(mean, mean, nl.multiply, 1 / x.shape[1])
    nisa.tensor_scalar(tile, tile, nl.subtract, mean)
    nl.store(out[:, nl.ds(me * half, half)], tile)
    return out


def all_reduce(x):
    """The halves meet through a message, and both cores store the same sum."""
    me, half = nl.program_id(0), x.shape[1] // 2
    out = nl.ndarray((128, half), x.dtype, buffer=nl.shared_hbm)
    mine, theirs = nl.load(x[:, nl.ds(me * half, half)]), nl.ndarray((128, half), x.dtype)
    nisa.sendrecv(mine, theirs, 1 - me, 1 - me, 0)
    nl.store(out, nl.add(mine, theirs))
    return out


def smooth(x):
    """Three steps of a stencil on a device loop, in place. Each core reads one column of the other's."""
    me, half = nl.program_id(0), (x.shape[1] - 2) // 2
    for _ in nl.dynamic_range(0, 3, 1):
        wide = nl.load(x[:, nl.ds(me * half, half + 2)])
        nisa.core_barrier(x, (0, 1))
        nl.store(x[:, nl.ds(me * half + 1, half)], nl.add(wide[:, nl.ds(0, half)], wide[:, nl.ds(2, half)]))
        nisa.core_barrier(x, (0, 1))
    return x


def two_layers(x):
    """One layer is split by rows and the next by columns."""
    me = nl.program_id(0)
    hidden = nl.ndarray(x.shape, x.dtype, buffer=nl.shared_hbm)
    out = nl.ndarray(x.shape, x.dtype, buffer=nl.shared_hbm)
    nl.store(hidden[nl.ds(64 * me, 64)], nl.tanh(nl.load(x[nl.ds(64 * me, 64)])))
    nisa.core_barrier(hidden, (0, 1))
    for column in range(10 * me, x.shape[1], 10 * nl.num_programs(0)):
        nl.store(out[:, nl.ds(column, 10)], nl.exp(nl.load(hidden[:, nl.ds(column, 10)])))
    return out


def cumsum(x):
    """Both cores do all of it."""
    out = nl.ndarray(x.shape, x.dtype, buffer=nl.shared_hbm)
    carried, ones = nl.zeros((128, 1), x.dtype), nl.ones((128, 16), x.dtype)
    for start in range(0, x.shape[1], 16):
        width = min(16, x.shape[1] - start)
        tile = nl.ndarray((128, 16), x.dtype)
        nisa.dma_copy(tile[:, nl.ds(0, width)], x[:, nl.ds(start, width)])
        nisa.tensor_tensor_scan(tile, ones, tile, carried, nl.multiply, nl.add)
        nisa.tensor_copy(carried, tile[:, nl.ds(15, 1)])
        nisa.dma_copy(out[:, nl.ds(start, width)], tile[:, nl.ds(0, width)])
    return out


def streamed_square(x):
    """A device loop over each core's rows, with the loop's register as the offset."""
    first = nl.program_id(0) * 64
    out = nl.ndarray(x.shape, x.dtype, buffer=nl.shared_hbm)
    tile, pattern = nl.ndarray((16, x.shape[1]), x.dtype), [[x.shape[1], 16], [1, x.shape[1]]]
    for start in nl.dynamic_range(first, first + 64, 16):
        nisa.dma_copy(tile, x.ap(pattern, scalar_offset=start))
        nisa.tensor_tensor(tile, tile, tile, nl.multiply)
        nisa.dma_copy(out.ap(pattern, scalar_offset=start), tile)
    return out


def embed(table, ids):
    """A gather, with the ids padded to whole tiles."""
    out = nl.ndarray((ids.shape[0], table.shape[1]), table.dtype, buffer=nl.shared_hbm)
    for start in range(0, ids.shape[0], 128):
        height = min(128, ids.shape[0] - start)
        rows = nl.ndarray((128, 1), ids.dtype)
        nisa.dma_copy(rows[:height], ids[nl.ds(start, height)])
        tile = nl.ndarray((128, table.shape[1]), table.dtype)
        nisa.dma_copy(tile, table.ap([[table.shape[1], 128], [1, table.shape[1]]], vector_offset=rows))
        nisa.dma_copy(out[nl.ds(start, height)], tile[:height])
    return out


def placed_sum(x):
    """Tiles placed by hand."""
    out = nl.ndarray((128, 10), x.dtype, buffer=nl.shared_hbm)
    total = nl.ndarray((128, 10), x.dtype, address=(0, 40))
    nisa.memset(total, 0.0)
    for column in range(0, x.shape[1], 10):
        tile = nl.ndarray((128, 10), x.dtype, address=(0, 80))
        nisa.dma_copy(tile, x[:, nl.ds(column, 10)])
        nisa.tensor_tensor(total, total, tile, nl.add)
    nisa.dma_copy(out, total)
    return out


def subjects():
    """(kernel, cores, arguments, result)."""
    random = np.random.default_rng(0)
    x, tall, other = (random.standard_normal(shape, np.float32) for shape in ((128, 40), (300, 40), (300, 70)))
    ids = random.integers(0, 300, (200, 1), np.int32)
    smoothed = x.copy()
    for _ in range(3):
        smoothed[:, 1:-1] = smoothed[:, :-2] + smoothed[:, 2:]
    return [
        (softmax, 2, [tall], np.exp(tall) / np.exp(tall).sum(axis=1, keepdims=True)),
        (matmul, 1, [tall, other], tall.T @ other),
        (centre, 2, [x], x - x.mean(axis=1, keepdims=True)),
        (all_reduce, 2, [x], x[:, :20] + x[:, 20:]),
        (smooth, 2, [x], smoothed),
        (two_layers, 2, [x], np.exp(np.tanh(x))),
        (cumsum, 2, [x], x.cumsum(axis=1)),
        (streamed_square, 2, [x], x * x),
        (embed, 1, [tall, ids], tall[ids[:, 0]]),
        (placed_sum, 1, [x], x.reshape(128, 4, 10).sum(axis=1)),
    ]
