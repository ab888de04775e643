"""`kl.function`: a helper that is traced once for each distinct call, and becomes a function of the IR.

The helper is traced on placeholders, into a template. Each call then copies the template's few operations onto its own
tensors. A barrier, an exchange, a device loop or a print cannot stand in a function, so those stay in the template,
between calls:

    load; add; barrier; load; store      ->      call part(x, t); barrier; call part#1(t, out)
"""

from __future__ import annotations

import collections
import functools
import itertools
import operator
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ParamSpec, TypeVar

from kernellang.errors import Finding, KernelError
from kernellang.ir import ops
from kernellang.ir.functions import (
    CONTROL,
    Binding,
    Call,
    Function,
    Reach,
    buffers_of,
    joined_reaches,
    reaches,
    view_reach,
)
from kernellang.ir.inline import Substitution
from kernellang.ir.memory import PSUM, Buffer
from kernellang.ir.regions import Region
from kernellang.ir.source import Site
from kernellang.tensor.tensor import NkiTensor, tensor_onto
from kernellang.tracing.builder import Builder, active, begin
from kernellang.tracing.loops import refuse_open_loop
from kernellang.tracing.signatures import (
    Opaque,
    Signature,
    are_same,
    free_variables,
    nodes,
    reads_offsets,
    with_tensors,
)

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

_CAPTURED = Finding(code="outside-kernel", message="a function uses a tensor that is not among its arguments")


@dataclass(kw_only=True)
class _Template:
    """What a call adds to its caller's trace, in terms of `params`, which were traced at the byte offsets `starts`.

    `shared` are its new shared tensors with their constant contents, `states` the engines' accumulators that it uses,
    and `summed` what matmuls, and then other engines, have written of the PSUM tiles that outlive it.
    """

    root: Site
    params: list[Buffer]
    starts: list[int]
    ops: list[ops.Op]
    result: Any
    reach: dict[Buffer, Reach]
    shared: list[tuple[Buffer, Any]]
    states: dict[str, Buffer]
    summed: dict[Buffer, tuple[Region | None, Region]]
    accumulator_lost: bool
    core: int | None

    def admits(self, signature: Signature) -> bool:
        """The range of a run-time index depends on where its view starts, so such a parameter cannot move."""
        for param, start, now in zip(self.params, self.starts, signature.starts, strict=True):
            reach = self.reach.get(param) if now != start else None
            if reach is not None and (reach.indexed or not reach.admits(param, now - start)):
                return False
        return True


