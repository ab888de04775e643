"""Errors for the values in a model's files, which name the key."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, NoReturn

from pydantic import Field, ValidationError

from kernellang.errors import Finding, KernelError

PositiveFloat = Annotated[float, Field(gt=0, allow_inf_nan=False)]


def bad_file(message: str, help: str = "correct the model's files, or fetch them again") -> NoReturn:
    raise KernelError(Finding(code="bad-file", message=message, help=help)) from None


def _unsupported(origin: str, key: str, value: Any, advice: str) -> NoReturn:
    message = f"in {origin}, {key} is {value!r}, which is not implemented"
    raise KernelError(Finding(code="unsupported", message=message, help=advice)) from None


def require(table: Mapping[str, Any], fixed: Mapping[str, Any], origin: str, advice: str) -> None:
    """Each key of `fixed` is absent or has that value. None stands for any empty value."""
    for key, wanted in fixed.items():
        if (value := table.get(key, wanted)) != wanted and (value or wanted is not None):
            _unsupported(origin, key, value, advice)


@contextlib.contextmanager
def explained(origin: str, keys: Mapping[str, str]) -> Iterator[None]:
    """For pydantic's errors and other `ValueError`s. `keys` gives the file's name for a field, where that differs."""
    try:
        yield
    except ValidationError as problem:
        first = problem.errors()[0]
        name, *inner = map(str, first["loc"])
        key, value = ".".join([keys.get(name, name), *inner]), first["input"]
        if first["type"] == "literal_error":
            _unsupported(origin, key, value, f"use a model in which it is {first['ctx']['expected']}")
        if first["type"] == "extra_forbidden":
            _unsupported(origin, key, value, "use a model without it")
        bad_file(
            f"in {origin}, {key} is " + ("missing" if first["type"] == "missing" else f"{value!r}: {first['msg']}")
        )
    except ValueError as problem:
        bad_file(f"in {origin}, {problem}")
