"""Direct allocation: `buffer=ncc.sbuf.mod_alloc(...)` and the like, which give each block an address."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from kernellang import language as nl
from kernellang.ir.memory import PSUM, SBUF, Shape, Space
from kernellang.tensor.arguments import as_ints
from kernellang.tracing.builder import fail

AddressOfBlock = Callable[..., Sequence[int]]

# What a kernel with direct allocation may not have, and the advice for each.
AUTOMATIC_TILE = "a tile with no address", "give every tile an allocator as its buffer"
INITIAL_VALUE = "an initial value", "make the tile with nl.ndarray, and fill it with t[...] = value"
SCRATCH_IN_HBM = "a tensor in HBM that is no result", "return it, or keep the data on chip"
NO_BIAS = "an activation with no bias", "call nisa.activation with an allocated column of zeros as bias="
TRANSPOSE = "a transpose on the tensor engine", "call nisa.nc_matmul with an allocated identity matrix"


@dataclass(frozen=True)
class DirectAllocator:
    """`address(block index, partitions, bytes a partition)` gives (partition, byte), with the bank first in PSUM."""

    space: Space
    address: AddressOfBlock | None = None

    def place(self, shape: Shape, blocks: int, itemsize: int, number: int) -> tuple[int, int]:
        assert self.address is not None
        index = tuple(map(int, np.unravel_index(number, shape[:blocks]))) if blocks else ()
        named = {"idx": index, "pdim_size": shape[blocks], "fdim_size": math.prod(shape[blocks + 1 :]) * itemsize}
        takes_names = named.keys() <= inspect.signature(self.address).parameters.keys()
        given = as_ints(self.address(**named) if takes_names else self.address(*named.values()), "an address")
        if len(given) != (3 if self.space is PSUM else 2):
            wanted = "(bank, partition, byte)" if self.space is PSUM else "(partition, byte)"
            fail("illegal-operand", f"the allocation function gives {given}", f"in {self.space} it returns {wanted}")
        *bank, partition, byte = given
        return partition, byte + sum(bank) * nl.tile_size.psum_bank_fmax_bytes


def _slot(index: Shape, counts: Any, name: str) -> int:
    """The row-major number of the block's index modulo `counts`."""
    sizes = as_ints(counts, f"a count in {name}")
    if min(sizes, default=1) < 1:
        fail("illegal-operand", f"{name} is {sizes}", "give a positive count for each dimension before nl.par_dim")
    places = enumerate(zip(index, sizes, strict=False))
    return sum(position % size * math.prod(sizes[axis + 1 :]) for axis, (position, size) in places)


class _Allocators:
    def __init__(self, space: Space) -> None:
        self._space = space

    def alloc(self, func: AddressOfBlock) -> DirectAllocator:
        """Places each block where `func(idx, pdim_size, fdim_size)` says. `fdim_size` counts bytes."""
        if not callable(func):
            fail("illegal-operand", f"alloc takes a function, not {func!r}", "for an address, use mod_alloc")
        return DirectAllocator(self._space, func)

    def auto_alloc(self) -> DirectAllocator:
        """The same as `nl.sbuf` or `nl.psum`."""
        return DirectAllocator(self._space)


def _modulo(base_partition: int, num_par_tiles: Any, base_addr: int, num_free_tiles: Any) -> AddressOfBlock:
    as_ints((base_partition, base_addr), "an address")
    return lambda index, partitions, size: (
        base_partition + _slot(index, num_par_tiles, "num_par_tiles") * partitions,
        base_addr + _slot(index, num_free_tiles, "num_free_tiles") * size,
    )


class _SbufAllocators(_Allocators):
    def mod_alloc(
        self, *, base_addr: int, base_partition: int = 0, num_par_tiles: Any = (), num_free_tiles: Any = ()
    ) -> DirectAllocator:
        """Blocks take turns in slots that lie side by side from byte `base_addr` on."""
        return self.alloc(_modulo(base_partition, num_par_tiles, base_addr, num_free_tiles))


class _PsumAllocators(_Allocators):
    def mod_alloc(
        self,
        *,
        base_bank: int,
        base_addr: int = 0,
        base_partition: int = 0,
        num_bank_tiles: Any = (),
        num_par_tiles: Any = (),
        num_free_tiles: Any = (),
    ) -> DirectAllocator:
        """Blocks take turns in the banks from `base_bank` on."""
        within = _modulo(base_partition, num_par_tiles, base_addr, num_free_tiles)
        return self.alloc(
            lambda index, *sizes: (base_bank + _slot(index, num_bank_tiles, "num_bank_tiles"), *within(index, *sizes))
        )


sbuf, psum = _SbufAllocators(SBUF), _PsumAllocators(PSUM)
