"""What a trace says to the converter that JAX has no primitive for. Each mark is a `checkpoint_name`."""

from __future__ import annotations

from typing import Any

from jax.ad_checkpoint import checkpoint_name

WIDE = "kernellang: stands for 64 bits"
WRAPS = "kernellang: wraps at 32 bits"
FORBIDDEN = "kernellang: is an error where true: "


def wide(x: Any) -> Any:
    """The same integers. Arithmetic that follows from them is an error where its result does not fit."""
    return checkpoint_name(x, WIDE)


def wrapping(x: Any) -> Any:
    """The same integers, as those of 32 bits that they are."""
    return checkpoint_name(x, WRAPS)


def forbid(fault: Any, message: str) -> None:
    """A call in which any element of the bool `fault` is true ends in an error."""
    checkpoint_name(fault, FORBIDDEN + message)
