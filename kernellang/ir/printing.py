"""The IR as text."""

from __future__ import annotations

import collections
import functools
import linecache
import re
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from kernellang.ir import ops
from kernellang.ir.functions import ZERO, Call, Function, Repeat, Series, functions_in, is_origin
from kernellang.ir.memory import Buffer, View, is_whole, row_major
from kernellang.ir.scalars import Expr
from kernellang.ir.source import Site


def format_slices(view: View) -> str:
    """The view as it could be written on its buffer: `[0:128, 512:1024]`, or else its access pattern."""
    storage = view.storage
    starts_inside = view.size and 0 <= view.offset < storage.size
    slices = _as_slices(view) if starts_inside and view.dtype is storage.dtype else None
    if slices is not None:
        return f"[{', '.join(slices)}]"
    pattern = [[stride, size] for stride, size in zip(view.strides, view.shape, strict=True)]
    dtype = "" if view.dtype is storage.dtype else f", dtype={view.dtype}"
    return f".ap({pattern}, offset={view.offset}{dtype})"


def _as_slices(view: View) -> list[str] | None:
    shape = view.storage.shape
    moving = [(size, stride) for size, stride in zip(view.shape, view.strides, strict=True) if size > 1 and stride]
    slices = []
    for start, length, unit in zip(np.unravel_index(view.offset, shape), shape, row_major(shape), strict=True):
        size, step = 1, 1
        if moving and moving[0][1] % unit == 0 and 0 < moving[0][1] // unit * (moving[0][0] - 1) < length - start:
            size, stride = moving.pop(0)
            step = stride // unit
        slices.append(f"{start}:{start + (size - 1) * step + 1}" + (f":{step}" if step > 1 else ""))
    return None if moving else slices


