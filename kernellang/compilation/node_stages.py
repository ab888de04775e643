"""The part of each stage that belongs to one node of a model."""

from __future__ import annotations

import dataclasses
import difflib
import functools
from collections.abc import Iterable, Iterator

from kernellang.compilation.compiled import Compiled, Stages
from kernellang.errors import Finding, KernelError
from kernellang.ir.functions import Invocation
from kernellang.ir.inline import Inliner
from kernellang.ir.ops import Op


def node_stages(compiled: Compiled, node: str) -> Stages:
    """Nodes that were fused share their kernel and its IR. A machine's instructions interleave, so none are given."""
    if (plan := compiled.plan) is None:
        raise KernelError(Finding(code="bad-option", message="this is a kernel, and only a model has nodes"))
    names = [record.node for record in plan.placement]
    if node not in names:
        close = difflib.get_close_matches(node, names, n=3)
        advice = f"did you mean {' or '.join(close)}?" if close else "the stage onnx names them all"
        raise KernelError(Finding(code="bad-option", message=f"the model has no node {node!r}", help=advice))
    launches = [launch for launch in plan.launches if node in launch.nodes]
    sharing, graph = {name for each in launches for name in each.nodes}, "\n\n".join(each.text for each in launches)
    is_shown, inliner = functools.cache(lambda site: site.node in sharing), Inliner()

    def shown(body: Iterable[Op]) -> Iterator[Op]:
        """All of a call belongs to its caller's node. One without a caller can hold the work of several."""
        for op in body:
            if not isinstance(op, Invocation):
                yield from [op] * is_shown(op.instruction.site)
            elif op.caller is not None:
                yield from [op] * is_shown(op.caller)
            else:
                yield from shown(inner for call in op.calls() for inner in inliner.body(call))

    def onnx() -> str:
        return plan.node_texts().get(node, "")

    def ir() -> str:
        program = compiled.trace.program
        cores = [list(shown(body)) for body in program.cores]
        return str(dataclasses.replace(program, cores=cores, arguments=[], returned=[])).removesuffix("\nreturn")

    idle = f"no kernel runs for {node}: it is a view, a constant or unused"
    return Stages({"onnx": onnx, "graph": lambda: graph or idle, "ir": lambda: ir() if graph else idle})
