"""Finds the arguments on whose layout in memory a call depends. The device holds every argument in row-major order.

x.reshape(-1).add_(1)    # changes x if it is contiguous, and a copy if it is transposed
x.as_strided(...)        # reads its memory as it lies
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

_MAY_COPY = ("contiguous", "reshape", "reshape_as", "flatten", "ravel")


class StrideWatch(TorchFunctionMode):  # type: ignore[misc]
    """Watches a call on contiguous `arguments`. What is computed from a tensor may inherit its layout."""

    def __init__(self, arguments: Mapping[str, Any]) -> None:
        super().__init__()
        self._arguments = arguments
        self._shared: dict[int, tuple[Any, int]] = {}
        self._reads_memory = self._depends_on_all = False

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        self._reads_memory |= name.startswith("as_strided")
        self._depends_on_all |= self._reads_memory or self._is_stale((args, kwargs))
        result = func(*args, **kwargs)
        may_copy = name in _MAY_COPY or (name == "to" and "memory_format" in kwargs)
        if may_copy and args and not args[0].is_inference() and torch._C._is_alias_of(result, args[0]):
            self._shared.setdefault(id(args[0]), (args[0], args[0]._version))
        return result

    def must_be_contiguous(self) -> dict[str, bool]:
        """Those arguments, and whether each must also start its memory."""
        if self._depends_on_all:
            return dict.fromkeys(self._arguments, self._reads_memory)
        changed = [tensor for tensor, version in self._shared.values() if tensor._version != version]
        return {
            path: False
            for path, given in self._arguments.items()
            if any(torch._C._is_alias_of(given, each) for each in changed)
        }

    def _is_stale(self, operands: Any) -> bool:
        """Whether a computed tensor is used after a change that a copy would have kept apart from it."""
        shared = (self._shared[id(each)] for each in tree_leaves(operands) if id(each) in self._shared)
        changed = (tensor for tensor, version in shared if tensor._version != version)
        return any(
            not any(torch._C._is_alias_of(given, each) for given in self._arguments.values()) for each in changed
        )
