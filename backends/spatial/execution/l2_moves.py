"""Moves between an L2BM and its L1BMs, and into the address table."""

from __future__ import annotations

import functools

import numpy as np

from backends.spatial import instructions as isa
from backends.spatial import links
from backends.spatial.chip import CYCLES, Chip
from backends.spatial.execution.bus import split
from backends.spatial.execution.reductions import reduce_long_words
from backends.spatial.execution.tree import Commit, Operation, Tree, run


def down_operation(move: isa.L2Down, chip: Chip) -> Operation:
    l2_rate, l1_rate = links.l2_rates(move, chip)
    source, l1bs = run(move.l2_address, CYCLES * l2_rate, chip.l2bm_size), links.members(move.l1bs, chip)
    chunks = [l1b * (l2_rate // l1_rate) // chip.l1bs_per_l2b for l1b in l1bs]

    def operation(tree: Tree) -> Commit:
        data = tree.l2bm[:, source][tree.live].reshape(len(tree.live), CYCLES, -1, l1_rate)
        values = data.take(chunks, axis=2).transpose(1, 3, 0, 2).reshape(CYCLES * l1_rate, len(tree.live), -1)
        return functools.partial(tree.write_l1bm, move.l1_address, values, l1bs if move.l1bs else slice(None))

    return operation


def up_operation(move: isa.L2Up, chip: Chip) -> Operation:
    l2_rate, l1_rate = links.l2_rates(move, chip)
    target, l1bs = run(move.l2_address, CYCLES * l2_rate, chip.l2bm_size), links.members(move.l1bs, chip)
    where = target if isinstance(target, slice) else target[None]

    def operation(tree: Tree) -> Commit:
        data = tree.read_l1bm(move.l1_address, CYCLES * l1_rate).take(l1bs, axis=2)
        chunks = data.reshape(CYCLES, l1_rate, len(tree.live), l2_rate // l1_rate, -1).transpose(4, 2, 0, 3, 1)
        sent = reduce_long_words(chunks, move.reduction) if move.reduction else chunks[0]
        l2bs = tree.live if isinstance(where, slice) else np.array(tree.live)[:, None]
        return functools.partial(tree.l2bm.__setitem__, (l2bs, where), sent.reshape(len(tree.live), -1))

    return operation


def across_operation(move: isa.L2Across, chip: Chip) -> Operation:
    senders = links.receivers(move.senders, chip)

    def operation(tree: Tree) -> Commit:
        values = tree.read_l1bm(move.source_address, CYCLES * links.L1_LINK).take(list(senders.values()), axis=2)
        return functools.partial(tree.write_l1bm, move.destination_address, values, list(senders))

    return operation


def stage_operation(stage: isa.StageAddresses, chip: Chip) -> Operation:
    source = run(stage.l2_address, links.STAGED_LONG_WORDS, chip.l2bm_size)

    def operation(tree: Tree) -> Commit:
        entries = split(tree.l2bm[stage.l2b :: chip.l2bs_per_group, source])

        def commit() -> None:
            tree.staged[:] = entries
            tree.next_staged, tree.next_entry = 0, stage.entry

        return commit

    return operation


def write_addresses(tree: Tree) -> Commit:
    """Reads in its commit, because it may pass on what `l2bmdars` stages in the same step."""

    def commit() -> None:
        for _ in range(CYCLES):
            tree.address_table[:, tree.next_entry] = tree.staged[:, tree.next_staged]
            tree.next_entry = (tree.next_entry + 1) % tree.address_table.shape[1]
            tree.next_staged = (tree.next_staged + 1) % tree.staged.shape[1]

    return commit
