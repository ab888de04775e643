"""Keeps the modelled supply above its minimum by easing into heavy work.

    hmfma; hmfma; hmfma; hmfma; hmfma      ->      hmfma; hmfma; hmfma; nop; hmfma; hmfma

An idle step is safe anywhere: it only widens gaps, and it keeps the forwarded values.
"""

from __future__ import annotations

from collections.abc import Sequence

from backends.spatial import instructions as isa
from backends.spatial.chip import Chip
from backends.spatial.timing import TimingModel
from lowering.spatial.codegen.scheduler import Placed

COMMENT = "power ramp"
_MARGIN = 0.02
"""The share of the allowed droop that is kept for transfers, which start to draw current whatever the steps do."""
_PATIENCE = 64
"""Idle steps after which waiting is taken not to help. The run then warns of the undervoltage."""


def ramp(program: Sequence[Placed], chip: Chip) -> list[Placed]:
    floor = chip.minimum_volts + _MARGIN * (chip.supply_volts - chip.minimum_volts)
    timeline = TimingModel(chip)
    result = []
    for placed in program:
        step = placed.instruction
        if isinstance(step, isa.Step) and step.expressions:
            for _ in range(_PATIENCE):
                if timeline.volts_if(step) >= floor:
                    break
                result.append(Placed(isa.Step(comment=COMMENT, origin=step.origin), placed.node))
                timeline.add(result[-1].instruction)
        timeline.add(step)
        result.append(placed)
    return result
