"""The constants in an argument, as text that is equal for equal constants in any process."""

from __future__ import annotations

import functools
import types
import zlib
from collections.abc import Callable
from typing import Any

from kernellang.targets import arrays
from kernellang.tracing.trees import is_record_type


class ConstantPrinter:
    """An array is an input and prints as `...`, unless a function holds it."""

    def __call__(self, value: Any, within: frozenset[int] = frozenset(), in_function: bool = False) -> str:
        kind = arrays.kind_of(value)
        if in_function and kind not in (None, "shape", "tracer"):
            return self.held_array(value)
        if kind is not None or id(value) in within:
            return "..."
        part = functools.partial(self, within=within | {id(value)}, in_function=in_function)
        held = functools.partial(part, in_function=True)
        if isinstance(value, dict):
            return "{" + ", ".join(sorted(f"{name!r}: {part(item)}" for name, item in value.items())) + "}"
        if isinstance(value, tuple | list | set | frozenset):
            return f"[{', '.join(map(part, value) if isinstance(value, tuple | list) else sorted(map(part, value)))}]"
        if isinstance(value, functools.partial):
            return f"partial{held([value.func, value.args, value.keywords])}"
        if isinstance(value, types.FunctionType):
            cells = [cell.cell_contents for cell in value.__closure__ or ()]
            return f"{value.__qualname__}{held([value.__code__, value.__defaults__, value.__kwdefaults__, cells])}"
        if isinstance(value, types.CodeType):
            return f"code {zlib.crc32(value.co_code + part([value.co_consts, value.co_names]).encode()):08x}"
        if not isinstance(value, type) and is_record_type(value.__class__):
            return f"{type(value).__name__}{part(arrays.attributes(value))}"
        is_wrapper = callable(value) and hasattr(value, "__wrapped__")
        return self.wrapper(value, held) if is_wrapper else repr(value)

    def held_array(self, array: Any) -> str:
        return f"{array.dtype}{list(array.shape)} {zlib.crc32(arrays.to_numpy(array).tobytes()):08x}"

    def wrapper(self, value: Any, held: Callable[[Any], str]) -> str:
        """Of a kernel or another decorated function."""
        return f"{value!r}{held([value.__wrapped__])}"


constant_text = ConstantPrinter()
