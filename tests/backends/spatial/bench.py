"""Runs a few lines of assembly on arrays, for the tests of this folder."""

import numpy as np
import pytest
from hypothesis import Phase, settings

from backends.spatial.assembly.parser import parse
from backends.spatial.chip import load_chip
from backends.spatial.emulator import Emulator, load
from kernellang.errors import KernelError

# Shrinking a seed teaches nothing, and takes minutes.
seeded = settings(derandomize=True, deadline=None, database=None, max_examples=20, phases=[Phase.generate])
TINY = load_chip(groups=1, l2bs_per_group=1, l1bs_per_l2b=2, mabs_per_l1b=4, lm_size=64, l1bm_size=256)


def dumps(text, chip=None, lenient=False):
    return Emulator(chip).run(load(parse(text, chip), chip, lenient))


def values(text, chip=None):
    """The long word of each line that `d get` or `d getd` printed."""
    return [int(line.split(" #")[0].rsplit("0x", 1)[1].rstrip(")"), 16) for line in dumps(text, chip)]


def refusal(text, chip=None, lenient=False):
    with pytest.raises(KernelError) as caught:
        dumps(text, chip, lenient)
    return caught.value


def in_mab(text, bits=32, result_bits=None, **memories):
    """Run on one MAB. `memories` gives the elements of each PE's `m`, `n`, `r` or `s`; GRF1 comes back that way."""
    lines = []
    for memory, pes in memories.items():
        for pe, elements in enumerate(pes):
            payload = "".join(f"{int(element):0{bits // 4}x}" for element in elements)
            payload += "0" * (-len(payload) % 16)
            lines.append(f"d set $l{memory}0n0b0m0p{pe} {len(payload) // 16} {payload}")
    long_words = np.array(values("\n".join([*lines, text, "d get $ls0n0b0m0 8"]), TINY), ">u8")
    return long_words.view(f">u{(result_bits or bits) // 8}").reshape(4, -1).tolist()
