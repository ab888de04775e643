"""The moves between L2BM, L1BM and the PEs: how many long words each cycle takes, and which L1Bs take part."""

from __future__ import annotations

from backends.spatial.chip import PES, Chip
from backends.spatial.instructions import L1Down, L1Set, L1Up, L2Down, L2Up

L1_LINK = 16
"""Long words a cycle between L2BM and one L1BM. Dealing and collecting (`l2bmd`) use half of it."""
STAGED_LONG_WORDS = 256
"""What `l2bmdars` reads."""


def l1_rate(move: L1Down | L1Up, chip: Chip) -> int:
    """By how many long words the L1BM address advances each cycle."""
    if move.mode == "p":
        return 1
    senders = {"d": chip.mabs_per_l1b, "m4": chip.mabs_per_l1b // 4, "r4": chip.mabs_per_l1b // 4}.get(move.mode, 1)
    return senders * PES * (2 if move.wide else 1)


def l2_rates(move: L2Down | L2Up, chip: Chip) -> tuple[int, int]:
    """Long words a cycle at the L2BM and at each L1BM."""
    if move.mode == "d":
        return L1_LINK // 2 * chip.l1bs_per_l2b, L1_LINK // 2
    return L1_LINK * (chip.l1bs_per_l2b // 2 if move.mode in ("b2", "r2") else 1), L1_LINK


def members(l1bs: L1Set | None, chip: Chip) -> list[int]:
    return [l1b for l1b in range(chip.l1bs_per_l2b) if l1bs is None or (l1b ^ l1bs.base) & ~l1bs.free == 0]


def receivers(senders: L1Set, chip: Chip) -> dict[int, int]:
    """For `l2bmi`: the sender of each L1B that receives."""
    sending = {l1b: (l1b & senders.free) | (senders.base & ~senders.free) for l1b in range(chip.l1bs_per_l2b)}
    return {receiver: sender for receiver, sender in sending.items() if receiver != sender}
