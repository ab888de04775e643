"""What `kernellang inspect` and `kl.profile` show of an image."""

from __future__ import annotations

import dataclasses
import itertools
import linecache
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from backends.spatial import instructions as isa
from backends.spatial.assembly.printer import format_instruction
from backends.spatial.chip import CYCLES
from backends.spatial.emulator import Executable
from kernellang.errors import short_path
from kernellang.runtime.profile import LineCost, Profile
from lowering.spatial import ramp
from lowering.spatial.detail import Reading
from lowering.spatial.image import Image
from lowering.spatial.moves import LM_WORDS
from lowering.spatial.transfers import STRIPED


def _table(*rows: Sequence[object]) -> str:
    widths = [max(len(str(cell)) for cell in column) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, map(str, row), widths)).rstrip() for row in rows)


def layouts(image: Image) -> str:
    tiles = [(tile.name, f"{tile.dtype}{list(tile.shape)}", tile.layout) for tile in image.tiles]
    pages = Counter(
        (
            area.name,
            str(list(page.tensor.shape)),
            "striped" if page.home.group == STRIPED else "in one group",
            page.layout,
        )
        for area in image.areas
        for page in (area.paging.pages if area.paging else ())
    )
    tensors = [(name, count, *rest) for (name, *rest), count in pages.items()]
    return "\n\n".join(
        [
            _table(("tile", "type", "layout"), *tiles),
            _table(("tensor", "pages", "of shape", "DRAM", "as tiles in"), *tensors),
        ]
    )


def _runs(places: Sequence[tuple[int, int]]) -> Iterator[str]:
    merged: list[list[int]] = []
    for address, words in places:
        if merged and address <= merged[-1][1] and address != LM_WORDS:
            merged[-1][1] = max(merged[-1][1], address + words)
        else:
            merged.append([address, address + words])
    return (f"LM{start // LM_WORDS}[{start % LM_WORDS}:{(stop - 1) % LM_WORDS + 1}]" for start, stop in merged)


def memory_map(image: Image) -> str:
    areas = [(number, area.name, area.role, area.start, area.length) for number, area in enumerate(image.areas)]
    tiles = [(tile.name, " ".join(_runs(tile.places))) for tile in image.tiles]
    header = ("area", "name", "role", "DRAM address", "long words in each group")
    return "\n\n".join([_table(header, *areas), _table(("tile", "words of local memory that it has held"), *tiles)])


def relocations(image: Image) -> str:
    rows = [
        (position, image.areas[number].name, format_instruction(image.instructions[position]))
        for position, number in image.relocations.items()
    ]
    return _table(("instruction", "area", "transfer"), *rows)


def assembly(image: Image) -> str:
    lines, origin = [], None
    for instruction in image.instructions:
        if instruction.origin and instruction.origin != origin:
            origin = instruction.origin
            source = linecache.getline(origin.file, origin.line).strip()
            lines.append(" ".join(f"# {short_path(origin.file)}:{origin.line} {source}".split()))
        lines.append(format_instruction(instruction))
    return "\n".join(lines) + "\n"


def _activity(instruction: isa.Instruction) -> str:
    if not isinstance(instruction, isa.Step):
        return "waiting for transfers"
    kinds = {type(expression) for expression in instruction.expressions}
    if any(isinstance(expression, isa.Mau) and expression.plane for expression in instruction.expressions):
        return "matrix products"
    if kinds & {isa.Mau, isa.Alu, isa.Immediate}:
        return "vector work"
    if kinds:
        return "moves on the chip"
    return (
        ramp.COMMENT if instruction.comment == ramp.COMMENT else "waiting for transfers" if instruction.wait else "idle"
    )


def profile(target: str, image: Image, executable: Executable, copies: Sequence[Executable]) -> Profile:
    """`copies` are the programs that relay its arguments first."""
    timing, chip = executable.timing, executable.chip
    breakdown: Counter[str] = Counter({ramp.COMMENT: 0})
    lines: Counter[tuple[str, int]] = Counter()
    for instruction, cycles in zip(image.instructions, timing.instruction_cycles, strict=True):
        stalled = cycles - CYCLES if isinstance(instruction, isa.Step) and instruction.wait else 0
        breakdown[_activity(instruction)] += cycles - stalled
        breakdown["waiting for transfers"] += stalled
        if instruction.origin:
            lines[instruction.origin.file, instruction.origin.line] += cycles
    nodes: dict[str, float] = defaultdict(float)
    costs = iter(timing.instruction_cycles)
    for node, length in image.nodes:
        nodes[node] += sum(itertools.islice(costs, min(length, len(image.instructions)))) / (chip.clock_mhz * 1e6)
    links = {f"{name} link": cycles for name, cycles in timing.link_cycles.items() if name.startswith("dram")}
    timings = [timing, *(each.timing for each in copies)]
    if copies:
        breakdown["relayout"] = sum(each.cycles for each in timings[1:])
        if any(nodes):
            nodes["relayout"] = sum(each.seconds for each in timings[1:])
    total = max(breakdown.total(), 1)
    busy = {name: cycles / total for name, cycles in (timing.unit_cycles | links).items()}
    totals = Profile(
        target=target,
        seconds=sum(each.seconds for each in timings),
        cycles=breakdown.total(),
        joules=sum(each.joules for each in timings),
        breakdown=dict(breakdown.most_common()),
        lines=[LineCost(file=file, line=line, cycles=cycles) for (file, line), cycles in lines.items()],
        nodes={node: seconds for node, seconds in nodes.items() if node},
        busy=busy,
        limit=max(busy, key=busy.__getitem__, default=None),
        peak_share=image.matrix_cycles / (total * chip.mabs),
    )
    return dataclasses.replace(
        totals, detail=lambda program: Reading(image, executable, copies, totals, program).detail()
    )
