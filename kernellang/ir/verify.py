"""The verifier: whether a program keeps the rules of `kernellang.ir.ops` and `kernellang.ir.functions`.

It runs on every loaded binary. The tests also run it after each pass, through `after_pass`.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from kernellang.ir import ops
from kernellang.ir.dtypes import float32, int32, uint32
from kernellang.ir.functions import (
    CONTROL,
    Function,
    Invocation,
    buffers_of,
    functions_in,
    has_aliases,
    is_origin,
)
from kernellang.ir.memory import SHARED_HBM, Buffer, Shape, View, extent
from kernellang.ir.program import Program
from kernellang.ir.scalars import FUNCTIONS, Expr

Code = TypeVar("Code", bound=Program | Function | Sequence[ops.Op])

FARTHEST = 1 << 42  # elements or bytes: no machine has a memory that large
_FOLDS = {float32: ("add", "multiply", "maximum", "minimum"), uint32: ("bitwise_and", "bitwise_or", "bitwise_xor")}
_form = operator.attrgetter("shape", "dtype", "space", "address")

observers: list[Callable[[Any], None]] = []
"""Each is given the result of every pass. The tests put `verify` here."""


def after_pass(code: Code) -> Code:
    """Call it on the program, the function or the schedule that a pass has made."""
    for observe in observers:
        observe(code)
    return code


def verify(code: Program | Function | Sequence[ops.Op]) -> None:
    """Raises a ValueError, a TypeError or a LookupError at the first broken rule."""
    if isinstance(code, Function):
        _verify_ops(code.body, code.params)
        return
    if not isinstance(code, Program):
        _verify_bodies(code, ())
        return
    names, outputs = {each.name for each in code.arguments}, set(code.outputs)
    _require(len(names) == len(code.arguments), "two arguments have one name")
    _require(all(each in outputs for each in code.arguments if each.written), "an output is missing")
    _require(all(map(_is_view, code.returned)), "a returned view is malformed")
    _require(not any(type(op) is ops.Exchange for op in ops.walk(code.schedule)), "the schedule has an exchange")
    body = list(dict.fromkeys(op for each in (code.schedule, *code.cores) for op in each))
    _require(all(op.instruction.core < len(code.cores) for op in ops.walk(body)), "an instruction has no core")
    _verify_bodies(body, (*code.arguments, *code.outputs))


def _require(condition: object, message: str) -> None:
    if not condition:
        raise ValueError(message)


def _verify_bodies(body: Sequence[ops.Op], given: Iterable[Buffer]) -> None:
    functions = functions_in(body)
    for function in functions:
        _verify_ops(function.body, function.params)
    _verify_ops(body, ())
    if functions:
        _verify_locals(functions, {*given, *(buffer for op in ops.walk(body) for buffer in buffers_of(op))})


def _verify_ops(body: Sequence[ops.Op], params: Sequence[Buffer]) -> None:
    for op in ops.walk(body):
        if isinstance(op, Invocation):
            _verify_invocation(op)
            continue
        if not (all(map(_is_view, (*op.reads(), *op.writes()))) and _obeys_its_rule(op)):
            raise ValueError(f"the operands of {op.instruction.name} do not fit together")
        if type(op) is ops.Map:
            origins = (each.origin for each in op.operands if type(each) is ops.Iota and each.origin is not None)
            _require(all(is_origin(each) and each in params for each in origins), "an iota's origin is no parameter")
        elif type(op) is ops.Loop:
            _require(not any(isinstance(each, Invocation) for each in op.body), "a device loop has a call")


def _verify_invocation(op: Invocation) -> None:
    function = op.function
    _require(are_whole(op.count) and op.count >= 1, f"{function.name} is repeated {op.count} times")
    for param, series in zip(function.params, op.series, strict=True):
        _require(len(series.table) in (1, op.count), f"a table of {function.name} does not cover its passes")
        _require(are_whole(series.step, *(offset for _, offset in series.table)), "an offset is no whole number")
        reach = function.reach.get(param)
        for number in range(op.count) if len(series.table) > 1 else {0, min(1, op.count - 1), op.count - 1}:
            buffer, offset = series.at(number)
            _require(_form(buffer) == _form(param), f"a buffer does not fit a parameter of {function.name}")
            if reach is not None:
                _require(reach.admits(buffer, offset), f"{function.name} reaches outside a buffer")
                _require(buffer.written or not reach.written, f"{function.name} writes a read-only buffer")
    _require(not has_aliases(op), f"{function.name} writes a buffer that is bound to two of its parameters")


def _verify_locals(functions: Sequence[Function], outside: set[Buffer]) -> None:
    for function in functions:
        _require(not any(isinstance(op, CONTROL) for op in function.body), f"{function.name} has control flow")
        params = set(function.params)
        _require(len(params) == len(function.params), f"{function.name} has a parameter twice")
        own = {buffer for op in function.body for buffer in buffers_of(op) if not is_origin(buffer)} - params
        _require(own.isdisjoint(outside), f"a local of {function.name} is used outside it")
        _require(all(buffer.space is not SHARED_HBM for buffer in own), f"{function.name} has a shared local")
        outside |= own


def are_whole(*numbers: Any) -> bool:
    return all(type(number) is int and -FARTHEST < number < FARTHEST for number in numbers)


def is_shape(shape: Shape) -> bool:
    return all(type(size) is int and 0 <= size < FARTHEST for size in shape)


def _is_view(view: View) -> bool:
    if not (is_shape(view.shape) and are_whole(*view.strides, view.offset) and view.ndim == len(view.strides)):
        return False
    low, high = extent(view.shape, view.strides)
    if view.size and not 0 <= view.offset + low <= view.offset + high < view.storage.nbytes // view.dtype.itemsize:
        raise ValueError(f"a view reaches outside {view.storage.label}")
    if (index := view.index) is None:
        return True
    return are_whole(index.scale, index.limit) and index.values.dtype.kind == "int" and index.values.shape == view.shape


def _is_expression(expr: Expr, operands: int, domain: str) -> bool:
    if isinstance(expr, int):
        return 0 <= expr < operands
    name, *arguments = expr
    if name == "const":
        return len(arguments) == 1 and _is_number(arguments[0], domain)
    fits = FUNCTIONS[name].arity == len(arguments) and FUNCTIONS[name].domain in (domain, "both")
    return fits and all(_is_expression(each, operands, domain) for each in arguments)


def _is_number(value: Any, domain: str) -> bool:
    return isinstance(value, int | float) and (domain == "float" or -FARTHEST < value < FARTHEST)


def _is_operand(operand: ops.Operand, dst: View, domain: str) -> bool:
    if isinstance(operand, ops.Iota):
        return are_whole(*operand.strides, operand.offset) and len(operand.strides) == dst.ndim
    return operand.shape == dst.shape if isinstance(operand, View) else _is_number(operand, domain)


def _obeys_its_rule(op: ops.Op) -> bool:
    """The rules are those of `kernellang/ir/ops.py`."""
    match op:
        case ops.Copy():
            return op.dst.shape == op.src.shape
        case ops.Map():
            domain = {float32: "float", int32: "int", uint32: "int"}[op.compute]
            fit = all(_is_operand(each, op.dst, domain) for each in op.operands)
            return fit and _is_expression(op.expr, len(op.operands), domain)
        case ops.Reduce():
            sizes = zip(op.dst.shape, op.src.shape, strict=True)
            return op.function in _FOLDS[op.compute] and all(kept in (1, size) for kept, size in sizes)
        case ops.Scan():
            rows, _ = op.dst.shape
            return op.dst.shape == op.first.shape == op.second.shape and op.initial.shape == (rows, 1)
        case ops.Matmul():
            (depth, rows), (_, columns) = op.stationary.shape, op.moving.shape
            return (op.moving.shape[0], *op.dst.shape) == (depth, rows, columns) and op.lanes in (0, 1, 2, 4)
        case ops.Sort():
            (rows, count), (_, length) = op.dst.shape, op.src.shape
            return rows == op.src.shape[0] and count <= length
        case ops.Collective():
            ranks = sorted(rank for group in op.groups for rank in group if rank != ops.NOBODY)
            is_plain = all(view.index is None for view in (*op.srcs, *op.dsts))
            return is_plain and bool(op.dsts) and ranks == list(range(len(ranks)))
        case ops.Loop():
            return bool(op.conditions) and all(each.size == 1 for each in op.conditions)
        case ops.Print():
            return bool(op.values)
    return True
