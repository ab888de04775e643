"""Which parts of a sum in PSUM another engine has written since, on the chips that cannot add onto those."""

from __future__ import annotations

from kernellang.ir import regions
from kernellang.ir.memory import View
from kernellang.tracing.builder import Builder


def note_overwritten(builder: Builder, dst: View) -> None:
    storage = dst.storage
    if storage.summed == {} or builder.rules.generation >= 4 or builder.instruction.engine == "tensor":
        return
    if dst.index is None and getattr(dst, "dynamic", None) is None:
        for loop in builder.open_loops:
            loop.overwritten.setdefault(storage, storage.overwritten)
        storage.overwritten = regions.union(storage.overwritten, regions.footprint(dst, 1))


def restart_sum(dst: View) -> bool:
    """Records a matmul's write, and says whether another engine wrote some of `dst` last."""
    storage = dst.storage
    before = storage.overwritten
    if before:
        storage.overwritten = regions.subtract(before, regions.footprint(dst, 1))
    return storage.overwritten != before
