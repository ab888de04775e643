"""Where the windows of a convolution or a pooling lie."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from lowering.graph.operators.arrays import pad
from lowering.graph.operators.table import one_of
from lowering.graph.values import Number, Value

Sizes = Sequence[int] | None


@dataclass(frozen=True)
class Windows:
    """An entry for each spatial axis. `padding` is the model's own, and `reach` what the last window needs."""

    taps: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]
    reach: tuple[tuple[int, int], ...]
    outputs: tuple[int, ...]

    def view(self, x: Value, filler: Number) -> Value:
        """[..., *outputs, *taps], of a value whose last axes are the spatial ones."""
        lead = x.ndim - len(self.taps)
        padded = pad(x, [(0, 0)] * lead + list(self.reach), filler)
        steps = [
            stride * factor
            for factors in (self.strides, self.dilations)
            for stride, factor in zip(padded.strides[lead:], factors, strict=True)
        ]
        return padded.restrided([*x.shape[:lead], *self.outputs, *self.taps], [*padded.strides[:lead], *steps])


def per_axis(given: Sizes, rank: int, role: str, default: int = 1) -> tuple[int, ...]:
    sizes = tuple(given) if given else (default,) * rank
    if len(sizes) != rank or min(sizes, default=default) < default:
        raise ValueError(f"{role} is {list(sizes)}, where {rank} numbers from {default} up belong")
    return sizes


def explicit_padding(pads: Sizes, rank: int) -> list[tuple[int, int]]:
    amounts = per_axis(pads, 2 * rank, "pads", 0)
    return list(zip(amounts[:rank], amounts[rank:], strict=True))


def halves(total: int, more_after: bool) -> tuple[int, int]:
    return (total // 2, total - total // 2) if more_after else (total - total // 2, total // 2)


def windows(
    sizes: Sequence[int],
    taps: Sequence[int],
    strides: Sizes = None,
    dilations: Sizes = None,
    pads: Sizes = None,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
) -> Windows:
    one_of("auto_pad", auto_pad, ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"))
    rank = len(sizes)
    if not rank:
        raise ValueError("the input has no spatial axes")
    taps, steps = per_axis(taps, rank, "kernel_shape"), per_axis(strides, rank, "strides")
    gaps, padding = per_axis(dilations, rank, "dilations"), explicit_padding(pads if auto_pad == "NOTSET" else (), rank)
    reach, outputs = [], []
    for axis, (size, step) in enumerate(zip(sizes, steps, strict=True)):
        span = (taps[axis] - 1) * gaps[axis] + 1
        if auto_pad.startswith("SAME"):
            padding[axis] = halves(max((size - 1) // step * step + span - size, 0), auto_pad == "SAME_UPPER")
        before, after = padding[axis]
        room = before + size + after - span
        count = room // step + 1
        if ceil_mode and room % step and count * step < before + size:  # no window starts in the padding at the end
            count += 1
        if count < 1:
            raise ValueError(f"a window that spans {span} does not fit in an axis of {before + size + after}")
        reach.append((before, max(after, (count - 1) * step + span - size - before)))
        outputs.append(count)
    return Windows(taps, steps, gaps, tuple(padding), tuple(reach), tuple(outputs))
