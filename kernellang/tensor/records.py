"""`NKIObject`, the base of users' records."""

from __future__ import annotations

import abc
import dataclasses
from typing import Any


class _Record(abc.ABCMeta):
    def __call__(cls, /, *args: Any, **kwargs: Any) -> Any:
        # A class attribute with no annotation is no dataclass field, yet NKI lets a keyword set it.
        fields = getattr(cls, "__dataclass_fields__", ())
        extra = [name for name in kwargs if dataclasses.is_dataclass(cls) and name not in fields and hasattr(cls, name)]
        settings = {name: kwargs.pop(name) for name in extra}
        record = super().__call__(*args, **kwargs)
        for name, value in settings.items():
            object.__setattr__(record, name, value)
        return record


class NKIObject(metaclass=_Record):
    """The base for records that a kernel takes or makes. Keywords become attributes."""

    def __init__(self, **kwargs: Any) -> None:
        for name, value in kwargs.items():
            object.__setattr__(self, name, value)
