"""A kernel or a layer on the PIM has no backward pass, and must never look to torch as if its gradient were zero."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from kernellang.callsite import refuse, user_site
from kernellang.errors import Finding, KernelError
from kernellang.ir.program import Program


class _Blocked(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, make: Callable[[], Any], finding: Callable[[], Finding], *sources: Any) -> Any:
        ctx.finding, result = finding, make()
        ctx.mark_dirty(*(source for source in sources if source is result))
        return result

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        raise KernelError(ctx.finding())


def without_backward(make: Callable[[], Any], layer: str, sources: Sequence[Any]) -> Any:
    """What `make` gives. It requires a gradient where torch's would, so that a backward pass fails and is not zero."""
    message = f"a backward pass reached {layer}, which ran on the PIM and has no gradient"
    advice = "train the original module and give its state_dict() to load_state_dict, or freeze this layer's side"
    return _Blocked.apply(make, lambda: user_site().finding("unsupported", message, advice), *sources)


def _block_in_place(tensor: Any, finding: Finding, sources: Sequence[Any]) -> None:
    _Blocked.apply(lambda: tensor, lambda: finding, tensor, *(source for source in sources if source is not tensor))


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
            _block_in_place(tensor, finding, sources)
    return outputs
