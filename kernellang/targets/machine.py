"""What a target has to provide. It registers its `Machine` class in the entry-point group `kernellang.targets`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from kernellang.ir.ops import Matmul
from kernellang.ir.program import Program
from kernellang.targets.options import Options

if TYPE_CHECKING:
    from kernellang.targets.machine_file import Description

Executable = Callable[[Sequence[Any]], Sequence[Any]]
"""Takes a C-contiguous array for each of a program's `arguments`, of the buffer's shape and `dtype.numpy`, and leaves
them unchanged. Gives a new array of the same form for each of its `outputs`. Several threads may call it at once.

What nothing wrote reads as NaN in a float buffer and as `UNWRITTEN_INTEGER` in any other, as in AWS's simulator.
"""

UNWRITTEN_INTEGER = 4


@dataclass(frozen=True, kw_only=True)
class Rules:
    """The NeuronCore whose operand rules a kernel must follow. Sizes are in bytes, and on chip per partition."""

    name: str
    generation: int
    partitions: int
    sbuf_bytes: int
    sbuf_reserved_bytes: int
    psum_banks: int
    psum_bank_bytes: int
    hbm_bytes: int

    @property
    def sbuf_usable_bytes(self) -> int:
        return self.sbuf_bytes - self.sbuf_reserved_bytes

    @property
    def psum_bytes(self) -> int:
        return self.psum_banks * self.psum_bank_bytes


@dataclass(frozen=True, kw_only=True)
class ProductRounding:
    """The largest errors that a machine's matrix products add, which `kl.compare` allows for.

    `narrow_operands` is the error of an operand where both have 16 bits or fewer, and `wide_operands` otherwise. With
    `block_float`, it is relative to the largest magnitude along the contracted axis, and else to the operand itself.
    `results` is the relative error of a sum, and of the bias and the tabulated function that may follow it.
    """

    narrow_operands: float = 0.0
    wide_operands: float = 0.0
    block_float: bool = False
    results: float = 0.0

    def of_operands(self, op: Matmul) -> float:
        is_narrow = max(op.stationary.dtype.itemsize, op.moving.dtype.itemsize) < 4
        return self.narrow_operands if is_narrow else self.wide_operands


class Machine(Protocol):
    """A target's machine.

    Without `precise`, narrow floats stay in float32, except in arguments, outputs, constants and buffers that are
    viewed as another type. With `takes_jax`, an executable also takes JAX arrays and tracers, and may give JAX arrays.

    Four attributes are optional. `device` is a `Device`, for a machine with memory and instructions of its own.
    `products` is a `ProductRounding`, for a machine whose matrix products round more than the IR says.
    `gains_from_edges_on_chip` is False on a machine for which a model's edges need not stay in SBUF.
    `profile`, on a machine with no `device`, takes a `Program` and gives its `Profile`.
    """

    rules: Rules
    max_cores: int
    precise: bool
    takes_jax: bool

    def __init__(self, name: str, overrides: Mapping[str, Any], origin: Path | None) -> None:
        """The machine shipped as `name`, changed by `overrides`, which came from the file `origin` if there is one."""

    @property
    def description(self) -> Description: ...

    def compile(self, program: Program, options: Options) -> Executable:
        """An index out of range goes to `options.report`, and is skipped if that returns. The loop faults raise."""
