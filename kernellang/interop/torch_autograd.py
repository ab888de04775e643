"""Kernels and torch's autograd. A kernel has no backward pass of its own, and must never look as if it had zero."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from kernellang.callsite import refuse, user_site
from kernellang.errors import Finding, KernelError
from kernellang.ir.program import Program


class _Blocked(torch.autograd.Function):  # type: ignore[misc]
    """Ties `result` to the tensors that it was computed from, with a backward pass that raises."""

    @staticmethod
    def forward(ctx: Any, result: Any, finding: Finding, *sources: Any) -> Any:
        ctx.finding = finding
        ctx.mark_dirty(result)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> Any:
        raise KernelError(ctx.finding)


def without_gradient(execute: Callable[[], list[Any]], given: Sequence[Any], program: Program) -> list[Any]:
    """Runs a launch on torch tensors, and guards its outputs and the arguments that it changed."""
    tensors = [array for array in given if isinstance(array, torch.Tensor)]
    if any(torch.autograd.forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors):
        message = f"a tangent reached the kernel {program.name}, which torch cannot differentiate"
        refuse(
            "unsupported", message, "call it inside a torch.autograd.Function with a jvp of your own, or use jax.jvp"
        )
    sources = [tensor for tensor in tensors if tensor.requires_grad]
    if not sources or not torch.is_grad_enabled():
        return execute()
    changed = []
    for array, buffer in zip(given, program.arguments, strict=True):
        if buffer.written and isinstance(array, torch.Tensor):
            if array.requires_grad and array.is_leaf:
                message = f"the kernel writes to argument {buffer.name}, a leaf tensor that requires grad"
                refuse("bad-argument", message, "launch it under torch.no_grad(), as for any change in place")
            changed.append(array)
    finding = user_site().finding(
        "unsupported",
        f"a backward pass reached the kernel {program.name}, which torch cannot differentiate",
        "call it inside a torch.autograd.Function with a backward of your own, detach its inputs, or use jax.grad",
    )
    outputs = [output.detach() for output in execute()]
    for tensor in (*outputs, *changed):
        if tensor.is_floating_point():
            _Blocked.apply(tensor, finding, *(source for source in sources if source is not tensor))
    return outputs
