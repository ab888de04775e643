"""The annotations of `nki.typing`. They describe arguments to the reader, and have no effect."""

from __future__ import annotations

from typing import Any, NamedTuple, NoReturn

from kernellang.callsite import refuse


class _ShapeOnly(NamedTuple):
    shape: tuple[int, ...]
    dtype: Any


class tensor:
    """Annotates an array argument, bare or as `tensor[128, 512]`.

    `tensor[[128, 512], dtype]` stands for an array where only shapes are needed, as in the older API's `benchmark`.
    """

    __slots__ = ()

    def __class_getitem__(cls, key: Any) -> Any:
        if isinstance(key, tuple) and len(key) == 2 and isinstance(key[0], list | tuple):
            return _ShapeOnly(tuple(key[0]), key[1])
        return cls


class mutable_tensor(tensor):
    """Annotates an argument that the kernel writes."""


def scalar(tile: Any) -> NoReturn:
    """In the older API, a tile as the bound or the condition of a Python loop. kernellang lacks such loops."""
    advice = "port the loop to nl.fori_loop or nl.while_loop of the current API, or give it a constant length"
    refuse("unsupported", "the older API's loops on the device, through nt.scalar, do not run here", advice)


__all__ = ["mutable_tensor", "scalar", "tensor"]
