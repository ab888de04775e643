"""A model that was compiled for one target and one set of shapes."""

from __future__ import annotations

import dataclasses
import functools
import math
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np

from kernellang.callsite import refuse, user_facing
from kernellang.compilation.compiled import Compiled, Stages
from kernellang.compilation.model_placement import place_nodes
from kernellang.files import PathLike
from kernellang.frontends.imported import Imported
from kernellang.frontends.model import PlannedModel, Request, Result
from kernellang.ir.memory import Buffer
from kernellang.profiling.phases import Stopwatch
from kernellang.runtime import binding, ports, writes
from kernellang.runtime.host_device import device_of, put_array
from kernellang.runtime.ports import Port
from kernellang.targets import arrays
from kernellang.targets.arrays import Array
from kernellang.targets.device import Placement, Resident
from kernellang.targets.device_array import DeviceArray, Memory
from kernellang.targets.selection import Target
from kernellang.tracing.trace import Output
from kernellang.tracing.trees import replace_leaves


@dataclass(frozen=True, kw_only=True)
class Origin:
    """What a model was compiled from. `recompile` compiles it again with other keywords of `compile_model`."""

    imported: Imported
    request: Request
    recompile: Callable[..., CompiledModel]


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class CompiledModel(Compiled):
    """Takes arguments like the sample, and gives `kl.DeviceArray`s. The weights go to the device on the first call.

    The `Output`s of `trace.result` number `plan.results`, and `replaced` maps such numbers to the inputs that take
    those values. `contiguous` is as in `Imported`. A model that was loaded from a binary has no `origin`.
    """

    plan: PlannedModel
    inputs: Mapping[str, Port]
    by_name: bool
    replaced: Mapping[int, str]
    contiguous: Mapping[str, bool]
    precision: str | None
    onnx_text: Callable[[], str]
    origin: Origin | None = None
    _kind: ClassVar[str] = "model"
    _weights: dict[str, Resident] = field(default_factory=dict, init=False)
    _lock: threading.Lock = field(default_factory=threading.Lock, init=False)

    def named_arguments(self, args: Sequence[Any], kwargs: Mapping[str, Any], whole: bool = True) -> dict[str, Any]:
        if not self.by_name:
            args, kwargs = ports.with_scalars_as_arrays((args, kwargs))
            return super().named_arguments(args, kwargs, whole)
        given = ports.by_name(args, kwargs, self.interface.positional)
        self._match_names(given, whole)
        return {name: ports.as_array(value, name, self.inputs[name].dtype) for name, value in given.items()}

    def signatures(self) -> dict[str, Port]:
        return dict(self.inputs)

    def _takes(self, port: Port, dtype: Any) -> bool:
        return port.takes(dtype)

    @user_facing
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        result = super().__call__(*args, **kwargs)
        if self.origin is None or self.origin.imported.write_back is None:
            return result
        return self.origin.imported.write_back(
            dict(zip(self.interface.positional, args, strict=False)) | kwargs, result
        )

    def run_named(self, named: Mapping[str, Any]) -> Any:
        results, _ = self.run_exposed(named)
        return replace_leaves(
            self.trace.result, "", lambda leaf, _: results[leaf.number] if type(leaf) is Output else None
        )

    def run_exposed(self, named: Mapping[str, Any]) -> tuple[list[DeviceArray], dict[str, DeviceArray]]:
        """The model's outputs in order, and the values that the plan exposes by name."""
        self._check_arguments(named)
        program, donated = self.trace.program, set(self.replaced.values())
        weights = self._resident_weights()
        inputs = [
            weights[each.name] if each.name in weights else self._input(named[each.name], each)
            for each in program.arguments
        ]
        in_place = [
            number
            for number, buffer in enumerate(program.arguments)
            if buffer.written and buffer.name in donated and not isinstance(inputs[number], np.ndarray)
        ]
        with binding.restored_on_failure([named[program.arguments[number].name] for number in in_place]):
            produced = self.built.run(inputs, in_place)
            for requirement in self.plan.requirements:
                if produced[requirement.number].read().any():
                    requirement.refuse()
            self._check_results(named, produced)
        results, taken = {}, set()
        # Results that are one buffer part here, so that donating one of them later leaves the others alone.
        for position in sorted(range(len(self.plan.results)), key=lambda position: position not in self.replaced):
            result = self.plan.results[position]
            array = self._array(result, produced)
            if result.number in taken:
                array = put_array(np.asarray(array), "a result", self.target)
            taken.add(result.number)
            results[position] = _update(named[self.replaced[position]], array) if position in self.replaced else array
        exposed = {name: self._array(result, produced) for name, result in self.plan.exposed.items()}
        return [results[position] for position in sorted(results)], exposed

    def _check_results(self, named: Mapping[str, Any], produced: Sequence[Resident]) -> None:
        def read() -> list[Array]:
            return [np.asarray(self._array(each, produced)) for each in self.plan.results]

        ports.refuse_lost_range(named, read)
        if self.precision == "16":
            ports.refuse_narrowed_masks(named, read)

    def _check_arguments(self, named: Mapping[str, Any]) -> None:
        self._match_signatures(named)
        for name, array in named.items():
            if arrays.kind_of(array) in ("shape", "tracer"):
                refuse("bad-argument", f"argument {name} has no data", "under JAX, call the function itself")
            binding.require_no_gradient(array, name)
        ports.refuse_lost_differences(named)
        for name, values in self.plan.fixed.items():
            given = arrays.to_numpy(named[name]).astype(values.dtype if values.dtype.kind == "f" else np.int64)
            if not np.array_equal(given.ravel(), values.ravel(), equal_nan=True):
                message = f"argument {name} is {given.tolist()}, and was compiled in as {values.tolist()}"
                refuse("bad-argument", message, "it decides a shape, so compile the model again for this value")
        for name, from_start in self.contiguous.items():
            array = named[name]
            if arrays.kind_of(array) == "torch" and (
                not array.is_contiguous() or (from_start and array.storage_offset())
            ):
                message = (
                    f"argument {name} is a strided view, and what torch does here depends on how it lies in memory"
                )
                advice = (
                    "pass a contiguous copy; as_strided, and a change through reshape or contiguous, see the layout"
                )
                refuse("bad-argument", message, advice)
        names, donated = list(self.inputs), set(self.replaced.values())
        for name in self._changed_in_place:
            if not _can_change(named[name]) or _is_broadcast(named[name]):
                message = f"the model changes argument {name} in place, and it is read-only, broadcast or a JAX array"
                refuse("bad-argument", message, "pass a tensor of its own, or work on a clone inside the model")
        changed = {number for number, name in enumerate(names) if name in donated and _can_change(named[name])}
        for first, second in writes.overlapping([named[name] for name in names], changed):
            message = f"arguments {names[first]} and {names[second]} overlap in memory, and one of them is changed"
            refuse("bad-argument", message, "pass a copy of one")

    @functools.cached_property
    def _changed_in_place(self) -> list[str]:
        """The inputs whose new value is no part of the result, so that it reaches the caller only through them."""
        returned = set()
        replace_leaves(
            self.trace.result, "", lambda leaf, _: returned.add(leaf.number) if type(leaf) is Output else None
        )
        return [name for number, name in self.replaced.items() if number not in returned]

    @user_facing
    def save(self, path: PathLike) -> None:
        if self.origin is not None and self.origin.imported.write_back is not None:
            message = "the model changes a list, a dict or an object among its arguments, which a binary cannot repeat"
            refuse("unsupported", message, "change their tensors in place, as a StaticCache does, or return new ones")
        super().save(path)

    def host_weights(self) -> Iterator[tuple[Buffer, Array]]:
        for buffer in self.trace.program.arguments:
            if buffer.name not in self.inputs:
                yield buffer, self._carrier(self.plan.weights[buffer.name], buffer, f"the weight {buffer.name}")

    def _resident_weights(self) -> Mapping[str, Resident]:
        with self._lock:
            if not self._weights:
                put = device_of(self.target).put
                self._weights.update(
                    {each.name: put(host, each.dtype, each.name) for each, host in self.host_weights()}
                )
        return self._weights

    def _input(self, array: Any, buffer: Buffer) -> Any:
        resident = self._resident(array, buffer)
        return self._carrier(array, buffer, f"argument {buffer.name}") if resident is None else resident

    @staticmethod
    def _carrier(array: Any, buffer: Buffer, label: str) -> Array:
        return arrays.to_carrier(ports.narrowed(arrays.to_numpy(array), label).reshape(buffer.shape), buffer.dtype)

    def _array(self, result: Result, produced: Sequence[Resident]) -> DeviceArray:
        dtype = np.dtype(result.dtype)
        if not math.prod(result.shape):
            return put_array(np.empty(result.shape, dtype), "a result", self.target)
        held = self.trace.program.outputs[result.number].dtype.host
        return DeviceArray(Memory(self.target, produced[result.number]), result.shape, dtype, held)

    @functools.cached_property
    def stages(self) -> Mapping[str, str]:
        ours = {"onnx": self.onnx_text, "graph": lambda: self.plan.text, "ir": self.trace.program.__str__}
        return Stages({**ours, **self.built.stages()})

    @property
    def placement(self) -> list[Placement]:
        """A record for each node. The target has the last word on where it runs."""
        return place_nodes(self.plan, self.built.placement() if self.target.device else ())

    def _moved_to(self, target: Target) -> CompiledModel:
        """The model planned anew for another target. One from a binary keeps its plan, which must suit the target."""
        if self.origin is None:
            return super()._moved_to(target)
        watch = Stopwatch(f"planning and lowering for {target.name}")
        return dataclasses.replace(self.origin.recompile(target=target), phases=watch.phases())


def _can_change(array: Any) -> bool:
    """A JAX array is a value, and so is a read-only NumPy array."""
    return array.flags.writeable if isinstance(array, np.ndarray) else arrays.kind_of(array) != "jax"


def _is_broadcast(array: Any) -> bool:
    if not arrays.is_mutable_array(array):
        return False
    host = arrays.to_numpy(array)
    return host.size > 0 and any(not step and size > 1 for step, size in zip(host.strides, host.shape, strict=True))


def _update(donated: Any, new: DeviceArray) -> DeviceArray:
    if isinstance(donated, DeviceArray):
        if donated.held != new.held:
            new = put_array(np.asarray(new).astype(donated.held), "a result", new.memory.target)
        donated.memory.target, donated.memory.resident = new.memory.target, new.memory.resident
        return DeviceArray(donated.memory, new.shape, new.dtype, new.held)
    if _can_change(donated):
        np.copyto(arrays.to_numpy(donated), np.asarray(new))
    return new