def function(helper: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Makes a kernel's helper a function of the IR: its Python runs once for each distinct call in a launch.

    Calls are alike if their constants are equal, their tensors have the same shapes, strides and types, and their tiles
    start at the same place. The tensors in HBM may start anywhere. So the helper must depend on its arguments alone,
    and must change no Python object. Its instructions and their modelled time stay the same.

    Arguments and results are tensors, numbers, strings, slices, dtypes and functions of the language, in tuples, lists,
    dicts and frozen dataclasses. With any other, such as a lambda, the helper runs as if undecorated.
    """

    @functools.wraps(helper)
    def called(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        builder = active.get()
        if builder is None or builder.launch.eager is not None or builder.open_loops or builder.pinned_order:
            return helper(*args, **kwargs)
        if builder.in_older_code:  # its tiles are made at their first use, which may be inside the helper
            return helper(*args, **kwargs)
        site = begin(getattr(helper, "__name__", "function"), "sync").instruction.site
        try:
            signature = None if site is builder.launch.site else Signature(builder, (args, kwargs))
        except Opaque:
            signature = None
        template = None if signature is None else _template(builder, helper, signature, site)
        if signature is None or template is None:
            return helper(*args, **kwargs)
        return _apply(builder, template, signature, site)  # type: ignore[no-any-return]

    return called


def _template(builder: Builder, helper: Callable[..., Any], signature: Signature, site: Site) -> _Template | None:
    """None if the helper cannot be a function."""
    templates, variables = builder.launch.templates, free_variables(helper)
    if helper not in templates or not are_same(templates[helper][0], variables):
        templates[helper] = variables, {}, reads_offsets(helper)
    (_, calls, by_offsets), starts = templates[helper], tuple(signature.starts)
    context = builder.sites.levels, builder.sites.regions
    known: dict[Hashable, _Template | None] = calls.setdefault((signature.key, by_offsets and starts, context), {})
    for key in (None, builder.core, (None, starts), (builder.core, starts)):
        if key in known and ((template := known[key]) is None or template.admits(signature)):
            return template
    regions = builder.sites.regions, builder.sites.openings
    template = _trace(builder, helper, signature, site)
    if builder.sites.regions != regions[0]:  # a call would have to open or close them
        template = None
        builder.sites.set_regions(*regions)
    core = template and template.core
    known[(core, starts) if core in known else core] = template
    return template


def _trace(caller: Builder, helper: Callable[..., Any], signature: Signature, site: Site) -> _Template | None:
    builder = Builder(caller.launch, caller.core, caller)
    params = {buffer: buffer.alike(buffer.site, buffer.core) for buffer in signature.buffers}
    for buffer, param in params.items():
        param.written &= param.space is PSUM
        param.summed, param.overwritten = buffer.summed, buffer.overwritten
    builder.accumulator_lost = caller.accumulator_lost
    arguments = with_tensors(signature.tree, lambda x: tensor_onto(x, params[x.storage], 0, builder.scope))
    given, token = list(nodes(arguments)), active.set(builder)
    caller.scope.open, caller.scope.fault = False, _CAPTURED
    try:
        result = helper(*arguments[0], **arguments[1])
        refuse_open_loop(builder)
        Signature(builder, result)
    except KernelError as error:
        if error.finding is _CAPTURED:
            return None
        raise
    except (MemoryError, RecursionError):
        raise
    except Exception:  # Opaque, or the helper's own: a caller that catches it must get the instructions before it
        return None
    finally:
        active.reset(token)
        caller.scope.open, caller.scope.fault, builder.scope.open = True, None, False
    returned: list[NkiTensor] = []
    with_tensors(result, returned.append)
    is_stateful = builder.placed is not None or builder.draws_random_numbers or builder.unstarted
    if is_stateful or not are_same(given, list(nodes(arguments))):
        return None
    shared = [(buffer, buffer.data) for buffer in builder.shared]
    states = {name: view.storage for name, view in builder.engine_state.items()}
    lasting = [*params.values(), *builder.shared, *states.values(), *(x.storage for x in returned)]
    for buffer in lasting:
        buffer.data = None
    body = _outlined(builder.finish(lasting), lasting, caller.instruction)
    reach = joined_reaches((*reaches(body), *((x.storage, view_reach(x, False)) for x in returned)))
    return _Template(
        root=site,
        params=list(params.values()),
        starts=signature.starts,
        ops=body,
        result=result,
        reach=reach,
        shared=shared,
        states=states,
        summed={buffer: (buffer.summed, buffer.overwritten) for buffer in lasting if buffer.space is PSUM},
        accumulator_lost=builder.accumulator_lost,
        core=builder.core if builder.knows_its_core or any(isinstance(op, CONTROL) for op in body) else None,
    )


def _outlined(body: Sequence[ops.Op], lasting: Iterable[Buffer], call: ops.Instruction) -> list[ops.Op]:
    """A call for each run of instructions that a function can hold."""
    kept = {op.instruction for op in body if isinstance(op, CONTROL)}
    runs = [(stays, list(run)) for stays, run in itertools.groupby(body, lambda op: op.instruction in kept)]
    used = [dict.fromkeys(buffer for op in ops.walk(run) for buffer in buffers_of(op)) for _, run in runs]
    users = collections.Counter(itertools.chain(lasting, *used))
    order = {buffer: place for place, buffer in enumerate(users)}
    result: list[ops.Op] = []
    for (stays, run), buffers in zip(runs, used, strict=True):
        if stays:
            result += run
            continue
        params = sorted((buffer for buffer in buffers if users[buffer] > 1 and buffer.size), key=order.__getitem__)
        instruction = ops.Instruction(call.name, call.engine, call.site, call.core)
        callee = Function(call.name, tuple(params), run, call.site)
        result.append(Call(instruction, callee, call.site, tuple(map(Binding, params))))
    return result


def _apply(builder: Builder, template: _Template, signature: Signature, site: Site) -> Any:
    shifts = map(operator.sub, signature.starts, template.starts)
    bound = dict(zip(template.params, map(Binding, signature.buffers, shifts), strict=True))
    callers = builder.launch.inliner.callers(template.root, site)
    for buffer, data in template.shared:
        new = buffer.alike(callers.moved(buffer.site), None)
        new.data = data
        bound[buffer] = Binding(builder.share(new))
    for name, state in template.states.items():
        if name not in builder.engine_state:
            builder.engine_state[name] = state.alike(callers.moved(state.site), builder.core).whole()
        bound[state] = Binding(builder.engine_state[name].storage)
    for placeholder, (buffer, _) in bound.items():
        if (reach := template.reach.get(placeholder)) and (reach.written or reach.punned):
            reach.mark(buffer)
    substitution = Substitution(bound, builder.core, callers)
    builder.scope.ops += map(substitution.op, template.ops)
    builder.knows_its_core |= template.core is not None
    builder.accumulator_lost = template.accumulator_lost
    for buffer, regions in template.summed.items():
        tile = substitution.buffer(buffer)[0]
        tile.summed, tile.overwritten = regions
    return with_tensors(template.result, lambda x: tensor_onto(x, *substitution.buffer(x.storage), builder.scope))
