"""The compiled programs of a model, made from shapes alone.

Layers are equal, so one program serves them all, with a layer's weights and caches as its arguments. That makes it
cheap to compile another whenever the context has grown by a word of the banks.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
from jax import ShapeDtypeStruct

from kernellang.compilation.compile import compile
from kernellang.compilation.compiled import Compiled
from kernellang.ir.dtypes import bfloat16
from kernellang.models import transformer
from kernellang.models.configuration import Configuration
from kernellang.targets.selection import Target

LENGTH_STEP = 16
CACHES = ("keys", "values")


def rounded(length: int) -> int:
    return length + -length % LENGTH_STEP


class Programs:
    """`capacity` is the most tokens that the caches hold. Without a `precision`, it is "16" in the banks."""

    def __init__(self, model: Configuration, target: Target, capacity: int, precision: str | None = None) -> None:
        self.model, self.target, self.capacity = model, target, rounded(capacity)
        self.precision = precision or ("16" if target.traits.computes_in_banks else "32")
        self._matrix_dtype = bfloat16.numpy if self.precision == "16" else np.dtype(np.float32)
        self.cache = ShapeDtypeStruct((model.kv_heads, self.capacity, model.head_size), self._matrix_dtype)
        # A product spreads over all channels whatever the cores, so more of them would only lengthen the trace.
        self._compile = functools.partial(compile, target=target, cores=1 if target.traits.computes_in_banks else None)
        self._blocks = functools.lru_cache(maxsize=4)(self._compile_block)

    def dtype(self, shape: tuple[int, ...]) -> np.dtype[Any]:
        """That of a weight on the device."""
        return self._matrix_dtype if len(shape) > 1 else np.dtype(np.float32)

    def block(self, tokens: int, length: int) -> Compiled:
        """For that many new tokens, which bring the context to `length`."""
        return self._blocks(tokens, rounded(length))

    @functools.cached_property
    def head(self) -> Compiled:
        x = ShapeDtypeStruct((1, self.model.width), np.float32)
        return self._compile(functools.partial(transformer.head, self.model), x, self._shaped(self.model.head_shapes()))

    def _compile_block(self, tokens: int, length: int) -> Compiled:
        model = self.model
        return self._compile(
            functools.partial(transformer.block, model, length),
            ShapeDtypeStruct((tokens, model.width), np.float32),
            ShapeDtypeStruct((), np.int32),
            ShapeDtypeStruct((2, tokens, 1, 2, model.head_size // 2), np.float32) if model.is_llama else None,
            self._shaped(model.block_shapes()),
            self.cache,
            self.cache,
            donate=CACHES,
        )

    def _shaped(self, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, ShapeDtypeStruct]:
        return {name: ShapeDtypeStruct(shape, self.dtype(shape)) for name, shape in shapes.items()}
