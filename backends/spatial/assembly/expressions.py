"""One expression of a step, from its tokens."""

from __future__ import annotations

import difflib
import re
from collections.abc import Callable
from typing import Any, TypeVar, get_args

from backends.spatial import instructions as isa
from backends.spatial.assembly import tokens
from backends.spatial.assembly.tokens import MASK, NUMBER, Token, mask_of, number, optional_number
from backends.spatial.faults import RuleError
from backends.spatial.rules.legality import ALU_FORMS, mau_inputs

REDUCTION = r"(?:(?P<kind>[dfhlis])(?P<reduce>fadd|max|min|iadd|band|bor|and|or))?"
_L1_SET = r"(?:@(?:(?P<base>[0-9])(?:/(?P<free>[0-9]))?|\[(?P<listed>[0-9](?:,[0-9])*)\]))?"

Found = dict[str, Any]
Part = TypeVar("Part")


class Cursor:
    """Hands out the tokens of one statement or expression, and remembers where each operand stood."""

    def __init__(self, words: list[Token]) -> None:
        self.opcode = words[0]
        self._rest = words[:0:-1]
        self._end = Token("", words[-1].column + len(words[-1].text))
        self._columns: list[tuple[object, int]] = []

    def peek(self) -> Token:
        return self._rest[-1] if self._rest else self._end

    def read(self, reader: Callable[[Token], Part]) -> Part:
        token = self._rest.pop() if self._rest else self._end
        part = reader(token)
        self._columns.append((part, token.column))
        return part

    def match(self, pattern: str, expected: str) -> Found:
        return self.read(lambda token: tokens.fields(token, pattern, expected))

    def address(self, prefix: str) -> int:
        pattern = rf"\${prefix}(?P<address>{NUMBER})"
        return self.read(lambda token: number(tokens.fields(token, pattern, f"${prefix}<address>")["address"]))

    def operands(self, count: int) -> tuple[isa.Operand, ...]:
        return tuple(self.read(tokens.operand) for _ in range(count))

    def destinations(self) -> tuple[isa.Operand, ...]:
        return self.operands(max(len(self._rest), 1))

    def finish(self) -> None:
        if self._rest:
            raise tokens.unexpected(self.peek(), "the end of the instruction")

    def column_of(self, part: object) -> int:
        if isinstance(part, Token):
            return part.column
        return next((column for known, column in self._columns if known == part), self.opcode.column)


def reduction_of(found: Found) -> isa.Reduction | None:
    return isa.Reduction(found["kind"], found["reduce"]) if found["kind"] else None


def _alu(found: Found, cursor: Cursor) -> isa.Expression:
    sources = cursor.operands(ALU_FORMS[found["operation"]].inputs)
    options = bool(found["unsigned"]), optional_number(found["bits"]), mask_of(found)
    return isa.Alu(found["operation"], found["precision"], sources, cursor.destinations(), *options)


def _immediate(found: Found, cursor: Cursor) -> isa.Expression:
    word, spelling = cursor.read(tokens.literal)
    return isa.Immediate(word, cursor.destinations(), bool(found["alternate"]), mask_of(found), spelling)


def _mau(found: Found, cursor: Cursor) -> isa.Expression:
    plane = cursor.match(r"\$l(?P<plane>[xy])", "$lx or $ly")["plane"] if found["mode"] == "m" else None
    sources = cursor.operands(mau_inputs(found["operation"], plane is not None))
    options = bool(found["narrow"]), found["pair"], mask_of(found)
    return isa.Mau(found["operation"], found["precision"], sources, cursor.destinations(), plane, *options)


def _matrix_write(found: Found, cursor: Cursor) -> isa.Expression:
    source = cursor.read(tokens.operand)
    rows = cursor.match(rf"\$l(?P<wide>l)?(?P<plane>[xy])(?P<row>{NUMBER})", "a matrix row such as $lx0")
    return isa.MatrixWrite(found["precision"], source, rows["plane"], number(rows["row"]), bool(rows["wide"]))


def _matrix_read(found: Found, cursor: Cursor) -> isa.Expression:
    prefix = "ll" if found["precision"] == "h" else "l"
    columns = cursor.match(rf"\${prefix}(?P<plane>[xy])(?P<column>{NUMBER})", f"a matrix column such as ${prefix}x0")
    column = number(columns["column"])
    return isa.MatrixRead(found["precision"], columns["plane"], column, cursor.destinations(), mask_of(found))


def _l1bm_operand(cursor: Cursor) -> tuple[int | None, bool]:
    wide = cursor.peek().text.startswith("$ll")
    pattern = rf"\$ll?b(?:i|(?P<address>{NUMBER}))"
    expected = "an L1BM operand such as $lb0, $llb0 or $lbi"
    return cursor.read(lambda token: optional_number(tokens.fields(token, pattern, expected)["address"])), wide