class _Printer:
    def __init__(self, titles: Mapping[Function, str]) -> None:
        self.titles = titles
        self.names: dict[Buffer, str] = {}
        self.uses: collections.Counter[str] = collections.Counter()
        self.labels: dict[tuple[str, Site, object], str] = {}
        self.declarations: list[str] = []

    def name(self, buffer: Buffer) -> str:
        if buffer not in self.names:
            key = (buffer.name, buffer.site, buffer.space)
            if key not in self.labels:
                self.labels[key] = re.sub(r"\s", "_", buffer.label)
            label = self.labels[key]
            self.names[buffer] = f"{label}#{self.uses[label]}" if self.uses[label] else label
            self.uses[label] += 1
            address = f" at {buffer.address}" if buffer.address else ""
            constant = " = constant" if buffer.data is not None else ""
            kind = f"{buffer.dtype}{list(buffer.shape)} in {buffer.space}" if not is_origin(buffer) else "int"
            self.declarations.append(f"{self.names[buffer]}: {kind}{address}{constant}")
        return self.names[buffer]

    def declared(self, buffers: Sequence[Buffer]) -> str:
        for buffer in buffers:
            self.name(buffer)
        text = ", ".join(self.declarations)
        self.declarations.clear()
        return text

    def binding(self, series: Series) -> str:
        """Offsets count elements where they can. `i` is the pass of a repeat."""
        size = series.table[0].buffer.dtype.itemsize

        def shift(amount: int, tail: str = "") -> str:
            count = f"{abs(amount)} bytes" if amount % size else abs(amount) // size
            return f" {'-' if amount < 0 else '+'} {count}{tail}" if amount else ""

        entries = [("0" if buffer is ZERO else self.name(buffer)) + shift(offset) for buffer, offset in series.table]
        return (entries[0] if len(entries) == 1 else f"[{', '.join(entries)}][i]") + shift(series.step, " * i")

    def operand(self, operand: ops.Operand) -> str:
        if isinstance(operand, ops.Iota):
            origin = "" if operand.origin is None else f"{self.name(operand.origin)} + "
            return f"iota({list(operand.strides)}, offset={origin}{operand.offset})"
        if not isinstance(operand, View):
            return repr(operand)
        text = self.name(operand.storage) + ("" if is_whole(operand) else format_slices(operand))
        if index := operand.index:
            text += f" @ {self.operand(index.values)} * {index.scale}" + (" or skip" if index.skip else "")
        return text

    def expr(self, expr: Expr, operands: Sequence[str]) -> str:
        if isinstance(expr, int):
            return operands[expr]
        if expr[0] == "const":
            return repr(expr[1])
        return f"{expr[0]}({', '.join(self.expr(argument, operands) for argument in expr[1:])})"

    def op(self, op: ops.Op) -> str:
        if isinstance(op, Call | Repeat):
            call = f"{self.titles[op.function]}({', '.join(map(self.binding, op.series))})"
            return f"call {call}" if type(op) is Call else f"repeat {op.count} times {call}"
        inputs = ", ".join(self.operand(view) for view in op.reads())
        target = "".join(f"{self.operand(view)} = " for view in op.writes())
        match op:
            case ops.Copy():
                return f"{target}copy {self.operand(op.src)}"
            case ops.Map():
                compute = "" if op.compute == "float32" else f" in {op.compute}"
                return f"{target}map {self.expr(op.expr, [self.operand(each) for each in op.operands])}{compute}"
            case ops.Reduce():
                return f"{target}reduce {op.function} {inputs}"
            case ops.Scan():
                inner, outer = op.inner + "~" * op.reverse_inner, op.outer + "~" * op.reverse_outer
                return f"{target}scan {inner} {outer} {inputs}"
            case ops.Barrier():
                return f"barrier {list(op.cores)}"
            case ops.Exchange():
                return f"{target}exchange {inputs} to {op.send_to} from {op.receive_from} on pipe {op.pipe}"
            case ops.Collective():
                details = [op.kind, op.function, inputs, op.offset and f"at {op.offset}"]
                return f"{target}{' '.join(map(str, filter(None, details)))} among {list(map(list, op.groups))}"
            case ops.Loop() if op.is_branch:
                return f"if {inputs}:"
            case ops.Loop():
                return f"loop while {inputs}" + ("" if op.trips is None else f" ({op.trips} trips)") + ":"
        return f"{target}{type(op).__name__.lower()} {inputs}"

    def block(self, body: Sequence[ops.Op], indent: str) -> Iterator[str]:
        previous = None
        for op in body:
            if op.instruction is not previous:
                previous = op.instruction
                yield f"{indent}# {_source(previous.site)}"
            text = self.op(op)
            yield from (indent + declaration for declaration in self.declarations)
            self.declarations.clear()
            yield indent + text
            if isinstance(op, ops.Loop):
                yield from self.block(op.body, indent + "  ")


@functools.lru_cache(maxsize=1024)
def _source(site: Site) -> str:
    return f"{site}  {linecache.getline(site.file, site.line).strip()}".rstrip()


def format_program(
    name: str, arguments: Sequence[Buffer], cores: Sequence[Sequence[ops.Op]], returned: Sequence[View]
) -> str:
    """Each function stands once, ahead of the kernel."""
    titles, uses, lines = dict[Function, str](), collections.Counter[str](), []
    for function in functions_in(op for body in cores for op in body):
        titles[function] = function.name + (f"#{uses[function.name]}" if uses[function.name] else "")
        uses[function.name] += 1
        printer = _Printer(titles)
        lines += [f"function {titles[function]}({printer.declared(function.params)}):"]
        lines += printer.block(function.body, "  ")
    printer = _Printer(titles)
    lines.append(f"kernel {name}({printer.declared(arguments)})")
    for core, body in enumerate(cores):
        lines += [f"core {core}:", *printer.block(body, "  ")]
    results = ", ".join(map(printer.operand, returned))
    return "\n".join([*lines, *printer.declarations, f"return {results}".rstrip()])
