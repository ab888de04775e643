"""Copies of a program for the run-time checks: with operations added, or cut down to what some values depend on."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from kernellang.interpreter.plan import Plan
from kernellang.ir.analysis.footprints import Array
from kernellang.ir.memory import Buffer, Index, View
from kernellang.ir.ops import Copy, Loop, Op, Print, scratch, walk
from kernellang.ir.program import Program
from kernellang.targets.machine import Executable
from kernellang.targets.options import Options


def rewritten(body: Sequence[Op], rule: Callable[[Op], Iterable[Op]]) -> list[Op]:
    """`rule` gives what takes an operation's place. It gets a loop with its body rewritten already."""
    result: list[Op] = []
    for op in body:
        result += rule(dataclasses.replace(op, body=rewritten(op.body, rule)) if type(op) is Loop else op)
    return result


def without_prints(program: Program) -> Program:
    return dataclasses.replace(program, schedule=rewritten(program.schedule, lambda op: [op] * (type(op) is not Print)))


def backward_slice(program: Program, outputs: list[Buffer]) -> Program:
    """The operations that these outputs and the prints depend on, and the arguments that those use."""
    needed = set(outputs)

    def kept(body: list[Op]) -> list[Op]:
        result: list[Op] = []
        for op in reversed(body):
            if type(op) is Loop:
                inner, known = kept(op.body), -1
                while inner and known < len(needed):  # a pass also feeds the next
                    known = len(needed)
                    needed.update(view.storage for view in op.conditions)
                    inner = kept(op.body)
                result += [dataclasses.replace(op, body=inner)] if inner else []
            elif type(op) is Print or any(view.storage in needed for view in op.writes()):
                needed.update(view.storage for view in op.reads())
                result.append(op)
        return result[::-1]

    schedule = kept(program.schedule)
    written = {view.storage for op in walk(schedule) for view in op.writes()}
    return dataclasses.replace(
        program,
        schedule=schedule,
        arguments=[buffer for buffer in program.arguments if buffer in needed],
        outputs=[*(buffer for buffer in program.outputs if buffer in written and buffer not in outputs), *outputs],
    )


def interpreted(program: Program, options: Options, precise: bool = True) -> Executable:
    """The program on the NumPy interpreter, which reports nothing but the faults that end a run."""
    goes_on = options.level("out-of-bounds") in ("warn", "off")
    return Plan(program, precise, skipping(options) if goes_on else options)


def skipping(options: Options) -> Options:
    """Options under which an index out of range is skipped without a word."""
    return options._replace(checks=(("out-of-bounds", "off"),))


def is_plain(view: View) -> bool:
    return view.index is None and view.dtype is view.storage.dtype


def staged(copy: Copy) -> tuple[Copy, Copy]:
    """The fetch and the conversion of a copy, each into scratch, where any operation can look at them."""
    src, index = copy.src, copy.src.index
    if index is not None:
        lenient = Index(index.values, index.scale, index.limit, skip=True)
        src = View(src.storage, src.dtype, src.shape, src.strides, src.offset, lenient)
    before, after = (scratch(copy.instruction, src.shape, dtype=view.dtype) for view in (src, copy.dst))
    return Copy(copy.instruction, before, src), Copy(copy.instruction, after, before)


def differing(first: Array, second: Array) -> Array:
    """The elements that hold different values. One NaN equals another."""
    with np.errstate(invalid="ignore"):
        return np.asarray((first != second) & ((first == first) | (second == second)))
