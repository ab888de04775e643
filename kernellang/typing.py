"""The annotations of `nki.typing`. They describe arguments to the reader, and have no effect."""

from __future__ import annotations

from typing import Any


class tensor:
    """Annotates an array argument, bare or as `tensor[128, 512]`."""

    def __class_getitem__(cls, shape: Any) -> type:
        return cls


class mutable_tensor(tensor):
    """Annotates an argument that the kernel writes."""


__all__ = ["mutable_tensor", "tensor"]
