"""Loop vectorisation, as far as it concerns DMA: one instruction issues the narrow transfers of several passes.

    for m: load x[m]  (128 x 2)      ->      for m in steps of 16: load x[m : m + 16]

The runs stay as short as they were, so only the time to issue is saved. One transfer is issued for each least run's
worth of bytes in a partition, so the saving fades out as the tiles grow to that width. A loop over tiles of one
partition was measured to stay as it is, and that is assumed of all that leave partitions empty.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from backends.neuron.description import NeuronCore
from kernellang.ir.memory import SBUF
from lowering.neuron.issues import Issue, TimedStep
from lowering.neuron.middle_end.hoisting import Rewrite
from lowering.neuron.transfers import MERGED


def vectorise_transfers(steps: Sequence[TimedStep], machine: NeuronCore) -> Rewrite:
    result, merged = list(steps), []
    issued_ahead: dict[Hashable, int] = {}  # bytes of a partition, for each line
    for position, step in enumerate(steps):
        if type(step) is not Issue or step.instruction.engine != "dma" or step.instruction.mode or len(step.views) != 2:
            continue
        tiles = [view for view in step.views if view.storage.space is SBUF and view.storage.address is None]
        if len(tiles) != 1 or tiles[0].shape[0] != machine.partitions:
            continue
        width = tiles[0].size // machine.partitions * tiles[0].dtype.itemsize
        if width >= machine.dma_least_run_bytes:
            continue
        line = step.instruction.site, step.instruction.core
        issued_ahead[line] = issued_ahead.get(line, 0) - width
        if issued_ahead[line] < 0:
            issued_ahead[line] += machine.dma_least_run_bytes
        else:
            result[position] = step.changed(mode=MERGED)
            merged.append(step.instruction)
    return result, merged
