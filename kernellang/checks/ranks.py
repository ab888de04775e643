"""The static checks of ranks that communicate, at the cost of one rank where they all run the same program.

One rank is checked alone, with a stand-in for each collective. The stand-in's result is an unknown function of what the
rank sends, so it is garbage wherever any rank's could be, and two cores receive equal data only if they send that:

    y = all_reduce add x      ->      y = map unknown(x, rank)

Only if garbage then reaches a result, or if the ranks' programs differ, is the linked program of all ranks examined.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Hashable, Iterable, Mapping, Sequence

from kernellang.checks import find_faults
from kernellang.checks.rewriting import rewritten
from kernellang.errors import Finding
from kernellang.ir.dtypes import float32, int32
from kernellang.ir.memory import PRIVATE_HBM, Buffer, View, broadcast, restrided, row_major
from kernellang.ir.ops import NOBODY, Collective, Iota, Map, Op, Reduce, walk
from kernellang.ir.program import Program
from kernellang.ir.ranks.linking import link
from kernellang.ir.ranks.matching import has_collectives
from kernellang.ir.ranks.messages import new_message, pack, packed_shape, unpack
from kernellang.ir.scalars import const
from kernellang.targets.machine import Rules
from kernellang.targets.options import Options

_DEFINEDNESS = ("uninitialized-read", "unwritten-output")


def find_own_faults(program: Program, rules: Rules, options: Options) -> list[Finding]:
    """What shows in one rank's program, whatever the others do. Without collectives, that is everything."""
    if not has_collectives(program):
        return find_faults(program, rules, options)
    return _faults_except(_DEFINEDNESS, with_stand_ins(program), rules, options)


def find_joint_faults(programs: Mapping[int, Program], rules: Rules, options: Options) -> list[Finding]:
    """The rest, for ranks that are not run. A deadlock raises."""
    first, *others = distinct = set(programs.values())
    if not any(map(has_collectives, distinct)):
        return []
    own = ("race", "capacity")
    if not others and not _has_open_chain(first) and not _faults_except(own, with_stand_ins(first), rules, options):
        return []
    return once_for_each_line(_faults_except(own, link(programs).program, rules, options))


def find_linked_faults(linked: Program, rules: Rules, options: Options) -> list[Finding]:
    """In a linked program each rank's number is a constant, so what it indexes is known too. One finding for a line."""
    return once_for_each_line(_faults_except(("capacity",), linked, rules, options))


def once_for_each_line(findings: Iterable[Finding]) -> list[Finding]:
    found: dict[Hashable, Finding] = {}
    for each in findings:
        found.setdefault((each.code, each.file, each.line, each.help), each)
    return list(found.values())


def _faults_except(codes: Sequence[str], program: Program, rules: Rules, options: Options) -> list[Finding]:
    """A block of the kernel can turn a check on again, so its findings are dropped too."""
    levels = tuple(sorted((dict(options.checks) | dict.fromkeys(codes, "off")).items()))
    return [each for each in find_faults(program, rules, options._replace(checks=levels)) if each.code not in codes]


def _has_open_chain(program: Program) -> bool:
    """Whether a permute leaves the destination of some rank as it was."""
    permutes = (op for op in walk(program.schedule) if type(op) is Collective and op.kind == "permute")
    return any(NOBODY in group for op in permutes for group in op.groups)


def with_stand_ins(program: Program) -> Program:
    """A program for the checks alone, which takes the rank as a further argument."""
    rank = Buffer((1, 1), int32, PRIVATE_HBM, program.site, None, "the rank")
    tags: dict[Hashable, int] = {}
    made: dict[Op, list[Op]] = {}

    def replaced(op: Op) -> list[Op]:
        if type(op) is Collective and op not in made:
            tag = tags.setdefault((op.kind, op.groups, op.function, op.offset), len(tags))
            made[op] = _stand_in(op, rank.whole(), tag)
        return made.get(op, [op])

    cores, schedule = [rewritten(body, replaced) for body in program.cores], rewritten(program.schedule, replaced)
    return dataclasses.replace(program, cores=cores, schedule=schedule, arguments=[*program.arguments, rank])


def _stand_in(op: Collective, rank: View, tag: int) -> list[Op]:
    instruction = op.instruction

    def unknown(dst: View, sent: View | int) -> Op:
        expr = ("power", 0, ("power", 1, ("power", 2, const(tag))))
        place = Iota((1,) + (0,) * (dst.ndim - 1), 0)
        return Map(instruction, dst, expr, (sent, restrided(rank, dst.shape, (0,) * dst.ndim), place), float32)

    if not op.communicates:
        return [unknown(op.dsts[0], 0)]
    ops: list[Op] = []
    count = len(op.groups[0])
    for part, dst in enumerate(op.dsts):
        shape = packed_shape([op], part)
        sent = new_message(instruction, shape, dst.dtype)
        ops += pack(op, part, restrided(sent, shape, row_major(shape)))
        if op.kind in ("reduce_scatter", "all_to_all", "all_to_all_v"):  # some rank receives each of the chunks
            shape = (shape[0] // count, *shape[1:]) if shape[0] % count == 0 else (math.prod(shape) // count,)
            chunks = restrided(sent, (count, *shape), row_major((count, *shape)))
            sent = new_message(instruction, shape, dst.dtype)
            ops.append(Reduce(instruction, sent, "add", chunks, float32))
        senders = count if op.kind.startswith(("all_gather", "all_to_all")) else 1
        share = new_message(instruction, shape, dst.dtype, senders)
        ops += [unknown(share, broadcast(sent, share.shape)), *unpack(op, part, share)]
    return ops
