"""The rules for a new tensor: its shape, its memory and, where the user places it, its address."""

from __future__ import annotations

from typing import Any

from kernellang.errors import Finding
from kernellang.ir.dtypes import MICROSCALING, DType, float32, uint32
from kernellang.ir.memory import ON_CHIP, PSUM, SBUF, SHARED_HBM, Buffer
from kernellang.ir.ops import Instruction, Map
from kernellang.ir.source import Site
from kernellang.tensor.arguments import as_dtype, as_ints, as_space
from kernellang.tracing.aliasing import PlacedTiles
from kernellang.tracing.builder import Builder, fail

_ENDLESS_ALLOCATIONS = 1_000_000


class TooTallError(Exception):
    """A tile has more rows than the chip has partitions."""

    def __init__(self, storage: Buffer, fault: Finding) -> None:
        self.storage, self.fault = storage, fault


def allocate(
    builder: Builder, site: Site, shape: Any, dtype: Any, space: Any, name: str | None, address: Any
) -> Buffer:
    """In a long trace, a tile like the last one of its line has been judged already."""
    builder.allocations += 1
    if builder.allocations == _ENDLESS_ALLOCATIONS:
        _warn_of_endless_loop(builder, site)
    like = builder.tiles.get(site) if address is None and type(shape) is tuple else None
    if like and like.dtype is dtype and like.space is space and like.shape == shape and like.name == name:
        buffer = Buffer(like.shape, dtype, space, site, builder.core, like.name)
        buffer.form = like.form
        return buffer
    if type(shape) is not tuple or any([type(size) is not int for size in shape]):  # noqa: C419 (a list is faster)
        shape = as_ints(shape, "a size")
    if type(dtype) is not DType:
        dtype = as_dtype(dtype)
    on_chip = space in ON_CHIP
    if not shape or min(shape) < on_chip:
        advice = "every size must be at least 1; let a core or a loop pass with nothing to do skip the allocation"
        fail("illegal-operand", f"a tensor cannot have shape {shape}", advice)
    buffer = Buffer(shape, dtype, space, site, builder.core, name or "")
    if on_chip:
        if shape[0] > builder.rules.partitions:
            limit = builder.rules.partitions
            message = f"a tile of shape {shape} needs {shape[0]} partitions, and {space} has {limit}"
            advice = f"loop over dimension 0 in tiles of at most nl.tile_size.pmax ({limit})"
            raise TooTallError(buffer, site.finding("illegal-operand", message, advice))
        if builder.rules.generation < 4 and dtype in MICROSCALING:
            message = f"{dtype} needs trn3 or later, and the target is {builder.rules.name}"
            advice = 'launch inside kl.target("trn3"), or use nl.float8_e4m3'
            builder.launch.report(buffer.site, "unsupported", message, advice)
        if address is not None:
            _place(builder, buffer, address)
        if builder.launch.options.zero_tiles:  # not through `emit`: this is no write, and must not hide an alias's data
            start = Instruction("nl.ndarray", "vector", buffer.site, builder.core)
            builder.scope.ops.append(Map(start, buffer.whole(), 0, (0,), float32 if dtype.kind == "float" else uint32))
        elif address is None and builder.encoder is not None:
            builder.encoder.describe(buffer)
            builder.tiles[site] = buffer
        return buffer
    as_space(space)
    if address is not None:
        fail("illegal-operand", f"a tensor in {space} cannot be given an address", "address= places tiles on chip")
    builder.launch.require_hbm((buffer,))
    if space is SHARED_HBM:
        buffer.core = None
        return builder.share(buffer)
    return buffer


def _warn_of_endless_loop(builder: Builder, site: Site) -> None:
    """No limit counts allocations, so the loop is legal. The warning goes out at once, since the trace may not end."""
    message = f"{builder.allocations:,} tensors have been allocated with no instruction between them"
    advice = "make sure that the loop ends"
    builder.launch.options.report(
        site.finding("too-many-instructions", message, advice, *site.loops(), severity="warning")
    )


def _place(builder: Builder, buffer: Buffer, address: Any) -> None:
    numbers = as_ints(address, "an address")
    if len(numbers) != 2:
        fail("illegal-operand", f"{address!r} is not an address", "write address=(partition, byte offset)")
    partition, byte = buffer.address = (numbers[0], numbers[1])
    builder.placed = builder.placed or PlacedTiles(builder)
    rules = builder.rules
    size = rules.sbuf_bytes if buffer.space is SBUF else rules.psum_bytes
    alignment = rules.psum_bank_bytes if buffer.space is PSUM else buffer.dtype.itemsize
    fits = 0 <= partition <= rules.partitions - buffer.shape[0] and 0 <= byte <= size - buffer.partition_bytes
    if fits and not byte % alignment:
        return
    for what, start, length, limit in (
        ("partitions", partition, buffer.shape[0], rules.partitions),
        ("bytes", byte, buffer.partition_bytes, size),
    ):
        if start < 0 or start + length > limit:
            message = (
                f"{buffer.label} is placed at {what} {start} to {start + length - 1}, "
                f"and {buffer.space} on {rules.name} has {limit}"
            )
            advice = "address=(partition, offset) counts bytes of a partition"
            builder.launch.report(buffer.site, "out-of-bounds", message, advice)
    if byte % alignment:
        unit = "a PSUM bank" if buffer.space is PSUM else f"an element of {buffer.dtype}"
        message = f"{buffer.label} is placed at byte {byte}, which is not the start of {unit}"
        builder.launch.report(buffer.site, "illegal-operand", message, f"use a multiple of {alignment}")
