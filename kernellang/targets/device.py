"""What a target with memory and instructions of its own provides, for `kl.compile`, `kl.load` and `kl.profile`."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from kernellang.callsite import refuse
from kernellang.ir.dtypes import DType
from kernellang.ir.program import Program
from kernellang.profiling.profile import Profile
from kernellang.targets.options import Options


class Section(NamedTuple):
    """One part of a binary. Its owner counts its versions, and reads every version that it ever wrote."""

    version: int
    contents: bytes


@dataclass(frozen=True, kw_only=True)
class Hint:
    """A user's choice for the tensors whose `name=` is `trigger`. One that cannot be met is a `bad-hint` error."""

    trigger: str
    layout: str | None = None
    location: str | None = None


@dataclass(frozen=True, kw_only=True)
class Placement:
    """Where one operation runs and leaves its result. `node` is its source line, and `where` is device or host."""

    node: str
    op: str
    where: str
    location: str
    layout: str | None
    dtype: str


class Resident(Protocol):
    """One array in a device's memory, which is freed with this object."""

    def read(self) -> np.ndarray[Any, Any]:
        """A new host array of its shape and of `dtype.numpy`."""


class DeviceProgram(Protocol):
    """A program in a machine's own instructions. Several threads may use it at once."""

    def run(self, inputs: Sequence[Any], donated: Collection[int]) -> Sequence[Resident]:
        """Gives a resident array for each of the program's `outputs`.

        Each input is a `Resident` of this device, or a host array as an `Executable` takes it. A resident one has
        the argument's dtype and size, and may have had another shape. Inputs stay unchanged, except that a resident
        one whose position is in `donated` may be written in place and be its own output.
        """

    def sections(self) -> dict[str, Section]:
        """What `Device.load` needs besides the IR. The names "interface", "ir" and "ir-constants" are taken."""

    def stages(self) -> dict[str, Callable[[], str]]:
        """Texts for `kernellang inspect`, by name and made on demand. "assembly" is the machine's own language."""

    def placement(self) -> list[Placement]: ...

    def profile(self, inputs: Sequence[Any], donated: Collection[int]) -> Profile:
        """The modelled cost of one run. It reads no data, and the arguments of `run` say only where the arrays are.

        An input is a `Resident`, any other array if it would be uploaded, or None if only its shape is known.
        """


class Device(Protocol):
    """Equal targets share one device, so an array stays resident from one compiled program to the next."""

    def put(self, array: np.ndarray[Any, Any], dtype: DType, name: str) -> Resident:
        """Copies a host array, as an `Executable` takes it, to the device. `name` is what an error calls it."""

    def build(self, program: Program, options: Options, hints: Sequence[Hint]) -> DeviceProgram:
        """Allocates no data, so it also serves for programs traced from shapes alone."""

    def load(self, program: Program, sections: Mapping[str, Section], options: Options) -> DeviceProgram:
        """What `build` gave, from its sections and without compiling. Bad contents are a `bad-binary` error."""


def require_cores(program: Program, target: str, most: int) -> None:
    """A schedule gives its values on any number of cores, but has a time only on a machine with all of its own."""
    if len(program.cores) > most:
        message = f"{program.name} is compiled for {len(program.cores)} cores, and {target} has {most}"
        refuse("too-many-cores", message, f"compile its source for {target}")
