"""`kl.compile`, `kl.device_put` and `kl.profile`."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import os
from collections.abc import Iterable, Mapping
from typing import Any

from kernellang.callsite import refuse, user_facing
from kernellang.frontends.sources import import_source
from kernellang.profiling.phases import Stopwatch
from kernellang.runtime import launch, targets
from kernellang.runtime.compiled import Compiled, Interface, constant_text
from kernellang.runtime.device import Hint
from kernellang.runtime.host_device import device_of
from kernellang.runtime.options import current_options
from kernellang.tools.device_put import device_put as device_put
from kernellang.tools.donation import donated_groups
from kernellang.tools.model_compilation import compile_model
from kernellang.tracing.call import Call
from kernellang.tracing.kernel import Kernel, as_call


@dataclasses.dataclass(frozen=True)
class _Shaped:
    shape: tuple[int, ...]
    dtype: Any


@user_facing
def compile(
    source: Any,
    *sample: Any,
    cores: int | None = None,
    precision: str | None = None,
    donate: Iterable[int | str] | int | str | None = (),
    hints: Iterable[Mapping[str, str]] | None = None,
    target: targets.TargetLike | None = None,
    kwargs: Mapping[str, Any] | None = None,
) -> Compiled:
    """Compiles a kernel, a function, a torch module or an ONNX model for arguments like `sample`.

    Shapes can stand in for arrays.
    cores: the number of logical cores. A model uses all by default, and a kernel those in its brackets.
    precision: "16" narrows a model's matrix operands and edges. Sums stay in float32.
    donate: the arguments, by position or name, that are updated in place.
    hints: records such as `{"trigger": "Softmax", "location": "dram"}`. They select a model's nodes by operator or
        name, and a kernel's tiles by their `name=`.
    """
    if isinstance(hints, Mapping | str | os.PathLike):
        refuse("bad-hint", f"hints is {hints!r}", "give a list of records")
    chosen_hints = list(map(as_hint, hints or ()))
    if isinstance(source, Compiled):
        refuse("unsupported", f"{source!r} is compiled already", "call it, or move it with .for_target(kl.target(...))")
    kernel, bound = source, 0
    while isinstance(kernel, functools.partial):
        bound += len(kernel.args)
        kernel = kernel.func
    if not isinstance(kernel, Kernel):
        donate = donate if isinstance(donate, int | str | Mapping) else list(donate or ())
        watch = Stopwatch("front end")
        with targets.target(target) as chosen:
            imported = import_source(source, sample, kwargs or {})
        model = compile_model(
            imported,
            target=chosen,
            cores=cores,
            precision=precision,
            donate=donate,
            hints=chosen_hints,
            progress=lambda phase, done, total: watch.begin(phase),
        )
        return dataclasses.replace(model, phases=watch.phases())
    if precision is not None:
        refuse("unsupported", "a kernel chooses its own dtypes, so precision= cannot apply", "leave it out")
    if cores is not None and kernel.grid not in (None, cores):
        refuse("bad-launch", f"cores is {cores}, and the kernel's brackets say {kernel.grid}", "give one of the two")
    given = as_call(source, sample, kwargs)
    given.signatures()
    # Each use of an array is its own tensor, even where the sample repeats one.
    args, keywords = given.substitute(
        lambda number, name: _Shaped(tuple(given.arrays[number].shape), given.arrays[number].dtype)
    )
    call = Call(
        kernel.func, kernel.grid if cores is None else kernel[cores].grid, tuple(args), keywords, takes_shapes=True
    )
    parameters = inspect.signature(kernel.func).parameters.values()
    defaults = {each.name: each.default for each in parameters if each.default is not each.empty}
    names = call.positional_names()
    named = defaults | dict(zip(names, args, strict=True)) | keywords
    names += [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD and each.name not in names]
    with targets.target(target) as chosen:
        options = current_options()._replace(eager=False)
        watch = Stopwatch("tracing and checks")
        trace = launch.prepare(call, chosen, options).trace
        groups = donated_groups(donate, names[bound:], [buffer.name for buffer in trace.program.arguments])
        interface = Interface(
            positional=names[bound:],
            constants={name: constant_text(value) for name, value in named.items()},
            donated=[name for group in groups.values() for name in group],
        )
        watch.begin(f"lowering for {chosen.name}")
        with launch.collector_paused():
            built = device_of(chosen).build(trace.program, options, chosen_hints)
    return Compiled(
        target=chosen, trace=trace, interface=interface, options=options, built=built, phases=watch.phases()
    )


def as_hint(record: Any) -> Hint:
    keys = [field.name for field in dataclasses.fields(Hint)]
    is_record = isinstance(record, Mapping) and all(isinstance(value, str) for value in record.values())
    if not is_record or "trigger" not in record or len(record) < 2 or not record.keys() <= set(keys):
        advice = (
            'hints is a list of records such as {"trigger": "Softmax", "location": "dram"}, with a location or a layout'
        )
        refuse("bad-hint", f"{record!r} is not a hint", advice)
    return Hint(**record)


def profile(*args: Any, **kwargs: Any) -> Any:
    from kernellang.tools.profile import profile

    return profile(*args, **kwargs)
