"""Small kernels with a known fault or none, and the means to find their lines."""

import inspect

import jax

import kernellang as kl
import kernellang.isa as nisa
import kernellang.language as nl

MACHINES = ("trn1", "spatial", "pim")


def halves(*shapes):
    return [jax.ShapeDtypeStruct(shape, "bfloat16") for shape in shapes]


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    (number,) = [first + place for place, line in enumerate(lines) if text in line]
    return number


def fetch(tensor, row, column, height, width):
    return nl.load(tensor[row : row + height, column : column + width])


@kl.jit
def product(lhs_t, rhs, side=128, width=512):
    (depth, rows), columns = lhs_t.shape, rhs.shape[1]
    out = nl.ndarray((rows, columns), lhs_t.dtype, buffer=nl.shared_hbm)
    for m in range(128 * nl.program_id(0), rows, 128 * nl.num_programs()):
        for n in range(0, columns, width):
            total = nl.ndarray((128, width), nl.float32, buffer=nl.psum)
            for k in range(0, depth, side):
                left = fetch(lhs_t, k, m, side, 128)
                right = fetch(rhs, k, n, side, width)
                nisa.nc_matmul(total, left, right)
            nl.store(out[m : m + 128, n : n + width], nl.copy(total, dtype=out.dtype))
    return out


@kl.jit
def double(x, height=128, width=2048):
    out = nl.ndarray(x.shape, x.dtype, buffer=nl.shared_hbm)
    for row in range(height * nl.program_id(0), x.shape[0], height * nl.num_programs()):
        for column in range(0, x.shape[1], width):
            tile = fetch(x, row, column, height, width)
            nl.store(out[row : row + height, column : column + width], nl.multiply(tile, 2.0))
    return out


SMALL = halves((256, 256), (256, 512))
