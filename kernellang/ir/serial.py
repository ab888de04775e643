"""A program as plain lists and numbers, and back. Reading one runs nothing that the data names.

Sites, instructions, buffers, operations and functions each stand once in a table, and are referred to by their place.
An operation is its name, its instruction, and its fields in the order of `_OPS`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from kernellang.ir import ops
from kernellang.ir.dtypes import DTYPES
from kernellang.ir.functions import ZERO, Binding, Call, Function, Invocation, Repeat, Series, note_uses
from kernellang.ir.memory import Buffer, Index, Space, View, retyped
from kernellang.ir.program import Program
from kernellang.ir.scalars import FUNCTIONS, Expr
from kernellang.ir.source import ProfilerRegion, Site, site_at

VERSION = 3

# Each field, with the kind of value that it holds. A kind in brackets is a sequence of them.
_OPS: dict[str, tuple[type[ops.Op], dict[str, Any]]] = {
    "copy": (ops.Copy, {"dst": "view", "src": "view"}),
    "map": (ops.Map, {"dst": "view", "expr": "expr", "operands": ["operand"], "compute": "dtype"}),
    "reduce": (ops.Reduce, {"dst": "view", "function": "function", "src": "view", "compute": "dtype"}),
    "scan": (
        ops.Scan,
        {
            **dict.fromkeys(("dst", "first", "second", "initial"), "view"),
            **dict.fromkeys(("inner", "outer"), "function"),
            **dict.fromkeys(("reverse_inner", "reverse_outer"), "flag"),
        },
    ),
    "matmul": (
        ops.Matmul,
        {"dst": "view", "stationary": "view", "moving": "view", "accumulate": "flag", "lanes": "count"},
    ),
    "sort": (ops.Sort, {"dst": "view", "src": "view"}),
    "barrier": (ops.Barrier, {"cores": ["count"]}),
    "exchange": (
        ops.Exchange,
        {"dst": "view", "src": "view", "send_to": "count", "receive_from": "count", "pipe": "count"},
    ),
    "collective": (
        ops.Collective,
        {
            "dsts": ["view"],
            "srcs": ["view"],
            "kind": "text",
            "groups": ["group"],
            "function": "text",
            "offset": "count",
        },
    ),
    "loop": (ops.Loop, {"conditions": ["view"], "body": "body", "trips": "count"}),
    "print": (ops.Print, {"values": ["view"], "sink": "printer"}),
    "call": (Call, {"function": "callee", "caller": "caller", "bindings": ["binding"]}),
    "repeat": (Repeat, {"function": "callee", "caller": "caller", "passes": "count", "bindings": ["series"]}),
}
_NAMES = {kind: name for name, (kind, _) in _OPS.items()}


def _field(codec: Any, kind: Any, value: Any) -> Any:
    if isinstance(kind, list):
        return tuple(getattr(codec, kind[0])(each) for each in value)
    return getattr(codec, kind)(value)


def _same(value: Any) -> Any:
    return value


class _Writer:
    function = dtype = expr = count = text = group = staticmethod(_same)
    flag = staticmethod(bool)

    def __init__(self) -> None:
        self.tables: dict[str, list[Any]] = {"sites": [], "instructions": [], "buffers": [], "ops": [], "functions": []}
        self.constants = bytearray()
        self._places: dict[Any, int] = {}
        self._labels: dict[Any, str] = {}

    def _place(self, table: str, item: Any, row: Callable[[], list[Any]]) -> int:
        if item not in self._places:
            made = row()
            self._places[item] = len(self.tables[table])
            self.tables[table].append(made)
        return self._places[item]

    def site(self, site: Site) -> int:
        caller = site.caller
        return self._place(
            "sites",
            site,
            lambda: [site.file, site.code.co_name, site.line, caller and self.site(caller), site.levels, site.regions],
        )

    def instruction(self, it: ops.Instruction) -> int:
        return self._place("instructions", it, lambda: [it.name, it.engine, self.site(it.site), it.core, it.mode])

    def buffer(self, buffer: Buffer) -> int:
        return self._place("buffers", buffer, functools.partial(self._buffer_row, buffer))

    def _buffer_row(self, buffer: Buffer) -> list[Any]:
        start = None
        if buffer.data is not None:
            start = len(self.constants)
            self.constants += buffer.data.tobytes()
        key = (buffer.name, buffer.site, buffer.space)
        label = self._labels.get(key) or self._labels.setdefault(key, buffer.label)
        site = self.site(buffer.site)
        return [buffer.shape, buffer.dtype, buffer.space.value, site, buffer.core, label, buffer.address, start]

    def view(self, view: View) -> list[Any]:
        index = view.index
        dynamic = [] if index is None else [self.view(index.values), index.scale, index.limit, index.skip]
        return [self.buffer(view.storage), view.dtype, view.shape, view.strides, view.offset, *dynamic]

    def operand(self, operand: ops.Operand) -> Any:
        if isinstance(operand, ops.Iota):
            origin = {} if operand.origin is None else {"origin": self.buffer(operand.origin)}
            return {"strides": operand.strides, "offset": operand.offset, **origin}
        return self.view(operand) if isinstance(operand, View) else operand

    def caller(self, site: Site | None) -> int | None:
        return None if site is None else self.site(site)

    def callee(self, function: Function) -> int:
        def row() -> list[Any]:
            params = list(map(self.buffer, function.params))
            return [function.name, params, self.body(function.body), self.caller(function.root)]

        return self._place("functions", function, row)

    def binding(self, binding: Binding) -> list[Any]:
        return [None if binding.buffer is ZERO else self.buffer(binding.buffer), binding.offset]

    def series(self, series: Series) -> list[Any]:
        return [list(map(self.binding, series.table)), series.step]

    def printer(self, sink: ops.Printer) -> str:
        return sink.label

    def body(self, body: list[ops.Op]) -> list[int]:
        return [self._place("ops", op, functools.partial(self._op_row, op)) for op in body]

    def _op_row(self, op: ops.Op) -> list[Any]:
        name = _NAMES[type(op)]
        fields = (_field(self, kind, getattr(op, field)) for field, kind in _OPS[name][1].items())
        return [name, self.instruction(op.instruction), *fields]


def to_plain(program: Program) -> tuple[dict[str, Any], bytes]:
    """The program as what JSON can hold, and the bytes of its constants."""
    writer = _Writer()
    plain = {
        "name": program.name,
        "site": writer.site(program.site),
        "max_instructions": program.max_instructions,
        "compiler": program.compiler,
        "arguments": [writer.buffer(buffer) for buffer in program.arguments],
        "outputs": [writer.buffer(buffer) for buffer in program.outputs],
        "returned": [writer.view(view) for view in program.returned],
        "cores": [writer.body(body) for body in program.cores],
        "schedule": writer.body(program.schedule),
    }
    return plain | writer.tables, bytes(writer.constants)


class _Reader:
    dtype = staticmethod(DTYPES.__getitem__)
    flag = staticmethod(bool)
    group = staticmethod(tuple)
    text = staticmethod(_same)
    printer = staticmethod(ops.Printer)

    def __init__(self, plain: dict[str, Any], constants: bytes) -> None:
        self.sites: list[Site] = []
        for file, name, line, caller, levels, regions in plain["sites"]:
            context = tuple(map(tuple, levels)), tuple(map(ProfilerRegion._make, regions))
            self.sites.append(site_at(file, name, line, self.caller(caller), *context))
        self.buffers = [self._buffer(constants, *row) for row in plain["buffers"]]
        instructions = [
            ops.Instruction(name, engine, self.sites[site], *rest)
            for name, engine, site, *rest in plain["instructions"]
        ]
        self.ops: list[ops.Op] = []
        self._rows, self._functions = plain["functions"], dict[int, Function]()
        for name, instruction, *values in plain["ops"]:
            kind, fields = _OPS[name]
            given = {field: _field(self, fields[field], value) for field, value in zip(fields, values, strict=True)}
            self.ops.append(op := kind(instructions[instruction], **given))
            if isinstance(op, Invocation):
                note_uses(op)
                continue
            for view in op.writes():
                view.storage.written = True

    def caller(self, place: int | None) -> Site | None:
        return None if place is None else self.sites[place]

    def callee(self, place: int) -> Function:
        """Its body stands before its first call in the table of operations, so no function can call itself."""
        if place not in self._functions:
            name, params, body, root = self._rows[place]
            buffers = tuple(self.buffers[each] for each in params)
            self._functions[place] = Function(name, buffers, self.body(body), self.caller(root))
        return self._functions[place]

    def binding(self, row: list[Any]) -> Binding:
        buffer, offset = row
        return Binding(ZERO if buffer is None else self.buffers[buffer], offset)

    def series(self, row: list[Any]) -> Series:
        table, step = row
        return Series(tuple(map(self.binding, table)), step)

    def _buffer(
        self,
        constants: bytes,
        shape: Any,
        dtype: str,
        space: str,
        site: int,
        core: Any,
        name: str,
        address: Any,
        start: Any,
    ) -> Buffer:
        buffer = Buffer(
            tuple(shape), DTYPES[dtype], Space(space), self.sites[site], core, name, address and tuple(address)
        )
        if start is not None:
            buffer.data = np.frombuffer(constants, buffer.dtype.numpy, buffer.size, start).reshape(shape).copy()
        return buffer

    def count(self, value: Any) -> int | None:
        return None if value is None else int(value)

    def function(self, name: str) -> str:
        if name not in FUNCTIONS:
            raise ValueError(f"there is no function {name!r}")
        return name

    def expr(self, expr: Any) -> Expr:
        if isinstance(expr, int):
            return expr
        return tuple(expr) if expr[0] == "const" else (self.function(expr[0]), *map(self.expr, expr[1:]))

    def view(self, row: list[Any]) -> View:
        buffer, dtype, shape, strides, offset, *dynamic = row
        view = retyped(self.buffers[buffer], DTYPES[dtype], tuple(shape), tuple(strides), offset)
        if dynamic:
            view.index = Index(self.view(dynamic[0]), *dynamic[1:])
        return view

    def operand(self, operand: Any) -> ops.Operand:
        if isinstance(operand, dict):
            origin = self.buffers[operand["origin"]] if "origin" in operand else None
            return ops.Iota(tuple(operand["strides"]), operand["offset"], origin)
        return operand if isinstance(operand, int | float) else self.view(operand)

    def body(self, places: list[int]) -> list[ops.Op]:
        return [self.ops[place] for place in places]


def from_plain(plain: dict[str, Any], constants: bytes) -> Program:
    """Data that is not a program raises a LookupError, a TypeError or a ValueError, here or in `verify`."""
    reader = _Reader(plain, constants)
    return Program(
        name=plain["name"],
        site=reader.sites[plain["site"]],
        cores=[reader.body(body) for body in plain["cores"]],
        schedule=reader.body(plain["schedule"]),
        arguments=[reader.buffers[place] for place in plain["arguments"]],
        outputs=[reader.buffers[place] for place in plain["outputs"]],
        returned=[reader.view(row) for row in plain["returned"]],
        max_instructions=plain["max_instructions"],
        compiler=plain["compiler"],
    )
