"""`donate=`: which arrays it names, and which result of a model replaces each."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from kernellang.callsite import refuse
from kernellang.frontends.imported import Imported
from kernellang.runtime.ports import Port
from kernellang.tracing.trace import Output
from kernellang.tracing.trees import replace_leaves

Choices = Collection[Any]
"""Positions and names of arguments. A dict also names the result that replaces each."""


def as_choices(donate: Any) -> Choices:
    if isinstance(donate, Mapping):
        return donate
    return (
        []
        if donate is None
        else list(donate)
        if isinstance(donate, Iterable) and not isinstance(donate, str)
        else [donate]
    )


def donated_groups(donate: Choices, positional: Sequence[str], tensors: Sequence[str]) -> dict[str, list[str]]:
    """For each argument that is named by its position or its name, the arrays in it."""
    groups = {}
    for choice in donate:
        name = str(
            dict[Any, str](enumerate(positional)).get(choice) if isinstance(choice, int | np.integer) else choice
        )
        whole = name in tensors  # the ONNX inputs `past` and `past.1` have nothing to do with each other
        groups[name] = [name] if whole else [each for each in tensors if re.match(rf"{re.escape(name)}[\[.]", each)]
        if not groups[name]:
            message = f"donate names {choice!r}, which is no array"
            refuse("bad-argument", message, f"the arrays are {', '.join(tensors)}")
    return groups


def pair_donated(
    donate: Choices, imported: Imported, inputs: Mapping[str, Port], find_outputs: Callable[[], Sequence[Port | None]]
) -> dict[int, str]:
    """By its number, the input that an output replaces.

    In their order, the donated arguments each take the first part of the result that has their structure, shapes and
    dtypes. Where no part has, each array takes the first result of its shape and dtype. A dict names the results.
    An array that the source changes in place takes its own new value, whether it is donated or not.
    """
    groups = donated_groups(donate, imported.positional, list(inputs))
    if not groups:
        return dict(imported.changed)
    outputs, numbers = find_outputs(), output_numbers(imported.result, imported.by_name)
    named = dict(zip(groups, donate.values(), strict=False)) if isinstance(donate, Mapping) else {}
    pairs = dict(imported.changed)

    def fits(path: str, tensor: str) -> bool:
        if path not in numbers or numbers[path] in pairs:
            return False
        port = outputs[numbers[path]]
        return port is None or (port.shape == inputs[tensor].shape and port.takes(inputs[tensor].dtype))

    order = {tensor: place for place, tensor in enumerate(inputs)}
    for name, members in sorted(groups.items(), key=lambda group: (group[0] not in named, order[group[1][0]])):
        tails = {tensor: tensor.removeprefix(name) for tensor in members if tensor not in pairs.values()}
        first = next(iter(tails.values()), "")
        roots = [named[name]] if name in named else [path.removesuffix(first) for path in numbers]
        root = next((root for root in roots if all(fits(root + tail, each) for each, tail in tails.items())), None)
        for tensor, tail in tails.items():
            paths = [root + tail] if root is not None else [] if name in named else numbers
            path = next((path for path in paths if fits(path, tensor)), None)
            if path is None:
                wanted = f"no result {named[name]!r}" if name in named else "no result left"
                message = f"{tensor} is donated, and there is {wanted} that is {inputs[tensor]} to replace it"
                refuse("bad-argument", message, "return its new value, or do not donate it")
            pairs[numbers[path]] = tensor
    return pairs


def output_numbers(result: Any, by_name: bool) -> dict[str, int]:
    """The number of each output, by its ONNX name or else by its path in the result."""
    if by_name:
        return {name: output.number for name, output in result.items()}
    found: dict[str, Output] = {}
    replace_leaves(result, "result", lambda leaf, path: found.setdefault(path, leaf) if type(leaf) is Output else None)
    return {path: output.number for path, output in found.items()}
