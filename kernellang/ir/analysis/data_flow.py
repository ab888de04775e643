"""Flow-insensitive data dependence between buffers: which buffers' contents can reach which, through calls too.

t = copy x; u = map exp(t); out = copy u; log = copy y        ->      out depends on u, t and x
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from kernellang.ir.analysis.accesses import per_function
from kernellang.ir.functions import Function, Invocation
from kernellang.ir.memory import Buffer
from kernellang.ir.ops import Iota, Map, Op, walk

BufferGraph = dict[Buffer, set[Buffer]]


def direct_inputs(body: Iterable[Op]) -> BufferGraph:
    """For each buffer that is written, the buffers that its writers use. An iota uses its origin."""
    graph: BufferGraph = {}
    for op in walk(body):
        if isinstance(op, Invocation):
            written = [param for param, reach in op.function.reach.items() if reach.written]
            for bound in distinct_bindings(op):
                for param in written:
                    graph.setdefault(bound[param], set()).update(
                        bound[each] for each in parameter_inputs(op.function, param)
                    )
            continue
        for dst in op.writes():
            inputs = graph.setdefault(dst.storage, set())
            inputs.update([view.storage for view in op.reads()])
            if type(op) is Map:
                inputs.update([each.origin for each in op.operands if type(each) is Iota and each.origin is not None])
    return graph


def distinct_bindings(op: Invocation) -> Iterator[dict[Buffer, Buffer]]:
    """The buffer of each parameter: once, or with tables for each pass."""
    series = op.series
    for number in range(max((len(table) for table, _ in series), default=1)):
        yield {param: each.at(number).buffer for param, each in zip(op.function.params, series, strict=True)}


def transposed(graph: BufferGraph) -> BufferGraph:
    """For each buffer, those that it is an input of."""
    users: BufferGraph = {}
    for buffer, inputs in graph.items():
        for each in inputs:
            users.setdefault(each, set()).add(buffer)
    return users


def reachable(graph: BufferGraph, roots: Iterable[Buffer]) -> set[Buffer]:
    """The roots, and all that edges lead to from them."""
    found = set(roots)
    pending = list(found)
    while pending:
        new = graph.get(pending.pop(), set()) - found
        found |= new
        pending += new
    return found


@per_function
def function_graph(function: Function) -> BufferGraph:
    return direct_inputs(function.body)


@per_function
def parameter_inputs(function: Function, param: Buffer) -> set[Buffer]:
    """The parameters that a parameter depends on, with itself."""
    return reachable(function_graph(function), [param]).intersection(function.params)
