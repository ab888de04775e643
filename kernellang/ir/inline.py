"""Inlining: replaces calls and repeats by copies of their functions' bodies.

function f(x): t = copy x[0:4]
call f(a); call f(a + 4)           ->      t = copy a[0:4]; t#1 = copy a[4:8]
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import NoReturn

from kernellang.collector import collector_paused
from kernellang.errors import KernelError, Levels
from kernellang.ir.functions import ZERO, Binding, Call, Invocation, Repeat, Series, count_instructions
from kernellang.ir.memory import Buffer, Index, View
from kernellang.ir.ops import Instruction, Iota, Loop, Map, Op
from kernellang.ir.program import Program
from kernellang.ir.source import Regions, Site
from kernellang.ir.verify import after_pass

SiteTable = dict[tuple[int, int, Site | None, Levels, Regions], Site]
"""One site for each code object, offset, caller, levels of the checks and profiler regions."""


class Callers:
    """Moves sites from under the caller `old` to under `new`. With `old` None, `new` becomes their outermost caller."""

    def __init__(self, old: Site | None, new: Site | None, table: SiteTable) -> None:
        self._table = table
        self._stays = old is new
        self._moved: dict[Site | None, Site | None] = {old: new}

    def moved(self, site: Site) -> Site:
        if self._stays:
            return site
        new = self._moved.get(site)
        if new is None:
            caller, new = self.caller(site.caller), site
            if caller is not site.caller:
                place = (site.offset, caller, site.levels, site.regions)
                new = self._table.setdefault((id(site.code), *place), Site(site.code, *place))
            self._moved[site] = new
        return new

    def caller(self, site: Site | None) -> Site | None:
        return self._moved.get(None) if site is None else self.moved(site)


class Substitution:
    """Copies operations onto other buffers, for one core. A buffer that is not in `bound` gets a new one."""

    __slots__ = ("_instructions", "bound", "callers", "core")

    def __init__(self, bound: Mapping[Buffer, Binding], core: int, callers: Callers) -> None:
        self.bound: dict[Buffer, tuple[Buffer, int]] = {**bound, ZERO: (ZERO, 0)}
        self.core = core
        self.callers = callers
        self._instructions: dict[Instruction, Instruction] = {}

    def buffer(self, old: Buffer) -> tuple[Buffer, int]:
        found = self.bound.get(old)
        if found is None:
            core = None if old.core is None else self.core
            found = self.bound[old] = (old.alike(self.callers.moved(old.site), core), 0)
        return found

    def view(self, view: View) -> View:
        buffer, shift = self.bound.get(view.storage) or self.buffer(view.storage)
        dtype, index = view.dtype, view.index
        if index is not None:
            index = Index(self.view(index.values), index.scale, index.limit, index.skip)
        return View(buffer, dtype, view.shape, view.strides, view.offset + shift // dtype.itemsize, index)

    def op(self, op: Op) -> Op:
        old = op.instruction
        instruction = self._instructions.get(old)
        if instruction is None:
            instruction = Instruction(old.name, old.engine, self.callers.moved(old.site), self.core, old.mode)
            self._instructions[old] = instruction
        if type(op) is Call:
            return Call(
                instruction, op.function, self.callers.caller(op.caller), tuple(map(self._binding, op.bindings))
            )
        if type(op) is Repeat:
            series = tuple([Series(tuple(map(self._binding, table)), step) for table, step in op.bindings])
            return Repeat(instruction, op.function, self.callers.caller(op.caller), op.passes, series)
        new = op.copied(instruction, self.view)
        if type(new) is Map:
            if Iota in map(type, new.operands):
                new.operands = tuple([self._iota(each) if type(each) is Iota else each for each in new.operands])
        elif type(new) is Loop:
            new.body = list(map(self.op, new.body))
        return new

    def _iota(self, iota: Iota) -> Iota:
        if iota.origin is None:
            return iota
        origin, shift = self.bound[iota.origin]
        return Iota(iota.strides, iota.offset + shift, None if origin is ZERO else origin)

    def _binding(self, binding: Binding) -> Binding:
        buffer, shift = self.buffer(binding.buffer)
        return Binding(buffer, binding.offset + shift)


class Inliner:
    """Expands invocations. Equal call stacks get one site in all that it makes."""

    def __init__(self) -> None:
        self._table: SiteTable = {}
        self._callers: dict[tuple[Site | None, Site | None], Callers] = {}

    def callers(self, old: Site | None, new: Site | None) -> Callers:
        if (old, new) not in self._callers:
            self._callers[old, new] = Callers(old, new, self._table)
        return self._callers[old, new]

    def substitution(self, call: Call) -> Substitution:
        function = call.function
        bound = dict(zip(function.params, call.bindings, strict=True))
        return Substitution(bound, call.instruction.core, self.callers(function.root, call.caller))

    def body(self, call: Call) -> list[Op]:
        """One level: the callee's operations on the caller's buffers, with new locals."""
        return list(map(self.substitution(call).op, call.function.body))

    def expanded(self, body: Iterable[Op]) -> Iterator[Op]:
        """All levels, as they are asked for."""
        for op in body:
            if isinstance(op, Invocation):
                for inner in map(self.body, op.calls()):
                    yield from self.expanded(inner) if has_calls(inner) else inner
            else:
                yield op


def has_calls(body: Iterable[Op]) -> bool:
    return not {Call, Repeat}.isdisjoint(map(type, body))


def inline(program: Program) -> Program:
    """The flat program, with the same arguments and outputs. Every call of this gives the same one."""
    if program.inlined is None:
        if not has_calls(program.schedule):
            return program
        if (count := count_instructions(program.schedule)) > program.max_instructions:
            _refuse(program, count)
        inliner, copies = Inliner(), dict[Op, list[Op]]()
        with collector_paused():
            copies.update((op, list(inliner.expanded([op]))) for op in program.schedule if isinstance(op, Invocation))

        def flat(body: list[Op]) -> list[Op]:
            return [each for op in body for each in copies.get(op, (op,))]

        program.inlined = dataclasses.replace(
            program, cores=list(map(flat, program.cores)), schedule=flat(program.schedule)
        )
        program.inlined_operations = len(after_pass(program.inlined).schedule)
    return program.inlined


def _refuse(program: Program, count: int) -> NoReturn:
    largest = max(program.schedule, key=lambda op: count_instructions([op]))
    message = (
        f"this step needs {program.name} with its calls and loops unrolled, which makes {count:,} instructions; "
        f"the limit is {program.max_instructions:,}"
    )
    advice = "use smaller shapes or larger tiles, or raise kl.options(max_instructions=...)"
    raise KernelError(largest.instruction.site.finding("too-many-instructions", message, advice))
