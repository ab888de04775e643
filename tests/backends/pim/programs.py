"""Programs that several test modules use."""

from pathlib import Path

import numpy as np

from backends.pim.instructions import Opcode, isr, join

TRACES = Path(__file__).parent / "traces"


def gemv(outputs, inputs, channels, order="column-major"):
    """The two loop orders of SK hynix's poster with one accumulator, for weights that are already in the banks."""
    mask, groups, words = 2**channels - 1, -(-outputs // (16 * channels)), -(-inputs // 16)
    columns = np.minimum(64, words - np.arange(0, words, 64))[:, None]
    rows = np.arange(groups * len(columns)).reshape(groups, -1, 1)
    fill, bias, read = (
        isr(Opcode.WR_GB, mask=mask, columns=columns),
        isr(Opcode.WR_BIAS, mask=mask),
        isr(Opcode.RD_MAC, mask=mask),
    )
    multiply = isr(Opcode.MAC_ABK, mask=mask, columns=columns, row=rows)
    if order == "row-major":
        return join(bias, join(fill, multiply).reshape(groups, -1), read).ravel()
    return join(fill, join(bias, multiply, read).swapaxes(0, 1).reshape(len(columns), -1)).ravel()
