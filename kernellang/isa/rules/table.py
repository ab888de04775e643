"""The whole table, and the rows of it that a call breaks."""

from __future__ import annotations

import functools

from kernellang.isa.rules import access, arithmetic, collectives, products, reductions, selection, transfers
from kernellang.isa.rules.row import EVERY, Breach, OperandRule, Usage

RULES: tuple[OperandRule, ...] = (
    *access.ROWS,
    *arithmetic.ROWS,
    *reductions.ROWS,
    *selection.ROWS,
    *products.ROWS,
    *transfers.ROWS,
    *collectives.ROWS,
    *access.LATER_ROWS,
)
"""Rows are applied in this order, so each can count on the rows of level "stop" ahead of it."""

TOPICS = {
    EVERY: "Every instruction",
    "@column": "A column given in place of a number",
    "@axes": "The axes of a reduction",
    "@accumulator": "The accumulators",
    "@sum": "Sums in PSUM",
}
"""The subjects that are a part of several instructions. The rows of `EVERY` hold for each subject that is no topic."""


@functools.cache
def _rows_for(subject: str, generation: int, is_nisa: bool, is_older: bool) -> list[OperandRule]:
    subjects = {subject} if subject in TOPICS else {subject, EVERY}
    return [
        rule
        for rule in RULES
        if subjects & {*rule.subjects.split()}
        and generation in rule.generations
        and (is_nisa or rule.through_nl)
        and (rule.older or not is_older)
    ]


def broken(subject: str, use: Usage, is_older: bool) -> list[tuple[OperandRule, Breach]]:
    found = []
    for rule in _rows_for(subject, use.chip.generation, not use.name.startswith(("nl.", "assignment")), is_older):
        if breach := rule.constraint.breach(use):
            found.append((rule, breach))
            if rule.level == "stop":
                break
    return found
