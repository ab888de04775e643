"""`kl.capture`: what a kernel's inner tiles held, to set against the intermediates of a reference."""

from __future__ import annotations

import collections
import dataclasses
import difflib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from kernellang.callsite import refuse, user_facing
from kernellang.comparing.subject import NoLaunch, Subject, copied, proceed
from kernellang.compilation.compiled import Compiled
from kernellang.ir.analysis.liveness import lifetimes
from kernellang.ir.inline import inline
from kernellang.ir.memory import SCRATCH, Buffer
from kernellang.ir.ops import Instruction, Loop, Op, Print
from kernellang.ir.program import Program
from kernellang.ir.ranks.linking import own_name
from kernellang.recording.scope import own_launches
from kernellang.runtime import binding
from kernellang.runtime.kernel import unbound
from kernellang.targets import arrays
from kernellang.targets.arrays import Array
from kernellang.targets.options import current_options
from kernellang.targets.selection import Target, TargetLike
from kernellang.targets.selection import target as find_target
from kernellang.tracing.call import KernelCall


class CapturedTile(np.ndarray[Any, Any]):
    """What one allocation held at its last use. `core`, `file` and `line` are those of the allocation.

    `core` is None for a tensor that the cores share.
    """

    core: int | None = None
    file: str | None = None
    line: int | None = None

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        """What is computed from it is a plain array."""
        return array[()] if return_scalar else array.view(np.ndarray)


@user_facing
@own_launches("kl.capture")
def capture(
    f: Callable[..., Any],
    *args: Any,
    names: Iterable[str] | str,
    target: TargetLike | None = None,
    kwargs: Mapping[str, Any] | None = None,
) -> dict[str, list[CapturedTile]]:
    """Runs `f(*args, **kwargs)` on copies, and gives for each named tile the arrays that its instances finally held.

    A tile goes by its `name=` or by the variable that it is assigned to. Its instances are listed launch by launch and
    core by core, in the order of their first use, and each array has the `core`, `file` and `line` of its allocation.
    """
    wanted = list(names) if isinstance(names, Iterable) and not isinstance(names, str) else [names]
    if not all(isinstance(name, str) for name in wanted):
        refuse("bad-option", f"names is {names!r}", 'list the tiles, as in names=["scores"]')
    if not callable(f):
        refuse("unsupported", f"kl.capture is given {type(f).__name__}, which it cannot call", "compile a model first")
    found: dict[str, list[CapturedTile]] = {name: [] for name in wanted}
    known: set[str] = set()

    def observe(callee: KernelCall | Compiled, named: dict[str, Any]) -> Any:
        given = callee.arrays if isinstance(callee, KernelCall) else list(named.values())
        if "tracer" in map(arrays.kind_of, given):
            raise NoLaunch
        before = {id(array): copied(array) for array in given}
        with binding.recording() as launches:
            result = proceed(callee, named)
        if isinstance(callee, Compiled) and callee.plan is not None:
            program, chosen, weights = inline(callee.trace.program), callee.target, callee.plan.weights
            inputs = [
                before[id(named[each.name])] if each.name in named else weights[each.name] for each in program.arguments
            ]
        else:
            program, chosen = launches[-1].program, launches[-1].target
            inputs = [before[id(array)] for array in launches[-1].given]
        for name, tile in _final_values(program, chosen, inputs, set(found), known):
            found[name].append(tile)
        return result

    subject = Subject(*unbound(f, args, kwargs))
    try:
        subject.run(find_target(target or (f.target if isinstance(f, Compiled) else None)), observe)
    except NoLaunch:
        advice = "pass a kernel, a compiled program, or a function that calls those outside jax.jit"
        refuse("unsupported", f"{subject.name} launches no kernel on arrays, so it has no tiles", advice)
    for name in (name for name in wanted if not found[name]):
        close = difflib.get_close_matches(str(name), known, n=1)
        choices = sorted(filter(str.isidentifier, known))
        advice = f"did you mean {close[0]!r}?" if close else f"give it name=, or choose from {choices}"
        refuse("bad-option", f"{subject.name} uses no tile named {name!r}", advice)
    return found


def _final_values(
    program: Program, chosen: Target, inputs: Sequence[Any], wanted: set[str], known: set[str]
) -> Iterator[tuple[str, CapturedTile]]:
    """Runs the program again with a print after each wanted tile's last use. Adds the names of all tiles to `known`."""
    first, last = lifetimes(program.schedule)
    variable = functools.cache(lambda site: site.variable())
    names = {
        buffer: {own_name(buffer), variable(buffer.site)} - {"", None}
        for buffer in first
        if buffer.space is not SCRATCH and buffer.size and buffer not in program.arguments
    }
    known.update(*names.values())
    tiles = sorted((each for each in names if names[each] & wanted), key=lambda each: each.core or 0)
    if not tiles:
        return
    values: dict[Buffer, Array] = {}
    after: dict[int, list[Op]] = collections.defaultdict(list)
    for tile in tiles:
        instruction = Instruction("kl.capture", "dma", tile.site, tile.core or 0)
        after[last[tile]].append(Print(instruction, (tile.whole(),), functools.partial(_keep, values, tile)))
    schedule = [each for place, op in enumerate(program.schedule) for each in (*_silenced([op]), *after.get(place, ()))]
    given = zip(inputs, program.arguments, strict=True)
    carriers = [binding.carrier_for(array, buffer, buffer.name) for array, buffer in given]
    chosen.compile(dataclasses.replace(program, schedule=schedule), current_options())(carriers)
    for tile in tiles:
        array = (
            np.array(values[tile], tile.dtype.numpy).view(tile.dtype.host).reshape(tile.user_shape).view(CapturedTile)
        )
        array.core, array.file, array.line = tile.core, tile.site.file, tile.site.line
        yield from ((name, array) for name in names[tile] & wanted)


def _keep(values: dict[Buffer, Array], tile: Buffer, printed: Sequence[Array]) -> None:
    values[tile] = printed[0]


def _silenced(body: Sequence[Op]) -> list[Op]:
    """Without the kernel's own prints, which the launch has shown already."""
    return [
        dataclasses.replace(op, body=_silenced(op.body)) if type(op) is Loop else op
        for op in body
        if type(op) is not Print
    ]
