"""All the assembler's rules, applied to a program from top to bottom."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from backends.spatial import instructions as isa
from backends.spatial.chip import CYCLES, Chip, real_chip
from backends.spatial.faults import InstructionSite, RuleError, finding_at
from backends.spatial.printer import format_tag
from backends.spatial.routes import MemorySpan, route_of, table_entries
from backends.spatial.rules.hazards import REACH, Footprint, footprint_of, least_distance, writes_collide
from backends.spatial.rules.legality import verify_expression, verify_instruction
from backends.spatial.rules.mask_directives import with_explicit_masks
from backends.spatial.rules.races import InFlight
from backends.spatial.rules.sharing import Claim, broken_rule, claims_of
from kernellang.errors import Finding, KernelError


class _Facts(NamedTuple):
    claims: list[Claim]
    footprint: Footprint
    forwards_read: list[str]


class _Issued(NamedTuple):
    step: int
    site: InstructionSite
    footprint: Footprint


def _conflict(facts: Sequence[_Facts]) -> str | None:
    if rule := broken_rule([claim for each in facts for claim in each.claims]):
        return rule
    if any(writes_collide(first.footprint, second.footprint) for first, second in itertools.combinations(facts, 2)):
        return "a step writes an address of L1BM at most once"
    return None


class _Checker:
    def __init__(self, chip: Chip, lenient: bool) -> None:
        self.chip = chip
        self.warnings: list[Finding] = []
        self._lenient = lenient
        self._facts: dict[isa.Expression, _Facts] = {}
        self._step = 0
        self._recent: deque[_Issued] = deque()
        self._forwarding: InstructionSite | None = None
        self._forwarded: set[str | None] = set()
        self._in_flight = InFlight(self.chip)
        self._next_entry = 0
        self._warned: set[str] = set()

    def add(self, site: InstructionSite, explicit: isa.Instruction) -> None:
        """`explicit` is the site's instruction with the `mask` directive written into it."""
        try:
            verify_instruction(explicit, self.chip)
            if isinstance(explicit, isa.Step):
                self._add_step(site, explicit)
            elif isinstance(explicit, isa.Transfer):
                self._add_transfer(site, explicit)
        except RuleError as fault:
            raise KernelError(finding_at(site, fault.code, f"{fault}: {site}")) from None

    def _facts_of(self, expression: isa.Expression) -> _Facts:
        facts = self._facts.get(expression)
        if facts is None:
            verify_expression(expression, self.chip)
            read = [place for place in map(isa.place_of, isa.sources_of(expression)) if place in isa.FORWARDS]
            facts = self._facts[expression] = _Facts(claims_of(expression), footprint_of(expression, self.chip), read)
        return facts

    def _too_soon(self, site: InstructionSite, footprint: Footprint) -> Finding | None:
        """The hazard that lacks the most steps, if there is one."""
        worst, finding = 0, None
        for issued in self._recent:
            distance, rule = least_distance(issued.footprint, footprint, self.chip)
            if (missing := issued.step + distance - self._step) > worst:
                message = f"{site} comes too soon after {issued.site}: {rule}"
                advice = f"put nop/{missing} or other work before it"
                worst, finding = missing, finding_at(site, "hazard", message, issued.site, advice)
        return finding

    def _add_step(self, site: InstructionSite, step: isa.Step) -> None:
        facts = [self._facts_of(expression) for expression in step.expressions]
        if rule := _conflict(facts):
            raise RuleError("step-conflict", rule)
        for each in facts:
            if finding := self._too_soon(site, each.footprint):
                raise KernelError(finding)
            self._refuse_stale(site, each.forwards_read)
        if step.wait is not None and not self._in_flight.wait(step.wait):
            tag = format_tag(step.wait)
            message = f"{site} can never end: no transfer with the tag {tag} is outstanding"
            advice = "each wait consumes one earlier transfer; --lenient takes the tag for the host's, already ended"
            self._report(finding_at(site, "deadlock", message, help=advice), tag)
        for each in facts:
            read, write = each.footprint.l2bm_read, each.footprint.l2bm_write
            if read or write:
                self._report(self._in_flight.race(site, [read] if read else [], [write] if write else []), "race")
        if any(isinstance(each, (isa.StageAddresses, isa.WriteAddresses)) for each in step.expressions):
            self._follow_table(site, step)
        self._recent.extend(_Issued(self._step, site, each.footprint) for each in facts if each.footprint.writes)
        self._step += step.repeat
        while self._recent and self._recent[0].step + REACH <= self._step:
            self._recent.popleft()
        if step.forwards:
            self._forwarding, self._forwarded = site, set(map(isa.forwarded_as, step.expressions))

    def _follow_table(self, site: InstructionSite, step: isa.Step) -> None:
        staged = (each.entry for each in step.expressions if isinstance(each, isa.StageAddresses))
        entry = next(staged, self._next_entry)
        if isa.WriteAddresses() in step.expressions:
            written = MemorySpan("dar", tuple(range(self.chip.groups)), entry, CYCLES)
            self._report(self._in_flight.race(site, [], [written]), "race")
            entry = (entry + CYCLES) % self.chip.dar_size
        self._next_entry = entry

    def _refuse_stale(self, site: InstructionSite, names: Sequence[str]) -> None:
        for name in names:
            if name not in self._forwarded:
                before = self._forwarding or "the start of the program"
                message = f"{site} reads ${name}, which {before} did not produce: a forward lasts for one step"
                advice = "only nop and steps with noforward keep the forwarded values"
                raise KernelError(finding_at(site, "hazard", message, self._forwarding, advice))

    def _add_transfer(self, site: InstructionSite, transfer: isa.Transfer) -> None:
        route = route_of(transfer, self.chip)
        self._report(self._too_soon(site, Footprint([], [], l2bm_read=route.source)), "hazard")
        # Where the address table points is known only at run time, and the emulator checks it then.
        reads = [] if transfer.source.indirect else [route.source]
        writes = [] if transfer.destination.indirect else [route.destination]
        reads += table_entries(transfer, route)
        self._report(self._in_flight.race(site, reads, writes), "race")
        self._in_flight.start(site, transfer.tag, route.ports(), reads, writes)

    def _report(self, finding: Finding | None, topic: str) -> None:
        """Raise the finding, or if lenient keep the first on each topic."""
        if finding and not self._lenient:
            raise KernelError(finding)
        if finding and topic not in self._warned:
            self._warned.add(topic)
            self.warnings.append(replace(finding, severity="warning"))


def check(program: isa.Program, chip: Chip | None = None, lenient: bool = False) -> list[Finding]:
    """Raise `KernelError` at the first broken rule.

    With `lenient`, faults in the timing of transfers are returned as warnings: a race, a transfer that starts too soon,
    and a wait that nothing in the program ends.
    """
    checker = _Checker(chip or real_chip(), lenient)
    for position, explicit in enumerate(with_explicit_masks(program)):
        checker.add(InstructionSite(position, program[position]), explicit)
    return checker.warnings
