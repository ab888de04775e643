"""All the assembler's rules, applied one instruction at a time so that a scheduler can ask before it commits."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from backends.spatial import instructions as isa
from backends.spatial.assembly.mask_directives import under_mask
from backends.spatial.assembly.printer import format_expression, format_tag
from backends.spatial.chip import CYCLES, Chip, real_chip
from backends.spatial.faults import Fault, Site, finding_at
from backends.spatial.routes import Span, route_of, table_entries
from backends.spatial.rules.hazards import REACH, Footprint, footprint_of, least_distance, writes_collide
from backends.spatial.rules.legality import verify_expression, verify_instruction
from backends.spatial.rules.races import InFlight
from backends.spatial.rules.sharing import Claim, broken_rule, claims_of
from kernellang.errors import Finding, KernelError


class _Facts(NamedTuple):
    claims: list[Claim]
    footprint: Footprint
    forwards_read: list[str]


class _Issued(NamedTuple):
    step: int
    site: Site
    footprint: Footprint


def _conflict(facts: Sequence[_Facts]) -> str | None:
    if rule := broken_rule([claim for each in facts for claim in each.claims]):
        return rule
    if any(writes_collide(first.footprint, second.footprint) for first, second in itertools.combinations(facts, 2)):
        return "a step writes an address of L1BM at most once"
    return None


class Checker:
    """Follows a program. `add` appends an instruction or raises; the other methods only answer.

    With `lenient`, faults in the timing of transfers become `warnings`: a race, a transfer that starts too soon, and
    a wait that nothing in the program ends.
    """

    def __init__(self, chip: Chip | None = None, lenient: bool = False) -> None:
        self.chip = chip or real_chip()
        self.warnings: list[Finding] = []
        self._lenient = lenient
        self._facts: dict[isa.Expression, _Facts] = {}
        self._position = 0
        self._step = 0
        self._recent: deque[_Issued] = deque()
        self._forwarding: Site | None = None
        self._forwarded: set[str | None] = set()
        self._directive: isa.SetMask | None = None
        self._in_flight = InFlight(self.chip)
        self._next_entry = 0
        self._warned: set[object] = set()

    def conflict(self, expressions: Iterable[isa.Expression]) -> str | None:
        """The rule that forbids these expressions to share a step, or None if they may."""
        return _conflict([self._facts_of(each) for each in expressions])

    def distance(self, earlier: isa.Expression, later: isa.Expression | isa.Transfer) -> int:
        """The fewest steps by which `later` may follow `earlier`: 1 is the very next step, and 4 always enough."""
        return least_distance(self._facts_of(earlier).footprint, self._footprint(later), self.chip)[0]

    def delay(self, later: isa.Expression | isa.Transfer) -> int:
        """How many more steps must be added before `later` is free of hazards."""
        return self._hazard(self._footprint(later))[0]

    def add(self, instruction: isa.Instruction) -> None:
        site = Site(self._position, instruction)
        try:
            verify_instruction(instruction, self.chip)
            if isinstance(instruction, isa.Step):
                self._add_step(site, under_mask(instruction, self._directive))
            elif isinstance(instruction, isa.Transfer):
                self._add_transfer(site, instruction)
            elif isinstance(instruction, isa.SetMask):
                self._directive = instruction
        except Fault as fault:
            raise KernelError(finding_at(site, fault.code, f"{fault}: {site}")) from None
        self._position += 1

    def _facts_of(self, expression: isa.Expression, site: Site | None = None) -> _Facts:
        facts = self._facts.get(expression)
        if facts is None:
            try:
                verify_expression(expression, self.chip)
            except Fault as fault:
                where = site or f"`{format_expression(expression)}`"
                finding = Finding(code=fault.code, message=f"{fault}: {where}")
                raise KernelError(finding_at(site, finding.code, finding.message) if site else finding) from None
            read = [place for place in map(isa.place_of, isa.sources_of(expression)) if place in isa.FORWARDS]
            facts = self._facts[expression] = _Facts(claims_of(expression), footprint_of(expression, self.chip), read)
        return facts

    def _footprint(self, subject: isa.Expression | isa.Transfer) -> Footprint:
        if isinstance(subject, isa.Transfer):
            return Footprint([], [], l2bm_read=route_of(subject, self.chip).source)
        return self._facts_of(subject).footprint

    def _hazard(self, footprint: Footprint) -> tuple[int, str, Site | None]:
        worst: tuple[int, str, Site | None] = (0, "", None)
        for issued in self._recent:
            distance, rule = least_distance(issued.footprint, footprint, self.chip)
            missing = issued.step + distance - self._step
            if missing > worst[0]:
                worst = missing, rule, issued.site
        return worst

    def _too_soon(self, site: Site, footprint: Footprint) -> Finding | None:
        missing, rule, earlier = self._hazard(footprint)
        if not missing:
            return None
        message = f"{site} comes too soon after {earlier}: {rule}"
        return finding_at(site, "hazard", message, earlier, f"put nop/{missing} or other work before it")

    def _add_step(self, site: Site, step: isa.Step) -> None:
        facts = [self._facts_of(expression, site) for expression in step.expressions]
        if rule := _conflict(facts):
            raise Fault("step-conflict", rule)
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

    def _follow_table(self, site: Site, step: isa.Step) -> None:
        staged = (each.entry for each in step.expressions if isinstance(each, isa.StageAddresses))
        entry = next(staged, self._next_entry)
        if isa.WriteAddresses() in step.expressions:
            written = Span("dar", tuple(range(self.chip.groups)), entry, CYCLES)
            self._report(self._in_flight.race(site, [], [written]), "race")
            entry = (entry + CYCLES) % self.chip.dar_size
        self._next_entry = entry

    def _refuse_stale(self, site: Site, names: Sequence[str]) -> None:
        for name in names:
            if name not in self._forwarded:
                before = self._forwarding or "the start of the program"
                message = f"{site} reads ${name}, which {before} did not produce: a forward lasts for one step"
                advice = "only nop and steps with noforward keep the forwarded values"
                raise KernelError(finding_at(site, "hazard", message, self._forwarding, advice))

    def _add_transfer(self, site: Site, transfer: isa.Transfer) -> None:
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


def check(program: Iterable[isa.Instruction], chip: Chip | None = None, lenient: bool = False) -> list[Finding]:
    """Raise `KernelError` at the first broken rule. Returns the warnings that `lenient` left."""
    checker = Checker(chip, lenient)
    for instruction in program:
        checker.add(instruction)
    return checker.warnings
