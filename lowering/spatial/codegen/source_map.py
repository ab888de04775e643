"""The source map: the call that each instruction of the chip came from, out through helper functions."""

from __future__ import annotations

import collections
import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field

from backends.spatial.instructions import Source
from kernellang.ir.ops import Instruction, walk
from kernellang.ir.program import Program
from kernellang.ir.source import Site
from kernellang.profiling.record import CallStack, Frame, call_of
from lowering.spatial.image import Image


@dataclass(frozen=True, slots=True)
class _Called(Source):
    site: Site = field(compare=False)


@functools.lru_cache(maxsize=4096)
def _origin(site: Site) -> Source:
    return _Called(site.file, site.line, site)


def origin_of(instruction: Instruction) -> Source:
    """The instruction's line, which also knows its callers. A binary keeps the line alone."""
    return _origin(instruction.site)


class SourceMap:
    """`numbers` gives each instruction of an image its place in `calls`.

    Where only the line is known, the trace has its callers. If there are several, none is charged: `ambiguous`.
    """

    def __init__(self, image: Image, program: Program) -> None:
        self.calls: dict[CallStack, int] = {}
        self.ambiguous = False
        self._program = program
        self._is_loaded = not any(isinstance(each.origin, _Called) for each in image.instructions)
        known: dict[tuple[int, str], int] = {}
        self.numbers = []
        for instruction, node in zip(image.instructions, _nodes(image), strict=False):
            key = id(instruction.origin), node
            if key not in known:
                known[key] = self.calls.setdefault(self._call(instruction.origin, node), len(self.calls))
            self.numbers.append(known[key])

    @functools.cached_property
    def _by_line(self) -> dict[tuple[str, str, int], set[CallStack]]:
        found = collections.defaultdict(set)
        for call in map(call_of, {op.instruction.site for op in walk(self._program.schedule)}):
            for frame in call.frames[-1:]:
                found[call.node, frame.file, frame.line].add(call)
        return found

    def _call(self, origin: Source | None, node: str) -> CallStack:
        if isinstance(origin, _Called):
            return call_of(origin.site)
        calls = self._by_line.get((node, origin.file, origin.line), set()) if origin else set()
        if len(calls) == 1:
            return next(iter(calls))
        self.ambiguous |= len(calls) > 1 and self._is_loaded
        shared = itertools.takewhile(
            lambda each: len(set(each)) == 1, zip(*(call.regions for call in calls), strict=False)
        )
        return CallStack(node, (Frame(origin.file, origin.line),) if origin else (), tuple(each[0] for each in shared))


def _nodes(image: Image) -> Iterator[str]:
    for node, length in image.nodes:
        yield from (node for _ in range(length))
    while True:
        yield ""
