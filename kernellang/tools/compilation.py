"""`kl.compile`, `kl.device_put` and `kl.profile`."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from kernellang.callsite import refuse, user_facing
from kernellang.runtime import arrays, launch, targets
from kernellang.runtime.compiled import Compiled, Interface, constant_text
from kernellang.runtime.device import Hint
from kernellang.runtime.device_array import DeviceArray, Memory
from kernellang.runtime.host_device import device_of
from kernellang.runtime.options import current_options
from kernellang.runtime.profile import Profile
from kernellang.tracing.call import Call, array_signature
from kernellang.tracing.kernel import Kernel, as_call
from kernellang.tracing.trees import replace_leaves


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
    """Compiles a kernel, or `kernel[n]`, for arguments like `sample`. Shapes can stand in for arrays.

    donate: the arguments, by position or name, whose device arrays the kernel may change in place.
    hints: records such as `{"trigger": "scores", "layout": "((3:4),(4:1))"}`, which select tiles by their `name=`.
    """
    kernel, bound = source, 0
    while isinstance(kernel, functools.partial):
        bound += len(kernel.args)
        kernel = kernel.func
    if not isinstance(kernel, Kernel):
        refuse("unsupported", f"only a kernel can be compiled, not {source!r}", "decorate the function with @kl.jit")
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
        trace = launch.prepare(call, chosen, options).trace
        interface = Interface(
            positional=names[bound:],
            constants={name: constant_text(value) for name, value in named.items()},
            donated=_donated(donate, names[bound:], [buffer.name for buffer in trace.program.arguments]),
        )
        with launch.collector_paused():
            built = device_of(chosen).build(trace.program, options, list(map(_hint, hints or ())))
    return Compiled(target=chosen, trace=trace, interface=interface, options=options, built=built)


def _donated(donate: Any, positional: list[str], tensors: list[str]) -> list[str]:
    result = []
    for choice in [donate] if isinstance(donate, int | str) else donate or ():
        name = dict(enumerate(positional)).get(choice) if isinstance(choice, int) else choice
        inside = [tensor for tensor in tensors if re.match(rf"{re.escape(str(name))}($|[\[.])", tensor)]
        if not inside:
            refuse(
                "bad-argument", f"donate names {choice!r}, which is no array", f"the arrays are {', '.join(tensors)}"
            )
        result += inside
    return result


def _hint(record: Any) -> Hint:
    keys = [field.name for field in dataclasses.fields(Hint)]
    is_record = isinstance(record, Mapping) and all(isinstance(value, str) for value in record.values())
    if not is_record or "trigger" not in record or len(record) < 2 or not record.keys() <= set(keys):
        advice = 'hints is a list of records such as {"trigger": "scores", "layout": "((3:4),(4:1))"}'
        refuse("bad-hint", f"{record!r} is not a hint", advice)
    return Hint(**record)


@user_facing
def device_put(x: Any, *, target: targets.TargetLike | None = None) -> Any:
    """A copy of an array, or of each array in a tuple, list or dict, that stays on the target's device."""
    chosen = targets.target(target)

    def put(array: Any, name: str) -> DeviceArray | None:
        if arrays.kind_of(array) is None:
            return None
        if arrays.kind_of(array) in ("shape", "tracer"):
            refuse("bad-argument", f"argument {name} has no data", "pass a NumPy, JAX or torch array")
        _, shape, dtype = array_signature(name, array)
        resident = device_of(chosen).put(arrays.to_carrier(array, dtype), dtype, name)
        return DeviceArray(Memory(chosen, resident), shape, dtype.host)

    if np.isscalar(x):
        refuse("bad-argument", f"{x!r} is not an array", "a number is a constant: pass it to the kernel as it is")
    return replace_leaves(x, "x", put)


@user_facing
def profile(
    f: Any, *args: Any, target: targets.TargetLike | None = None, kwargs: Mapping[str, Any] | None = None
) -> Profile:
    """The modelled cost of one call of a kernel, or of what `kl.compile` gave. Nothing runs, so shapes will do."""
    if isinstance(f, Compiled):
        return f.for_target(targets.target(target or f.target)).profile()
    return compile(f, *args, target=target, kwargs=kwargs).profile()
