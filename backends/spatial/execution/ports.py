"""Reading and writing a PE's operands."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from backends.spatial import instructions as isa
from backends.spatial.chip import CYCLES, PES, Chip
from backends.spatial.execution.bus import Array, Bus, fit, from_lanes, lanes
from backends.spatial.execution.tree import Commit, Operation, Tree
from backends.spatial.faults import RuleError


class UnitOutput(NamedTuple):
    bus: Bus
    flags: Bus | None = None
    """None if no flag is set, or none was asked for."""
    undefined: Array | None = None
    """Where a matrix product had operands that are not block float, broadcasting to the bus."""


Reader = Callable[[Tree], Bus]
Unit = Callable[[Tree], UnitOutput]
_Writer = Callable[[Tree, UnitOutput], Commit]

_ALL = np.uint32(0xFFFFFFFF)
_NOT_BLOCK_FLOAT = "a matrix product's row or vector is not block float (convert both with bfn), so it is undefined"


@functools.lru_cache(maxsize=1 << 16)
def _rows(addresses: tuple[int, ...], width: int, size: int) -> Array:
    """The address of each `[cycle, word]`."""
    return np.array([[(address + word) % size for word in range(width)] for address in addresses])


def _varies(tree: Tree, operand: isa.Local) -> bool:
    return operand.indirect or operand.skew is not None or operand.memory in tree.bases


def _scattered(tree: Tree, operand: isa.Local, rows: Array) -> Array:
    """Where each PE has its own address: an index for the whole bus into the flattened memory."""
    offset = np.zeros((CYCLES, 1, PES, tree.mabs), np.int64) + tree.bases.get(operand.memory, 0)
    if operand.indirect:
        offset += tree.t[:, 1:2]
    if operand.skew is not None:
        offset[:, :, : operand.skew + 1] += operand.width
    # An address that is computed at run time is truncated to the operand's alignment.
    addresses = (rows[:, :, None, None] + (offset & -operand.width)) & (len(tree.local[operand.memory]) - 1)
    index: Array = addresses * (PES * tree.mabs) + np.arange(PES * tree.mabs).reshape(PES, tree.mabs)
    return index


def reader(operand: isa.Operand, chip: Chip, bits: int = 32) -> Reader:
    """Reads an operand's own words, before any modifier. `bits` is the width of a constant's elements."""
    if isinstance(operand, isa.Local):
        rows = _rows(operand.addresses, operand.width, chip.size(operand.memory))

        def read_local(tree: Tree) -> Bus:
            memory = tree.local[operand.memory]
            return memory.take(_scattered(tree, operand, rows)) if _varies(tree, operand) else memory.take(rows, axis=0)

        return read_local
    name = isa.place_of(operand)

    def read_constant(tree: Tree) -> Bus:
        value = np.uint64(1 << (bits - 1)) if name == "msb1" else tree.position(name).astype(np.uint64)
        if bits == 64:
            return from_lanes(lanes(tree.zeros(4), 64) + value)
        return tree.zeros(4) + (value * (0x10001 if bits == 16 else 1)).astype(np.uint32)

    def read_forward(tree: Tree) -> Bus:
        if name in tree.spoiled:
            raise RuleError("invalid-block-float", f"${name} is read, but {_NOT_BLOCK_FLOAT}")
        return tree.forwards[name]

    return read_constant if name in isa.CONSTANTS else read_forward if name in isa.FORWARDS else lambda tree: tree.t


def _enabled(tree: Tree, mask: isa.Mask, words: int) -> Bus:
    """The bits of a bus that a mask lets through."""
    flags = tree.masks[mask.entry]
    if mask.wide:
        upper, lower = flags >> 31, flags & 1
        return np.stack([upper[:, 0], lower[:, 0], upper[:, 1], lower[:, 1]][:words], axis=1) * _ALL
    # A narrow mask does not reach the second long word, which is written whatever the flags say.
    return flags[:, :words] if words <= 2 else np.concatenate([flags, np.full_like(flags, _ALL)], axis=1)


def _prepare(tree: Tree, output: UnitOutput, mask: isa.Mask | None, words: int) -> tuple[Bus, Bus | None]:
    enabled = _enabled(tree, mask, words) if mask else None
    if output.undefined is not None and (enabled is None or (output.undefined & (enabled != 0)).any()):
        raise RuleError("invalid-block-float", _NOT_BLOCK_FLOAT)
    return fit(output.bus, words), enabled


def _merged(old: Bus, new: Bus, enabled: Bus | None) -> Bus:
    return new if enabled is None else old ^ ((old ^ new) & enabled)


def _local_writer(operand: isa.Local, chip: Chip) -> _Writer:
    rows = _rows(operand.addresses, operand.width, chip.size(operand.memory))
    distinct = len(set(rows[:, 0].tolist())) == CYCLES

    def write(tree: Tree, output: UnitOutput) -> Commit:
        bus, enabled = _prepare(tree, output, operand.mask, operand.width)
        memory, index = tree.local[operand.memory], rows
        if _varies(tree, operand):
            memory, index = memory.reshape(-1), _scattered(tree, operand, rows)

        def commit() -> None:
            # Cycles that may meet at one address must take turns.
            for cycles in [slice(None)] if distinct and not operand.indirect else range(CYCLES):
                where = index[cycles]
                memory[where] = bus[cycles] if enabled is None else _merged(memory[where], bus[cycles], enabled[cycles])

        return commit

    return write


def _flags_writer(operand: isa.Flags) -> _Writer:
    def write(tree: Tree, output: UnitOutput) -> Commit:
        flags = tree.zeros(2) if output.flags is None else output.flags
        _prepare(tree, output, operand.mask, 2)
        # On a mask register, a write mask clears the flags that it does not select.
        masked = flags & tree.masks[operand.mask.entry] if operand.mask else flags
        return functools.partial(tree.masks.__setitem__, operand.entry, masked)

    return write


def _register_writer(operand: isa.Register) -> _Writer:
    def write_t(tree: Tree, output: UnitOutput) -> Commit:
        return functools.partial(setattr, tree, "t", _merged(tree.t, *_prepare(tree, output, operand.mask, 4)))

    def write_base(tree: Tree, output: UnitOutput) -> Commit:
        memory, words = operand.name[-2], 2 if operand.name.startswith("l") else 1
        bus, enabled = _prepare(tree, output, operand.mask, words)
        base = tree.bases.get(memory, np.zeros((PES, tree.mabs), np.uint32))
        for cycle in range(CYCLES):
            base = _merged(base, bus[cycle, -1], None if enabled is None else enabled[cycle, -1])
        return functools.partial(tree.bases.__setitem__, memory, base)

    return write_t if operand.name == "t" else write_base


def _writer(operand: isa.Operand, chip: Chip) -> _Writer:
    if isinstance(operand, isa.Local):
        return _local_writer(operand, chip)
    return _flags_writer(operand) if isinstance(operand, isa.Flags) else _register_writer(operand)


def wants_flags(producer: isa.Producer) -> bool:
    return any(isinstance(operand, isa.Flags) for operand in producer.destinations)


def delivering(unit: Unit, producer: isa.Producer, chip: Chip, forwards: bool) -> Operation:
    """The operation that sends a unit's output to its destinations and its forwarding register."""
    writers = [_writer(operand, chip) for operand in producer.destinations if isa.place_of(operand) != "nowrite"]
    name, flush = isa.forwarded_as(producer) if forwards else None, producer.flush

    def operation(tree: Tree) -> Commit:
        output = unit(tree)
        if flush:
            enabled = _enabled(tree, flush, output.bus.shape[1])
            undefined = None if output.undefined is None else output.undefined & enabled.any(axis=1, keepdims=True)
            still_undefined = undefined if undefined is not None and undefined.any() else None
            output = UnitOutput(output.bus & enabled, output.flags, still_undefined)
        commits = [write(tree, output) for write in writers]

        def commit() -> None:
            for each in commits:
                each()
            if name:
                tree.forwards[name] = output.bus
                tree.spoiled.discard(name)
                if output.undefined is not None:
                    tree.spoiled.add(name)

        return commit

    return operation
