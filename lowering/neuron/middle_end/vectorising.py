"""Loop vectorisation, as far as it concerns DMA: one instruction issues the narrow transfers of several passes.

    for m: load x[m]  (128 x 2)      ->      for m in steps of 256: load x[m : m + 256]

The runs stay as short as they were, so only the time to issue is saved. A loop over tiles that leave partitions empty
was measured to stay as it is.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from backends.neuron.description import NeuronCore
from kernellang.ir.memory import SBUF
from lowering.neuron.issues import Issue, TimedStep
from lowering.neuron.middle_end.hoisting import Rewrite
from lowering.neuron.transfers import MERGED

_WIDEST = 512
"""Elements in a partition of the merged transfer, which is the compiler's usual tile."""


def vectorise_transfers(steps: Sequence[TimedStep], machine: NeuronCore) -> Rewrite:
    result, merged = list(steps), []
    widths: dict[Hashable, int] = {}
    for position, step in enumerate(steps):
        if type(step) is not Issue or step.instruction.engine != "dma" or step.instruction.mode or len(step.views) != 2:
            continue
        tiles = [view for view in step.views if view.storage.space is SBUF and view.storage.address is None]
        if len(tiles) != 1 or tiles[0].shape[0] != machine.partitions:
            continue
        width, line = tiles[0].size // machine.partitions, (step.instruction.site, step.instruction.core)
        if width * tiles[0].dtype.itemsize >= machine.dma_least_run_bytes:
            continue
        if widths.get(line, _WIDEST) + width > _WIDEST:
            widths[line] = width
        else:
            widths[line] += width
            result[position] = step.changed(mode=MERGED)
            merged.append(step.instruction)
    return result, merged
