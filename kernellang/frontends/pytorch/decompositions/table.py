"""The table of our own decompositions, which are written in torch.

They stand where torch has none, or where its own leaves out a check or needs an operator that we lack.
One that returns `NotImplemented` leaves the operator to its rule.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from kernellang.frontends.pytorch.rules.table import Function, overloads

aten = torch.ops.aten
DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {}


def decomposition(names: str) -> Callable[[Function], Function]:
    def enter(function: Function) -> Function:
        DECOMPOSITIONS.update(dict.fromkeys(overloads(names), function))
        return function

    return enter


def require(holds: Any, problem: str) -> None:
    """torch raises an error where any element is false, and so does the compiled model."""
    aten._assert_async.msg(holds.all(), problem)
