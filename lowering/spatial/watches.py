"""Faults that only a run can show. The chip cannot stop, so it keeps a maximum that the host reads afterwards."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

from backends.spatial import instructions as isa
from backends.spatial.chip import Chip
from backends.spatial.formats import HALF, SINGLE
from kernellang.errors import Finding
from kernellang.ir.ops import Instruction
from lowering.spatial import formulas
from lowering.spatial.fetching import Fetcher
from lowering.spatial.lanes import UNIT_ROWS
from lowering.spatial.local_memory import Block, slot_homes, slot_length
from lowering.spatial.moves import FORWARD_ONLY, batches, in_memory, passa
from lowering.spatial.transfers import Homes

_LARGEST_HALF = HALF.value(HALF.infinity - 1)
_SMALLEST_FULL_BLOCK = 2.0 ** (1 - HALF.bias + HALF.mantissa_bits)
"""Below this, values that still count beside the largest one are flushed to zero."""

Kind = Literal["index", "half", "narrow", "single"]
"""Only binaries of the first version have `half`. Their products take bfloat16 unscaled."""


class Watch(NamedTuple):
    """Of an index, the largest value as unsigned. Of a product's operand, the largest single less its sign."""

    kind: Kind
    file: str
    line: int
    instruction: str
    subject: str
    limit: int
    cores: tuple[int, ...]

    def finding(self, core: int, largest: int) -> Finding | None:
        if self.kind == "index":
            value = largest - (largest >> 31 << 32)
            message = (
                f"on core {core}, index {value} is out of range for {self.subject}: "
                f"this view takes 0 to {self.limit - 1}"
            )
            advice = "correct the indices; a DMA can leave such rows out with oob_mode=nisa.oob_mode.skip"
            return self._at("out-of-bounds", message, advice) if largest >= self.limit else None
        magnitude = SINGLE.value(largest >> 1)
        if self.kind != "half":
            message = f"the {self.subject} operand holds an infinity or NaN, which block floats cannot multiply"
            code = "unsupported" if self.kind == "single" else "half-range"
            return self._at(code, message, "use a large finite value") if math.isinf(magnitude) else None
        if magnitude == 0 or _SMALLEST_FULL_BLOCK <= magnitude <= _LARGEST_HALF / 2:
            return None
        message = (
            f"the largest magnitude in the {self.subject} operand is {magnitude:.3g}, and the chip's half-precision "
            f"products need it between {_SMALLEST_FULL_BLOCK:.3g} and {_LARGEST_HALF / 2:.3g}"
        )
        return self._at("half-range", message, "scale the operand, or multiply in float32")

    def _at(self, code: str, message: str, advice: str) -> Finding:
        return Finding(code=code, message=f"{self.instruction}: {message}", file=self.file, line=self.line, help=advice)


def watch_at(at: Instruction, kind: Kind, subject: str, limit: int, cores: tuple[int, ...]) -> Watch:
    return Watch(kind, at.site.file, at.site.line, at.name, subject, limit, cores)


def maximum_homes(chip: Chip, watch: Watch, position: int) -> Homes:
    homes = slot_homes(chip, chip.l2bs, position * slot_length(chip, UNIT_ROWS), UNIT_ROWS)
    return {core: homes[core] for core in watch.cores}


def observe(fetcher: Fetcher, watch: Watch, maxima: dict[Watch, Block], long_words: Sequence[int]) -> None:
    mover, is_new = fetcher.mover, watch not in maxima
    address = fetcher.memory.pin(maxima.setdefault(watch, Block(UNIT_ROWS)), writes=True)
    kept = tuple(range(address, address + UNIT_ROWS, 2))
    if is_new:
        fetcher.vector.apply(formulas.filled_with(0.0), [], kept)
    running = isa.local("r", mover.registers.take(UNIT_ROWS))
    mover.issue(passa(in_memory(kept), running))
    for (four,) in batches(long_words):
        words = in_memory(four)
        if watch.kind == "index":
            mover.issue(isa.Alu("max", "i", (words, running), (running,), unsigned=True))
        else:
            unsigned = isa.Alu("add", "i", (words, words), FORWARD_ONLY)
            mover.issue(unsigned, isa.Alu("max", "i", (isa.Register("aluf"), running), (running,), unsigned=True))
    mover.issue(passa(running, in_memory(kept)))