def _l1_move(found: Found, cursor: Cursor) -> isa.Expression:
    mode, rotate, mab = found["mode"], int(found["rotate"] or 0), optional_number(found["mab"])
    reduction, narrow, flush = reduction_of(found), bool(found["narrow"]), mask_of(found)
    from_l1bm = re.match(r"\$ll?b(?!f)", cursor.peek().text) if mode == "d" else mode[0] != "r" and mab is None
    if from_l1bm:
        if reduction or narrow or mab is not None:
            raise _unknown(cursor.opcode)
        address, wide = _l1bm_operand(cursor)
        return isa.L1Down(mode, address, cursor.destinations(), wide, rotate, flush)
    if mode == "p":
        raise _unknown(cursor.opcode)
    if flush:
        raise RuleError("illegal-operand", "masks apply only to writes into the PEs")
    source = cursor.read(tokens.operand)
    return isa.L1Up(mode, source, *_l1bm_operand(cursor), rotate, mab, reduction, narrow)


def _l1_set(found: Found) -> isa.L1Set | None:
    if not found["listed"]:
        return isa.L1Set(int(found["base"]), int(found["free"] or 0)) if found["base"] else None
    listed = {int(each) for each in found["listed"].split(",")}
    free = 0
    for each in listed:
        free |= each ^ min(listed)
    if len(listed) != 1 << free.bit_count():
        raise RuleError(
            "illegal-operand", "a list of L1Bs must hold every number that differs only in some chosen bits"
        )
    return isa.L1Set(min(listed), free)


def _l2_move(found: Found, cursor: Cursor) -> isa.Expression:
    mode, l1bs, reduction = found["mode"], _l1_set(found), reduction_of(found)
    if mode in ("", "r", "r2") or (mode == "d" and cursor.peek().text.startswith("$lb")):
        return isa.L2Up(mode, cursor.address("lb"), cursor.address("lc"), l1bs, reduction)
    if reduction:
        raise _unknown(cursor.opcode)
    if mode != "i":
        return isa.L2Down(mode, cursor.address("lc"), cursor.address("lb"), l1bs)
    if l1bs is None:
        raise RuleError("syntax", "l2bmi needs its senders, as in l2bmi@0/4")
    return isa.L2Across(l1bs, cursor.address("lb"), cursor.address("lb"))


def _stage_addresses(found: Found, cursor: Cursor) -> isa.Expression:
    source = cursor.match(rf"\$lc(?P<address>{NUMBER})@\.(?P<l2b>[0-9])", "an L2BM operand such as $lc0@.0")
    return isa.StageAddresses(number(source["address"]), int(source["l2b"]), cursor.address("dar"))


# Mnemonics overlap, and the precision decides: `lnot` is `l` and `not`, and `llnot` is `l` and `lnot`.
_TYPED = "|".join(name for name, form in ALU_FORMS.items() if form.precisions)
_UNTYPED = "|".join(name for name, form in ALU_FORMS.items() if not form.precisions)
_OPCODES: list[tuple[re.Pattern[str], Callable[[Found, Cursor], isa.Expression]]] = [
    (re.compile(pattern), build)
    for pattern, build in [
        (rf"(?P<unsigned>u)?(?P<precision>[dfghlis])(?P<operation>{_TYPED})(?:/(?P<bits>[0-9]))?{MASK}", _alu),
        (rf"(?P<unsigned>)(?P<precision>)(?P<operation>{_UNTYPED})(?:/(?P<bits>[0-9]))?{MASK}", _alu),
        (rf"imm(?P<alternate>u)?{MASK}", _immediate),
        (
            rf"(?P<precision>[dfgh])(?P<mode>[vm])(?P<operation>fma|mul|add|passa)(?P<pair>[ud]?)(?P<narrow>r)?{MASK}",
            _mau,
        ),
        (r"(?P<precision>[dfgh])mwrite", _matrix_write),
        (rf"(?P<precision>[dfgh])mread{MASK}", _matrix_read),
        (
            rf"l1bm(?P<mode>p|m4?|r4?|d)(?P<rotate>[+-][0-9]{{1,2}})?{REDUCTION}(?P<narrow>r)?"
            rf"(?:@(?P<mab>[0-9]{{1,2}}))?{MASK}",
            _l1_move,
        ),
        (r"l2bmdars", _stage_addresses),
        (r"l2bmdarw", lambda found, cursor: isa.WriteAddresses()),
        (rf"l2bm(?P<mode>b2?|r2?|d|i|){REDUCTION}{_L1_SET}", _l2_move),
    ]
]


def _unknown(opcode: Token) -> RuleError:
    names = [prefix + name for name in get_args(isa.AluOperation) for prefix in ALU_FORMS[name].precisions or [""]]
    names += [prefix + name for prefix in "fhd" for name in ("vfma", "vmul", "vadd", "vpassa")]
    names += [prefix + name for prefix in "fhgd" for name in ("mfma", "mmul", "mwrite", "mread")]
    names += ["nop", "noforward", "wait", "imm", "l1bmp", "l1bmm", "l1bmd", "l2bmb", "l2bmd"]
    close = difflib.get_close_matches(opcode.text[:40], names, n=1, cutoff=0.7)
    return RuleError("syntax", f"unknown mnemonic {opcode}" + (f" (did you mean {close[0]}?)" if close else ""), opcode)


def read_expression(cursor: Cursor) -> isa.Expression:
    for pattern, build in _OPCODES:
        if found := pattern.fullmatch(cursor.opcode.text):
            expression = build(found.groupdict(), cursor)
            cursor.finish()
            return expression
    raise _unknown(cursor.opcode)
