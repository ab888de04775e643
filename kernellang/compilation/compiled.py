"""A kernel that was compiled for one target and one set of shapes."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import keyword
import types
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NoReturn, Self

from kernellang.callsite import refuse, user_facing
from kernellang.collector import collector_paused
from kernellang.files import PathLike
from kernellang.ir.memory import Buffer
from kernellang.profiling.phases import Phase, Stopwatch
from kernellang.profiling.profile import Profile, Subject
from kernellang.runtime import binding, writes
from kernellang.runtime.host_device import device_of
from kernellang.runtime.ports import Port
from kernellang.targets import arrays
from kernellang.targets.container import write_sections
from kernellang.targets.device import DeviceProgram, Hint, Placement, Resident, require_cores
from kernellang.targets.device_array import DeviceArray
from kernellang.targets.options import Options
from kernellang.targets.selection import Target, TargetLike
from kernellang.targets.selection import target as find_target
from kernellang.tracing.trace import Trace
from kernellang.tracing.trees import is_record_type, named_arrays


@dataclass(frozen=True, kw_only=True)
class Interface:
    """How a compiled kernel is called. Arrays go by their names in the program, such as `weights['w']`.

    `positional` names the positional parameters. `constants` is the `constant_text` of each argument as it was
    compiled in. `donated` names the arrays that are updated in place on the device.
    """

    positional: list[str]
    constants: dict[str, str]
    donated: list[str]


def constant_text(value: Any, *, deep: bool = True) -> str:
    """The constants in an argument, as text that is equal for equal ones in any process.

    Without `deep` it leaves out the arrays that a function holds and the code of a kernel, as the first binaries did.
    """

    def text(value: Any, within: frozenset[int], in_function: bool) -> str:
        kind = arrays.kind_of(value)
        if deep and in_function and kind not in (None, "shape", "tracer"):
            return f"{value.dtype}{list(value.shape)} {zlib.crc32(arrays.to_numpy(value).tobytes()):08x}"
        if kind is not None or id(value) in within:
            return "..."
        part = functools.partial(text, within=within | {id(value)}, in_function=in_function)
        held = functools.partial(part, in_function=True)
        if isinstance(value, dict):
            return "{" + ", ".join(sorted(f"{name!r}: {part(item)}" for name, item in value.items())) + "}"
        if isinstance(value, tuple | list | set | frozenset):
            return f"[{', '.join(map(part, value) if isinstance(value, tuple | list) else sorted(map(part, value)))}]"
        if isinstance(value, functools.partial):
            return f"partial{held([value.func, value.args, value.keywords])}"
        if isinstance(value, types.FunctionType):
            cells = [cell.cell_contents for cell in value.__closure__ or ()]
            return f"{value.__qualname__}{held([value.__code__, value.__defaults__, value.__kwdefaults__, cells])}"
        if isinstance(value, types.CodeType):
            return f"code {zlib.crc32(value.co_code + part([value.co_consts, value.co_names]).encode()):08x}"
        if not isinstance(value, type) and is_record_type(value.__class__):
            return f"{type(value).__name__}{part(arrays.attributes(value))}"
        is_wrapper = deep and callable(value) and hasattr(value, "__wrapped__")
        return f"{value!r}{held([value.__wrapped__])}" if is_wrapper else repr(value)

    return text(value, frozenset(), False)


class Stages(Mapping[str, str]):
    def __init__(self, makers: dict[str, Callable[[], str]]) -> None:
        self._makers = makers

    def __getitem__(self, name: str) -> str:
        return self._makers[name]()

    def __contains__(self, name: object) -> bool:
        return name in self._makers

    def __iter__(self) -> Iterator[str]:
        return iter(self._makers)

    def __len__(self) -> int:
        return len(self._makers)


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Compiled:
    """Takes arguments like the sample, and gives `kl.DeviceArray`s. Constants are compiled in and may be left out."""

    target: Target
    trace: Trace
    interface: Interface
    options: Options
    built: DeviceProgram
    hints: Sequence[Hint] = ()
    phases: Sequence[Phase] = ()
    _kind: ClassVar[str] = "kernel"

    @user_facing
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        named, intercept = self.named_arguments(args, kwargs), binding.interceptor.get()
        return intercept(self, named) if intercept else self.run_named(named)

    def named_arguments(self, args: Sequence[Any], kwargs: Mapping[str, Any], whole: bool = True) -> dict[str, Any]:
        """The arrays of a call by their names, all of them if `whole`. The constants must be those compiled in."""
        positional, constants = self.interface.positional, self.interface.constants
        if len(args) > len(positional) or kwargs.keys() & positional[: len(args)]:
            self._refuse("the call has too many arguments")
        given = dict(zip(positional, args, strict=False)) | dict(kwargs)
        named = {path: array for name, value in given.items() for path, array in named_arrays(value, name).items()}
        for name in sorted((given.keys() - named.keys()) & self.signatures().keys()):
            self._refuse(f"argument {name} is a {type(given[name]).__name__}, and was compiled as an array")
        self._match_names(named, whole)
        for name, value in given.items():
            if all(constants.get(name) != constant_text(value, deep=deep) for deep in (True, False)):
                compiled = f"as {constants[name]}" if name in constants else "with no such argument"
                self._refuse(f"argument {name} is {constant_text(value)}, and the {self._kind} was compiled {compiled}")
        return named

    def signatures(self) -> dict[str, Port]:
        """The shape and dtype of each array that a call gives."""
        return {buffer.name: Port(buffer.shape, buffer.dtype.host) for buffer in self.trace.program.arguments}

    def _match_names(self, named: Mapping[str, Any], whole: bool) -> None:
        expected = self.signatures().keys()
        for name in sorted(named.keys() ^ expected if whole else named.keys() - expected):
            self._refuse(f"argument {name} is {'not expected' if name in named else 'missing'}")

    def _match_signatures(self, named: Mapping[str, Any], whole: bool = True) -> None:
        self._match_names(named, whole)
        ports = self.signatures()
        for name, array in named.items():
            port = ports[name]
            if tuple(array.shape) != port.shape or not self._takes(port, array.dtype):
                self._refuse(f"argument {name} is {array.dtype}{list(array.shape)}, and was compiled as {port}")

    def _takes(self, port: Port, dtype: Any) -> bool:
        ours = arrays.dtype_of(dtype)
        return ours is not None and ours.host == port.dtype

    def checked_sample(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """The arrays or shapes that a profile is asked about, by their names. Any may be left out."""
        named = self.named_arguments(args, kwargs, whole=False)
        self._match_signatures(named, whole=False)
        return named

    def run_named(self, named: Mapping[str, Any]) -> Any:
        """The call, with each array given by its name in the program."""
        self._match_signatures(named)
        program = self.trace.program
        given, changeable = [named[buffer.name] for buffer in program.arguments], []
        for number, (array, buffer) in enumerate(zip(given, program.arguments, strict=True)):
            kind = arrays.kind_of(array)
            if kind in ("shape", "tracer"):
                refuse("bad-argument", f"argument {buffer.name} has no data", "under JAX, call the kernel itself")
            if kind in ("numpy", "torch") or (kind == "device" and buffer.name in self.interface.donated):
                changeable.append(number)
        for pair in writes.check_written(program, given, changeable):
            writes.refuse_overlap(program, *pair)
        outputs = binding.run_on_device(program, self.built, self.target, given, changeable)
        return binding.fill_result(self.trace, self.target, given, outputs)

    def _refuse(self, message: str) -> NoReturn:
        refuse("bad-argument", message, f"call it as {self._usage()}, or compile it again for these arguments")

    def _usage(self) -> str:
        described = (f"{name}: {port}" for name, port in self.signatures().items())
        return f"{self.trace.program.name}({', '.join(described)})"

    @property
    def __signature__(self) -> inspect.Signature:
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        names = [name for name in self.interface.positional if name.isidentifier() and not keyword.iskeyword(name)]
        return inspect.Signature([inspect.Parameter(name, kind) for name in names])

    @functools.cached_property
    def stages(self) -> Mapping[str, str]:
        """The text of each stage of compilation, made when it is asked for."""
        return Stages({"ir": self.trace.program.__str__, **self.built.stages()})

    @property
    def assembly(self) -> str:
        """The last stage: the machine's own language, or the IR on a target that runs that."""
        return self.stages["assembly" if "assembly" in self.stages else "ir"]

    @property
    def placement(self) -> list[Placement]:
        return self.built.placement()

    @user_facing
    def profile(self, /, *args: Any, **kwargs: Any) -> Profile:
        """With the arguments of a call, it includes what the device would first do to them, such as laying them out."""
        require_cores(self.trace.program, self.target.name, self.target.machine.max_cores)
        given = self.checked_sample(args, kwargs)
        watch, program = Stopwatch("timing model"), self.trace.program
        inputs = [self._as_profiled(given.get(buffer.name), buffer) for buffer in program.arguments]
        donated = [number for number, each in enumerate(program.arguments) if each.name in self.interface.donated]
        profile = self.built.profile(inputs, donated)
        machine = self.target.machine.description.model_dump(mode="json")
        subject = Subject(program, machine, (*self.phases, *watch.phases()))
        return dataclasses.replace(profile, target=self.target.name, subject=subject)

    def _as_profiled(self, array: Any, buffer: Buffer) -> Any:
        """None for a shape, which does not say where its array will be."""
        return None if arrays.kind_of(array) in (None, "shape") else self._resident(array, buffer) or array

    def _resident(self, array: Any, buffer: Buffer) -> Resident | None:
        """The array's memory, if the program can take that as it is."""
        is_here = isinstance(array, DeviceArray) and array.memory.target == self.target
        return (
            array.memory.resident if is_here and (array.held, array.size) == (buffer.dtype.host, buffer.size) else None
        )

    @user_facing
    def for_target(self, target: TargetLike) -> Self:
        """Compiled for another target. A kernel keeps its trace, with the operand rules that it was traced under."""
        chosen = find_target(target)
        return self if chosen == self.target else self._moved_to(chosen)

    def _moved_to(self, target: Target) -> Self:
        """Hints were chosen for one kind of machine, so another kind goes without."""
        watch, hints = Stopwatch(f"lowering for {target.name}"), self.hints if target.base == self.target.base else ()
        with collector_paused():
            built = device_of(target).build(self.trace.program, self.options, hints)
        return dataclasses.replace(self, target=target, built=built, hints=hints, phases=watch.phases())

    @user_facing
    def save(self, path: PathLike) -> None:
        """Writes one file that `kl.load` runs without the source."""
        from kernellang.binary.sections import to_sections  # which imports this module

        write_sections(path, to_sections(self))

    def __repr__(self) -> str:
        return f"<{self._usage()} compiled for {self.target.name}>"
