"""Kernels with the loop shapes that real ones have. Each takes float32 [tiles * ROWS, ROWS]."""

import kernellang.isa as nisa
import kernellang.language as nl

ROWS = 4


def output_like(x):
    return nl.ndarray(x.shape, x.dtype, buffer=nl.shared_hbm)


def tiles_of(x):
    return [x[start : start + ROWS] for start in range(0, x.shape[0], ROWS)]


def plain(x):
    out = output_like(x)
    share = x.shape[0] // nl.num_programs()
    for start in range(nl.program_id() * share, (nl.program_id() + 1) * share, ROWS):
        nl.store(out[start : start + ROWS], nl.multiply(nl.load(x[start : start + ROWS]), start / 7))
    return out


def triangular(x):
    out = output_like(x)
    for row, target in enumerate(tiles_of(out)):
        total = nl.ndarray((ROWS, ROWS), nl.float32, buffer=nl.psum)
        mine = nl.load(tiles_of(x)[row])
        for earlier in tiles_of(x)[: row + 1]:
            nisa.nc_matmul(total, mine, nl.load(earlier))
        nl.store(target, nl.copy(total))
    return out


def ragged(x):
    out = output_like(x)
    height = 2 * ROWS - 1
    for start in range(0, x.shape[0], height):
        rows = min(height, x.shape[0] - start)
        tile = nl.ndarray((height, ROWS), x.dtype)
        nisa.dma_copy(tile[:rows], x[start : start + rows])
        nl.store(out[start : start + rows], nl.tanh(tile)[:rows])
    return out


def hoisted(x):
    out = output_like(x)
    loaded = [nl.load(tile) for tile in tiles_of(x)]
    for target, first, second in zip(tiles_of(out), loaded, reversed(loaded), strict=True):
        nl.store(target, nl.multiply(first, second))
    return out


def new_tile():
    return nl.ndarray((ROWS, ROWS), nl.float32)


def through_one_allocator(x):
    out = output_like(x)
    for target, source in zip(tiles_of(out), tiles_of(x), strict=True):
        first, second = (new_tile() for _ in range(2))
        nisa.dma_copy(first, source)
        nisa.activation(second, nl.sigmoid, first)
        nl.store(target, nl.add(first, second))
    return out


def placed(x):
    out = output_like(x)
    for number, (target, source) in enumerate(zip(tiles_of(out), tiles_of(x), strict=True)):
        address = (0, 64 * (number % 3))
        nisa.dma_copy(nl.ndarray((ROWS, ROWS), x.dtype, address=address), source)
        nl.store(target, nl.square(nl.ndarray((ROWS, ROWS), x.dtype, address=address)))
    return out


def rebinding(x):
    out = output_like(x)
    running = nl.zeros((ROWS, ROWS), nl.float32)
    for target, source in zip(tiles_of(out), tiles_of(x), strict=True):
        running = nl.add(nl.multiply(running, 0.5), nl.load(source))
        nl.store(target, running)
    return out


def reusing_the_last(x):
    out = output_like(x)
    previous = nl.load(tiles_of(x)[-1])
    for target, source in zip(tiles_of(out), tiles_of(x), strict=True):
        current = nl.load(source)
        nl.store(target, nl.multiply(current, previous))
        previous = current
    return out


NESTS = [plain, triangular, ragged, hoisted, through_one_allocator, placed, rebinding, reusing_the_last]
