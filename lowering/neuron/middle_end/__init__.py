"""What the middle end of AWS's older compiler does to a kernel, as passes over the instructions that are timed.

Only the timing model sees their result, so no value can change. Each pass gives the new steps, and the instructions
that it removed or changed.
"""

from __future__ import annotations

from collections.abc import Sequence

from backends.neuron.description import NeuronCore
from kernellang.ir.ops import Instruction
from lowering.neuron.issues import TimedStep
from lowering.neuron.middle_end.engine_choice import choose_engines
from lowering.neuron.middle_end.hoisting import hoist_arithmetic, hoist_loads
from lowering.neuron.middle_end.transposing import lower_transposing_loads
from lowering.neuron.middle_end.vectorising import vectorise_transfers

PASSES = {
    "hoisting arithmetic": hoist_arithmetic,
    "hoisting loads": hoist_loads,
    "transposing loads on the tensor engine": lower_transposing_loads,
    "vectorising transfers": vectorise_transfers,
    "moving work to the scalar engine": choose_engines,
}


def rewritten(steps: Sequence[TimedStep], machine: NeuronCore) -> tuple[list[TimedStep], dict[str, list[Instruction]]]:
    """With the instructions that each pass touched, if it touched any."""
    result, touched = list(steps), {}
    for name, run in PASSES.items():
        result, instructions = run(result, machine)
        if instructions:
            touched[name] = instructions
    return result, touched
