"""Programs written straight in the IR, for what the language reaches only by detours."""

import numpy as np

import kernellang as kl
from kernellang.ir import ops
from kernellang.ir.memory import PRIVATE_HBM, SCRATCH, Buffer
from kernellang.ir.program import Program
from kernellang.ir.source import Site
from kernellang.targets.options import Options


def site(number=0):
    return Site(site.__code__, 2 * number)


def instruction(number=0):
    return ops.Instruction("test", "dma", site(number), 0)


def tensor(shape, dtype):
    return Buffer(shape, dtype, PRIVATE_HBM, site(), None, "tensor")


def scratch(shape, dtype, number=0):
    return Buffer(shape, dtype, SCRATCH, site(number), 0)


def compiled(schedule, arguments, outputs, target="jax"):
    program = Program(
        name="test", site=site(), cores=[schedule], schedule=schedule, arguments=arguments, outputs=outputs, returned=[]
    )
    return kl.target(target).machine.compile(program, Options())


def addresses(view):
    """The element of its storage that each element of a view is, before any run-time index."""
    return view.offset + np.tensordot(view.strides, np.indices(view.shape), 1)


def bits(array):
    array = np.asarray(array)
    return array.view(f"uint{8 * array.itemsize}")
