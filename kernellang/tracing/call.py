"""One call of a kernel: which of its arguments are arrays, and the key under which its trace is cached."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Hashable
from typing import Any

from kernellang.callsite import refuse
from kernellang.ir.dtypes import DType, find_tensor_dtype
from kernellang.ir.memory import Shape
from kernellang.targets import environment
from kernellang.targets.arrays import Kind, dtype_of, is_shape_by_type, kind_of
from kernellang.tracing.trees import Freezer, replace_leaves

_NARROWER = {"float64": "float32", "uint64": "uint32"}


class KernelCall:
    """`arrays` holds each distinct array once, wherever it stands among the arguments. `uses` numbers each such place.

    An array that can change and is given twice is one tensor in the kernel, and so are those that `twins`
    pairs by id. A JAX array is a value, so each use of one is a tensor of its own. Only with `takes_shapes` does a
    user's object with just a shape and a dtype stand for an array; in a launch it is a constant.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        grid: int | None,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        twins: dict[int, int] | None = None,
        takes_shapes: bool = False,
    ) -> None:
        self.function = function
        self.grid = grid
        self.args = args
        self.kwargs = kwargs
        self.arrays: list[Any] = []
        self.kinds: list[Kind] = []
        self._takes_shapes = takes_shapes
        self._twins = twins or {}
        self._numbers: dict[int, int] = {}
        self.uses: list[int] = []
        freezer = Freezer(self._array_key)
        keywords = tuple((name, freezer.freeze(value)) for name, value in kwargs.items()) if kwargs else ()
        variables = environment.transposes_on_tensor_engine(), environment.chooses_parser()
        self.key: Hashable = (function, grid, variables, keywords, tuple(map(freezer.freeze, args)))
        self.referenced, self.classes = freezer.referenced, freezer.classes

    @property
    def name(self) -> str:
        return getattr(self.function, "__name__", "kernel")

    def _kind(self, value: Any) -> Kind | None:
        kind = kind_of(value)
        return None if kind == "shape" and not self._takes_shapes and not is_shape_by_type(value) else kind

    def _array_key(self, value: Any) -> Hashable | None:
        kind = self._kind(value)
        if kind is None:
            return None
        number = len(self.arrays)
        if kind in ("numpy", "torch", "device"):
            number = self._numbers.setdefault(self._twins.get(id(value), id(value)), number)
        if number == len(self.arrays):
            self.arrays.append(value)
            self.kinds.append(kind)
        self.uses.append(number)
        return number, tuple(value.shape), value.dtype

    def substitute(self, replace: Callable[[int, str], Any]) -> tuple[list[Any], dict[str, Any]]:
        """The arguments, with `replace(number, name)` in place of `arrays[number]`."""
        uses = iter(self.uses)

        def leaf(value: Any, path: str) -> Any:
            return None if self._kind(value) is None else replace(next(uses), path)

        kwargs = {name: replace_leaves(value, name, leaf) for name, value in self.kwargs.items()}
        return [replace_leaves(*pair, leaf) for pair in zip(self.args, self.positional_names(), strict=True)], kwargs

    def positional_names(self) -> list[str]:
        parameters = inspect.signature(self.function).parameters.values()
        named = [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
        rest = next((each.name for each in parameters if each.kind is each.VAR_POSITIONAL), "args")
        return [named[i] if i < len(named) else f"{rest}[{i - len(named)}]" for i in range(len(self.args))]

    def array_names(self) -> list[str]:
        names: dict[int, str] = {}
        self.substitute(lambda number, name: names.setdefault(number, name))
        return [names[number] for number in range(len(self.arrays))]

    def signatures(self) -> list[tuple[str, Shape, DType]]:
        """The name, shape and dtype of each of `arrays`. Refuses those that no kernel can take."""
        return list(map(array_signature, self.array_names(), self.arrays))


def array_signature(name: str, array: Any) -> tuple[str, Shape, DType]:
    dtype = dtype_of(array.dtype) or find_tensor_dtype(array.dtype)
    if dtype is None:
        given = str(array.dtype).removeprefix("torch.")
        narrower = _NARROWER.get(given, "float32")
        convert = f".to(torch.{narrower})" if kind_of(array) == "torch" else f".astype(np.{narrower})"
        message = f"argument {name} is {given}, which the device does not have"
        refuse("bad-argument", message, f"convert it first: {name}{convert}")
    if not array.shape:
        advice = f"pass a Python number for a constant, or {name}.reshape(1, 1) for a tensor"
        refuse("bad-argument", f"argument {name} is an array with no dimensions", advice)
    return name, tuple(map(int, array.shape)), dtype
