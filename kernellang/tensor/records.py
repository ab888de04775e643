"""`NKIObject`, the base of users' records. NKI writes their initializer itself, and it asks less than Python's."""

from __future__ import annotations

import abc
import dataclasses
import functools
import inspect
from typing import Any, cast

from kernellang.tensor.tensor import NkiTensor


class _Record(abc.ABCMeta):
    def __call__(cls, /, *args: Any, **kwargs: Any) -> Any:
        for value in (*args, *kwargs.values()):
            if type(value) is NkiTensor and value.size > 1:
                value.optional = True
        required = _required_fields(cls)
        if required is None:
            return super().__call__(*args, **kwargs)
        record: Any = object.__new__(cast("type[object]", cls))
        # A class attribute with no annotation is no dataclass field, yet NKI lets a keyword set it.
        for name in [name for name in kwargs if name not in record.__dataclass_fields__ and hasattr(cls, name)]:
            object.__setattr__(record, name, kwargs.pop(name))
        left_out = {name: None for name, place in required.items() if place >= len(args)}
        record.__init__(*args, **left_out | kwargs)
        return record


@functools.lru_cache(maxsize=1024)
def _required_fields(cls: Any) -> dict[str, int] | None:
    """The parameters without a default, with their places, of an initializer that `@dataclass` wrote."""
    initializer = cls.__init__
    code = getattr(initializer, "__code__", None)
    if not dataclasses.is_dataclass(cls) or code is None or "__create_fn__" not in code.co_qualname:
        return None
    parameters = list(inspect.signature(initializer).parameters.values())[1:]
    return {each.name: place for place, each in enumerate(parameters) if each.default is each.empty}


@functools.lru_cache(maxsize=1024)
def _annotated_fields(cls: type) -> tuple[str, ...]:
    return tuple({name: None for base in reversed(cls.__mro__) for name in inspect.get_annotations(base)})


class NKIObject(metaclass=_Record):
    """The base for records that a kernel takes or makes, with or without `@dataclass`.

    Arguments set the annotated fields in order, and keywords any attribute. A field that is left out takes its
    default, or else None. Then `__post_init__` runs, if there is one.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        cls: Any = type(self)
        if cls.__init__ is not NKIObject.__init__ and not args:  # a subclass's own initializer is in charge
            vars(self).update(kwargs)
            return
        fields = _annotated_fields(cls)
        given = dict(zip(fields, args, strict=False))
        if len(args) > len(fields) or given.keys() & kwargs.keys():
            raise TypeError(f"{cls.__name__}() takes one value at most for each of its fields {list(fields)}")
        vars(self).update({name: getattr(cls, name, None) for name in fields} | given | kwargs)
        if hasattr(self, "__post_init__"):
            self.__post_init__()
