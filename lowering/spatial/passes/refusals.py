"""Finds the operations that the chip does not support, so that one error can list them."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from kernellang.errors import KernelError
from kernellang.ir.dtypes import DType, int64_half
from kernellang.ir.memory import Buffer
from kernellang.ir.ops import BRANCH, Instruction, Op, walk
from lowering.spatial.layout.tasks import views_of

_RANDOM = ("nisa.rng", "nisa.rand", "nisa.dropout", "nisa.set_rng_seed", "nl.rand", "nl.dropout")
_MICROSCALING = ("nisa.quantize_mx", "nisa.nc_matmul_mx")

Refusal = tuple[Instruction, str]


def find_refusals(schedule: Sequence[Op], unsettled: Iterable[Instruction]) -> Iterator[Refusal]:
    for each in unsettled:
        needed = (
            "the condition must follow from constants" if each.name == BRANCH else "a device loop needs constant bounds"
        )
        yield each, f"the chip has no branches, so {needed}"
    holds_nan = functools.cache(_holds_nan)
    for op in walk(schedule):
        name = op.instruction.name
        if name.startswith(_RANDOM):
            yield op.instruction, "the chip has no random number generator"
        elif name in _MICROSCALING or any(is_packed_mx(view.dtype) for view in views_of(op)):
            yield op.instruction, "the chip has no MX formats"
        elif any(holds_nan(view.storage) for view in op.reads()):
            yield op.instruction, "a constant array here holds NaN, and the chip has none"


def is_packed_mx(dtype: DType) -> bool:
    return dtype.kind == "packed" and dtype is not int64_half


def _holds_nan(buffer: Buffer) -> bool:
    return buffer.data is not None and buffer.dtype.kind == "float" and bool(np.isnan(buffer.data).any())


def refuse_all(refusals: Sequence[Refusal]) -> None:
    """Raises one `unsupported` error that names each line once."""
    lines = {(each.site.file, each.site.line): (each, reason) for each, reason in reversed(refusals)}
    if not lines:
        return
    (first, reason), *others = (lines[line] for line in sorted(lines))
    notes = [each.site.note(f"{each.name}: {why}") for each, why in others]
    advice = "change these lines, or run the kernel on trn3 or jax"
    raise KernelError(first.site.finding("unsupported", f"{first.name}: {reason}", advice, *notes))
