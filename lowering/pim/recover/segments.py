"""Cuts a schedule into segments, and finds those that differ only in their buffers, so that they share all work.

    call norm(a, b); call matmul(b, w0, c); call norm(c, d); call matmul(d, w1, e)      ->      two pairs of segments

A segment ends at a barrier of all cores or, on one core, with a node of a model. It never ends while a tile is in use.
So a program and its inlined form have the same segments.
"""

from __future__ import annotations

import collections
import functools
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from kernellang.ir.analysis.liveness import lifetimes
from kernellang.ir.functions import Binding, Call, Function, Invocation, buffers_of, is_origin, stored_ops
from kernellang.ir.inline import Callers, Inliner, Substitution
from kernellang.ir.memory import ON_CHIP, Buffer
from kernellang.ir.ops import Barrier, Copy, Instruction, Map, Matmul, Op, Reduce, Scan, Sort
from kernellang.ir.program import Program
from kernellang.ir.source import Site

_OUTLINED = (Copy, Map, Reduce, Scan, Matmul, Sort)


def node_site_of(site: Site | None) -> Site | None:
    """The outermost caller, if that is a node of a model."""
    return [*site.stack()][-1] if site is not None and site.node else None


def segments_of(program: Program, inliner: Inliner) -> list[list[Op]]:
    body, cores = list(_of_one_node(program.schedule, inliner)), len(program.cores)
    node_at = functools.cache(lambda site: site.node if site else "")
    nodes = [node_at(op.caller if isinstance(op, Invocation) else op.instruction.site) for op in body]
    cuts = [
        position
        for position, op in enumerate(body[:-1], 1)
        if (type(op) is Barrier and len(op.cores) == cores) or (cores == 1 and nodes[position - 1] != nodes[position])
    ]
    if cuts:
        first, last = lifetimes(body)
        in_use = [0] * (len(body) + 1)
        for tile in (buffer for buffer in first if buffer.space in ON_CHIP):
            in_use[first[tile] + 1] += 1
            in_use[last[tile] + 1] -= 1
        in_use = list(itertools.accumulate(in_use))
        cuts = [position for position in cuts if not in_use[position]]
    return [body[start:stop] for start, stop in itertools.pairwise([0, *cuts, len(body)])]


def _of_one_node(body: Iterable[Op], inliner: Inliner) -> Iterator[Op]:
    """An invocation that has a caller is all in that caller's node. One that has none is opened if it holds nodes."""
    holds_nodes = functools.cache(lambda function: any(op.instruction.node for op in stored_ops(function.body)))
    for op in body:
        if not isinstance(op, Invocation):
            yield op
        elif op.caller is None and holds_nodes(op.function):
            for call in op.calls():
                yield from _of_one_node(inliner.body(call), inliner)
        elif op.function.instructions:
            yield op


class CallPattern(NamedTuple):
    """Calls with equal keys differ only in their `buffers`, by place, and in the sites of their `nodes`.

    Each buffer has the offset from which the key counts its bindings. That is 0 for one that is written, and else that
    of its first binding, so the layers of a stack of weights are alike.
    """

    key: Hashable
    buffers: dict[Buffer, int]
    nodes: list[Site]


def call_pattern(body: Sequence[Op]) -> CallPattern | None:
    """None if the body has more than invocations and barriers."""
    buffers: dict[Buffer, int] = {}
    numbers: dict[Hashable, int] = {}
    nodes: dict[Site, None] = {}

    def number(thing: Hashable) -> int:
        return numbers.setdefault(thing, len(numbers))

    def binding(buffer: Buffer, offset: int) -> Hashable:
        return number(buffer), offset - buffers.setdefault(buffer, 0 if buffer.written or is_origin(buffer) else offset)

    def place(site: Site | None) -> Hashable:
        node = node_site_of(site)
        if site is None or node is None:
            return site
        nodes[node] = None
        return (
            number(node),
            number(node.node),
            site.levels,
            *((each.code, each.offset) for each in site.stack() if each is not node),
        )

    parts: list[Hashable] = []
    for op in body:
        if isinstance(op, Invocation):
            series = ((step, *itertools.starmap(binding, table)) for table, step in op.series)
            parts.append((op.function, op.count, op.instruction.core, place(op.caller), *series))
        elif type(op) is Barrier:
            parts.append((op.cores, place(op.instruction.site)))
        else:
            return None
    return CallPattern(tuple(parts), buffers, list(nodes))


def function_of(name: str, params: Sequence[Buffer], body: Sequence[Op], root: Site | None) -> Function:
    """A function that does to its parameters what the body does to `params`. It has locals of its own."""
    placeholders = [buffer.alike(buffer.site, buffer.core) for buffer in params]
    for placeholder in placeholders:
        placeholder.data = None
    bound = dict(zip(params, map(Binding, placeholders), strict=True))
    substitution = Substitution(bound, body[0].instruction.core, Callers(None, None, {}))
    return Function(name, tuple(placeholders), list(map(substitution.op, body)), root)


def outlined(body: Sequence[Op], outer: Iterable[Buffer]) -> list[Op]:
    """With a call for each run of the host's operations on one core and for one node. `outer` outlive the body."""
    node_site = functools.cache(node_site_of)

    def owner(op: Op) -> tuple[int, Site | None] | None:
        return (op.instruction.core, node_site(op.instruction.site)) if type(op) in _OUTLINED else None

    runs = [(key, list(run)) for key, run in itertools.groupby(body, owner)]
    used = [dict.fromkeys(buffer for op in run for buffer in buffers_of(op)) for _, run in runs]
    users = collections.Counter(itertools.chain(outer, *used))
    result: list[Op] = []
    for (key, run), buffers in zip(runs, used, strict=True):
        if key is None:
            result += run
            continue
        (core, node), params = key, [buffer for buffer in buffers if users[buffer] > 1]
        instruction = Instruction("host", "sync", run[0].instruction.site, core)
        result.append(Call(instruction, function_of("host", params, run, node), node, tuple(map(Binding, params))))
    return result


def opened(body: Iterable[Op], is_wanted: Callable[[Call], bool]) -> Iterator[Op]:
    """The body with some of its calls inlined."""
    inliner = Inliner()
    for op in body:
        yield from inliner.body(op) if type(op) is Call and is_wanted(op) else (op,)


class Relocation:
    """Moves the operations of one segment onto the buffers and the nodes of another with the same pattern."""

    def __init__(self, bindings: Mapping[Buffer, Binding], nodes: Mapping[Site, Site], inliner: Inliner) -> None:
        self._nodes, self._inliner = nodes, inliner
        self._substitution = Substitution(bindings, 0, inliner.callers(None, None))

    def _callers(self, site: Site) -> Callers:
        node = node_site_of(site)
        return self._inliner.callers(node, node and self._nodes.get(node, node))

    def site(self, site: Site) -> Site:
        return self._callers(site).moved(site)

    def op(self, op: Op) -> Op:
        self._substitution.core, self._substitution.callers = op.instruction.core, self._callers(op.instruction.site)
        return self._substitution.op(op)
