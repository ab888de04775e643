"""What a front end returns: the ONNX model, and how the source's arguments and results map onto it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from kernellang.frontends.model import Model


@dataclass(frozen=True, kw_only=True)
class Imported:
    """Each input of the model is named for its place among the arguments, such as `params['w']`.

    `positional` and `constants` are as in `CallingConvention`. `result` is what the source returns, with an `Output`
    for each output of the model. With `by_name`, one dict can stand for the keywords. `native` is the source as a
    function of the same arguments, run by its own framework, which `framework` names. `inner_values` takes arrays
    by input name and names of ONNX values, and gives those of the values that the reference can compute.

    `changed` maps the number of an output to the input that the source changes in place to that value. Where the source
    changes lists, dicts or objects among its arguments, `result` holds those changes too. `write_back` then takes a
    call's arguments by name and its `result`, makes the changes, and gives what the source returns. `contiguous`
    has the inputs where a torch tensor must be contiguous, and says whether it must also start its memory.
    """

    model: Model
    positional: list[str]
    result: Any
    native: Callable[..., Any]
    inner_values: Callable[[Mapping[str, Any], Collection[str]], Mapping[str, Any]]
    framework: str
    constants: dict[str, str] = field(default_factory=dict)
    by_name: bool = False
    changed: Mapping[int, str] = field(default_factory=dict)
    contiguous: Mapping[str, bool] = field(default_factory=dict)
    write_back: Callable[[Mapping[str, Any], Any], Any] | None = None
