"""The passes of `nl.affine_range` and the instances of a launch grid may run in any order, so no two may overwrite the
same part of a tensor in HBM. Sums are exempt. Only views that are equal are found."""

from __future__ import annotations

from kernellang.ir.memory import SHARED_HBM
from kernellang.older.boxes import Box
from kernellang.older.tensor import OlderTensor


def note_overwrite(dst: OlderTensor, boxes: list[Box] | None) -> None:
    declaration = dst.declaration
    instance = declaration.instance
    if declaration.on_chip or dst.dynamic is not None or boxes == [] or not (instance.passes or instance.grid):
        return
    key = dst.offset, dst.shape, dst.strides, tuple(boxes or ())
    before = declaration.overwrites.get(key)
    declaration.overwrites[key] = instance.position, tuple(instance.passes), instance.site()
    if before is None:
        return
    position, passes, site = before
    if position != instance.position:
        if not instance.knows_its_position or not (declaration.space is SHARED_HBM or declaration.is_argument):
            return
        both = f"instances {list(position)} and {list(instance.position)} of the launch grid"
        advice = "index it by nl.program_id"
    else:
        apart = ((old, new) for old, new in zip(passes, instance.passes, strict=False) if old is not new)
        old, new = next(apart, (None, None))
        if old is None or new is None or old.loop is not new.loop or not new.is_independent:
            return
        both = "two passes of an nl.affine_range"
        advice = "index it by the loop's index, store after the loop, or use nl.sequential_range"
    message = f"{both} write the same part of {declaration.label}, and AWS's compiler may refuse or reorder them"
    instance.warn("race", message, advice, site.note("the first writes here"))
