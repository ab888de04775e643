"""Finds the tensors that a torch module keeps from one call for the next. torch's exporter drops them unseen.

self.h = self.h + x     # the next call reads it, so the compiled model would differ
self.shares = softmax(x)     # only kept for the user to look at
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

Named = list[tuple[str, Any]]


def held_tensors(root: Any) -> Named:
    """Its parameters, its buffers, and the tensors in its attributes."""
    return [
        (f"{path}.{name}", leaf)
        for path, module in root.named_modules()
        for name, value in (vars(module) | module._parameters | module._buffers).items()
        if name not in ("_parameters", "_buffers")
        for leaf in tree_leaves(value)
        if torch.is_tensor(leaf)
    ]


def not_among(tensors: Named, others: Named) -> Named:
    known = {id(tensor) for _, tensor in others}
    return [(name, tensor) for name, tensor in tensors if id(tensor) not in known]


def carried_state(root: Any, sample: Sequence[Any]) -> list[str]:
    """Traces two calls, and names what the first stores and the second's results need.

    A table that follows from neither the arguments nor a replaced tensor is only a cache, and does not count.
    """
    names, replaced = list[str](), 0

    class Twice(torch.nn.Module):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.root = root

        def forward(self, *tensors: Any) -> tuple[Any, ...]:
            nonlocal names, replaced
            before = held_tensors(root)
            root(*tensors[: len(sample)])
            after = held_tensors(root)
            stored, dropped = not_among(after, before), not_among(before, after)
            names, replaced = [name for name, _ in stored], len(dropped)
            return (*(tensor for _, tensor in stored + dropped), *root(*tensors[len(sample) :]))

    try:
        program = torch.export.export(Twice(), (*sample, *map(torch.empty_like, sample)), strict=False)
    except Exception:  # one call can be traced, so what it stored has changed the next
        return list(dict.fromkeys(names))
    (outputs,) = program.graph.output_node().args
    stored, dropped, results = outputs[: len(names)], outputs[len(names) :][:replaced], outputs[len(names) + replaced :]
    inputs = [node for node in program.graph.nodes if node.name in program.graph_signature.user_inputs]
    varying = _reached([*inputs, *dropped], lambda node: node.users)
    carried = varying & _reached(results, lambda node: node.all_input_nodes)
    return list(dict.fromkeys(name for name, node in zip(names, stored, strict=True) if node in carried))


def _reached(nodes: Sequence[Any], neighbours: Callable[[Any], Any]) -> set[Any]:
    found, pending = set(), list(nodes)
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += neighbours(node)
    return found
