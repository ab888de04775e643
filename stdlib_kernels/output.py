"""A kernel's result: where it goes, and the caller's function that each tile passes through on its way there."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import kernellang.language as nl
from stdlib_kernels.arguments import Shape, Tensor, TileFunction, check_tensors, refuse
from stdlib_kernels.tiling import WIDTH, spans
from stdlib_kernels.transfers import WORDS, flat, load_operand, row_axes, store
from stdlib_kernels.views import broadcast


def result_tensor(out: Tensor | None, shape: Sequence[int], dtype: Any, name: str = "out") -> Tensor:
    """`out`, checked, or else a new tensor. A result with no dimensions has the shape (1,)."""
    shape = tuple(shape) or (1,)
    if out is None:
        return nl.ndarray(shape, dtype, buffer=nl.shared_hbm)
    check_tensors(**{name: out})
    if out.shape != shape:
        refuse(f"{name} has shape {out.shape}, and the result has shape {shape}", "pass a view of the result's shape")
    return out


def result_tensors(out: Sequence[Tensor] | None, *results: tuple[Sequence[int], Any]) -> tuple[Tensor, ...]:
    """`result_tensor` for each (shape, dtype) of a kernel with several results."""
    if out is not None and not (isinstance(out, tuple | list) and len(out) == len(results)):
        refuse(f"out must be a tuple of {len(results)} tensors", "give one for each result")
    return tuple(result_tensor(out and out[i], *result, f"out[{i}]") for i, result in enumerate(results))  # type: ignore[arg-type]


def call_on_tiles(function: TileFunction, tiles: Sequence[Tensor], *shapes: Shape) -> Tensor:
    """What the caller's function returns, which must be a tile of one of those shapes."""
    if not callable(function):
        refuse(f"{function!r} is not a function of tiles", "pass one such as nl.exp, or lambda x, y: nl.add(x, y)")
    result = function(*tiles)
    if not isinstance(result, Tensor) or not nl.is_on_chip(result.buffer) or result.shape not in shapes:
        wanted = " or ".join(map(str, dict.fromkeys(shapes)))
        name = getattr(function, "__name__", "the function")
        refuse(f"{name} returned {result!r}", f"return a tile of shape {wanted}")
    return result


@dataclass(frozen=True, init=False, eq=False)
class Destination:
    """The result `tensor` with the epilogue's extras beside it. Indexing it, or `apply`, takes one view of them all."""

    views: list[Tensor]
    epilogue: TileFunction | None

    def __init__(
        self,
        out: Tensor | None,
        shape: Sequence[int],
        dtype: Any,
        epilogue: TileFunction | None = None,
        extras: Sequence[Tensor] = (),
    ) -> None:
        if not isinstance(extras, tuple | list) or (extras and epilogue is None):
            refuse("extras is a tuple of tensors for the epilogue", "write epilogue=nl.add, extras=(residual,)")
        named = {f"extras[{i}]": extra for i, extra in enumerate(extras)}
        check_tensors(**named)
        tensor = result_tensor(out, shape, dtype)
        views = [tensor, *(broadcast(extra, tensor.shape, name) for name, extra in named.items())]
        vars(self).update(views=views, epilogue=epilogue)

    @property
    def tensor(self) -> Tensor:
        return self.views[0]

    @property
    def shape(self) -> Shape:
        return self.views[0].shape

    def apply(self, view_of: Callable[[Tensor], Tensor]) -> Destination:
        new = object.__new__(Destination)
        vars(new).update(views=[view_of(view) for view in self.views], epilogue=self.epilogue)
        return new

    def __getitem__(self, key: Any) -> Destination:
        return self.apply(lambda view: view[key])

    def store(self, tile: Tensor) -> None:
        """Writes all of this view from a tile in SBUF or PSUM, whose partitions are the view's first axes."""
        if self.epilogue is None:
            store(self.views[0], tile)
            return
        if tile.dtype not in (nl.float32, *WORDS) or nl.is_psum(tile.buffer):
            tile = nl.copy(tile, nl.float32 if tile.dtype.kind == "float" else nl.int32)
        tile, rows = flat(tile), row_axes(self.views[0], tile.shape[0])
        for box, span in spans(self.shape[rows:], WIDTH):
            block, *extras = self[(*[slice(None)] * rows, *box)].views
            operands = [tile[:, span], *(load_operand(extra, len(box)) for extra in extras)]
            store(block, call_on_tiles(self.epilogue, operands, operands[0].shape))
