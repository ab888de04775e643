"""The memories and their sizes, as kernels see them."""

from __future__ import annotations

from kernellang.ir.memory import HBM, ON_CHIP, PSUM, SBUF, Space
from kernellang.isa.cores import current_rules
from kernellang.isa.rules.products import ARRAY_SIZE, MOVING_MAX
from kernellang.isa.rules.reductions import BN_STATS_MAX


class _TileSize:
    """The limits of a tile on the current target. Sizes on chip are per partition unless they say otherwise."""

    gemm_stationary_fmax = ARRAY_SIZE
    gemm_moving_fmax = MOVING_MAX
    bn_stats_fmax = BN_STATS_MAX
    sbuf_min_align = psum_min_align = 4  # as NKI 0.7 reports them on trn2

    @property
    def pmax(self) -> int:
        return current_rules().partitions

    @property
    def psum_num_banks(self) -> int:
        return current_rules().psum_banks

    @property
    def psum_bank_fmax_bytes(self) -> int:
        return current_rules().psum_bank_bytes

    @property
    def psum_bank_fmax(self) -> int:
        return self.psum_bank_fmax_bytes // 4

    psum_fmax = psum_bank_fmax

    @property
    def sbuf_size_bytes(self) -> int:
        """Over all partitions."""
        return current_rules().sbuf_bytes * self.pmax

    @property
    def sbuf_fmax_bytes(self) -> int:
        return current_rules().sbuf_usable_bytes

    total_available_sbuf_size = sbuf_fmax_bytes

    @property
    def sbuf_fmax(self) -> int:
        return self.sbuf_fmax_bytes // 4


tile_size = _TileSize()


def is_hbm(buffer: Space) -> bool:
    """Whether it is shared or private HBM."""
    return buffer in HBM


def is_on_chip(buffer: Space) -> bool:
    """Whether it is SBUF or PSUM."""
    return buffer in ON_CHIP


def is_sbuf(buffer: Space) -> bool:
    """Whether it is SBUF."""
    return buffer is SBUF


def is_psum(buffer: Space) -> bool:
    """Whether it is PSUM."""
    return buffer is PSUM
