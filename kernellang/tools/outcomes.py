"""Running the two sides of a comparison on copies of the arguments, and naming what each produced."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from kernellang.callsite import refuse
from kernellang.errors import KernelError
from kernellang.ir.memory import View
from kernellang.ir.program import Program
from kernellang.runtime import arrays, binding, writes
from kernellang.runtime.arrays import Array
from kernellang.runtime.compiled import Compiled
from kernellang.runtime.partials import unbound
from kernellang.runtime.targets import Target
from kernellang.tools import tolerance
from kernellang.tools.device_put import device_put
from kernellang.tools.noise import measure_noise
from kernellang.tracing.call import Call
from kernellang.tracing.kernel import Kernel
from kernellang.tracing.trees import named_arrays, replace_leaves


@dataclass(frozen=True)
class Outcome:
    """By name, the results and the arguments that were changed."""

    results: dict[str, Array]
    changed: dict[str, Array]


@dataclass(frozen=True)
class Run(Outcome):
    """An outcome on a target. `origins` says which view of which program a name is, where a launch gave it as it is.

    `rtols` allows for the roundings on the way to each name. `returned` maps the results that are whole
    arguments to those. `replay` is the only launch, with its inputs. `of_largest` is as `tolerance.choose` takes it.
    `noise` measures how far each result moves when the arguments move by a rounding, where products are that coarse.
    """

    target: Target
    rtols: dict[str, float]
    origins: dict[str, tuple[Program, View]] = field(default_factory=dict)
    returned: dict[str, str] = field(default_factory=dict)
    replay: tuple[Program, list[Array]] | None = None
    cores: int = 1
    of_largest: dict[str, float] = field(default_factory=dict)
    noise: Callable[[], Mapping[str, float]] = dict


class NoLaunch(Exception):
    """The function launches no kernel on arrays, so it is a model."""


class Subject:
    """What is compared, with its arguments: a kernel, a compiled kernel, or a function that launches kernels."""

    def __init__(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        function, args, kwargs = unbound(function, args, kwargs)
        self.function = function
        self._call = call = Call(function, None, args, kwargs)
        require_values(call.kinds)
        self._names = [f"argument {name}" for name in call.array_names()]
        self.originals = {
            name: np.array(arrays.to_numpy(array)) for name, array in zip(self._names, call.arrays, strict=True)
        }

    @property
    def name(self) -> str:
        if isinstance(self.function, Compiled):
            program = self.function.trace.program
            return program.name + (f"[{len(program.cores)}]" if len(program.cores) > 1 else "")
        grid = getattr(self.function, "grid", None)
        return getattr(self.function, "__name__", "the function") + (f"[{grid}]" if grid else "")

    def _on_copies(self, target: Target | None) -> tuple[dict[str, Any], list[Any], dict[str, Any]]:
        made: dict[Any, Any] = {}  # two objects over the same elements are one tensor in a launch, and stay so
        copies = [
            made.setdefault(writes.layout(arrays.to_numpy(array)), _copy(array, target))
            if arrays.is_mutable_array(array)
            else _copy(array, target)
            for array in self._call.arrays
        ]
        return (
            dict(zip(self._names, copies, strict=True)),
            *self._call.substitute(lambda number, name: copies[number]),
        )

    def _changed(self, copies: dict[str, Any]) -> dict[str, Array]:
        now = {name: arrays.to_numpy(array) for name, array in copies.items()}
        return {name: array for name, array in now.items() if array.tobytes() != self.originals[name].tobytes()}

    def expected(self, reference: Any) -> Outcome:
        if not callable(reference):
            return Outcome(_on_host(named_arrays(reference, "result")), {})
        copies, args, kwargs = self._on_copies(None)
        args, kwargs = _taken_by(reference, args, kwargs)
        return Outcome(_on_host(named_arrays(reference(*args, **kwargs), "result")), self._changed(copies))

    def run(self, target: Target) -> Run:
        copies, args, kwargs = self._on_copies(target)
        function = self.function.for_target(target) if isinstance(self.function, Compiled) else self.function
        try:
            with target, binding.recording() as launches:
                results = named_arrays(function(*args, **kwargs), "result")
        except KernelError as error:
            if error.code != "outside-kernel" or isinstance(function, Kernel | Compiled) or launches:
                raise
            self.function = Kernel(function)  # it calls instructions itself, so it is a kernel without its decorator
            return self.run(target)
        except (TypeError, AttributeError, IndexError) as problem:  # JAX code need not run on NumPy's arrays
            if launches or isinstance(function, Kernel | Compiled):
                raise
            raise NoLaunch from problem
        if not launches or any(arrays.kind_of(array) == "tracer" for launch in launches for array in launch.given):
            raise NoLaunch
        origins, written = _origins(launches, results, copies)
        changed = self._changed(copies) | _on_host({name: copies[name] for name in written})
        whole = {view.storage: name for name, (_, view) in origins.items() if name in copies}
        returned = {
            name: whole[view.storage]
            for name, (_, view) in origins.items()
            if name in results and view.storage in whole and view.size == view.storage.size
        }
        rtols = _default_rtols(launches, target, origins, [*results, *copies])
        cores = max(len(launch.program.cores) for launch in launches)
        replay = self._replay(launches[0], copies) if len(launches) == 1 else None
        run = Run(_on_host(results), changed, target, rtols, origins, returned, replay, cores)
        return replace(run, noise=functools.cache(lambda: self._noise(function, run))) if target.tolerance else run

    def _noise(self, function: Callable[..., Any], run: Run) -> dict[str, float]:
        def results(given: Mapping[str, Array]) -> dict[str, Array]:
            args, kwargs = self._call.substitute(lambda number, name: given[self._names[number]])
            with run.target:
                return _on_host(named_arrays(function(*args, **kwargs), "result"))

        return measure_noise(results, self.originals, run.results)

    def _replay(self, launch: binding.Launched, copies: dict[str, Any]) -> tuple[Program, list[Array]]:
        before = {id(array): self.originals[name] for name, array in copies.items()}
        given = zip(launch.given, launch.program.arguments, strict=True)
        return launch.program, [
            arrays.to_carrier(before.get(id(array), array), buffer.dtype) for array, buffer in given
        ]


def _default_rtols(
    launches: list[binding.Launched], target: Target, origins: dict[str, tuple[Program, View]], names: list[str]
) -> dict[str, float]:
    """Between launches, data flows through Python unseen, so any output of any of them may have gone into a name."""
    tables = [(launch.program, tolerance.relative_errors(launch.program, target)) for launch in launches]
    anywhere = max((table[buffer] for program, table in tables for buffer in program.outputs), default=0.0)
    alone = len(tables) == 1
    return {name: tables[0][1][origins[name][1].storage] if alone and name in origins else anywhere for name in names}


def _origins(
    launches: list[binding.Launched], results: dict[str, Any], copies: dict[str, Any]
) -> tuple[dict[str, tuple[Program, View]], list[str]]:
    """Also gives the arguments that a launch wrote in place."""
    views: dict[int, tuple[Program, View]] = {}
    written = set()
    for launch in launches:
        program = launch.program
        for array, buffer in zip(launch.given, program.arguments, strict=True):
            if buffer.written and arrays.kind_of(array) != "jax":
                written.add(id(array))
            if buffer.written or id(array) not in views:
                views[id(array)] = program, buffer.whole()
        views |= {id(array): (program, view) for array, view in zip(launch.results, program.returned, strict=True)}
    origins = {name: views[id(array)] for name, array in (results | copies).items() if id(array) in views}
    return origins, [name for name, array in copies.items() if id(array) in written]


def require_values(kinds: Iterable[arrays.Kind | None]) -> None:
    if {"shape", "tracer"}.intersection(kinds):
        refuse("bad-argument", "kl.compare needs values, not shapes or JAX tracers", "pass real arrays")


def copied(tree: Any) -> Any:
    """The tree with a copy of each array that can change. A device array comes to the host."""
    return replace_leaves(tree, "", lambda leaf, _: None if arrays.kind_of(leaf) is None else _copy(leaf, None))


def _copy(array: Any, target: Target | None) -> Any:
    kind = arrays.kind_of(array)
    if kind == "device" and target is not None:
        return device_put(array, target=target)
    return array.detach().clone() if kind == "torch" else array if kind == "jax" else np.array(array)


def _on_host(named: dict[str, Any]) -> dict[str, Array]:
    return {name: arrays.to_numpy(array) for name, array in named.items()}


def _taken_by(
    function: Callable[..., Any], args: list[Any], kwargs: dict[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    """The arguments without the constants, such as tile sizes, that the function has no parameter for."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # a function written in C
        return args, {}
    kinds = [parameter.kind for parameter in parameters]
    if inspect.Parameter.VAR_POSITIONAL not in kinds:
        room = kinds.count(inspect.Parameter.POSITIONAL_ONLY) + kinds.count(inspect.Parameter.POSITIONAL_OR_KEYWORD)
        args = args[:room]
    if inspect.Parameter.VAR_KEYWORD not in kinds:
        kwargs = {each.name: kwargs[each.name] for each in parameters if each.name in kwargs}
    return args, kwargs
