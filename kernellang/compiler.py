"""A kernel's settings for AWS's compiler, as in `nki.compiler`. They change no result and no modelled time."""

from __future__ import annotations

import dataclasses
import enum
from typing import Any

from kernellang.callsite import refuse, user_facing
from kernellang.errors import KernelTypeError, KernelValueError

__all__ = [
    "AddressRotation",
    "Allocation",
    "AllocationMode",
    "CompileConfig",
    "OptLevel",
    "SchedulingHeuristic",
    "SpecializationConfig",
]


class AddressRotation(enum.Enum):
    """Which tiles AWS's compiler may move to another address."""

    AUTO = "auto"
    ENABLE = "enable"
    DISABLE = "disable"


class Allocation(enum.Enum):
    """The algorithm by which AWS's compiler places tiles."""

    COLORING = "coloring"
    LINEAR = "linear"


class AllocationMode(enum.Enum):
    """How linear-scan allocation picks an address."""

    RING = "ring"
    FAST = "fast"
    MAX_REUSE = "max_reuse"


class SchedulingHeuristic(enum.Enum):
    """How NKI's scheduler picks among the instructions that are ready."""

    ASAP = "asap"
    CRITICAL_PATH = "critical_path"
    DMA_PREFETCH = "dma_prefetch"
    TRIVIAL = "trivial"


class OptLevel(enum.Enum):
    """How many optimisations follow linear-scan allocation."""

    O0 = 0
    O1 = 1
    O2 = 2


_KINDS: dict[str, type] = {
    "address_rotation": AddressRotation,
    "allocation": Allocation,
    "opt_level": OptLevel,
    "experimental_scheduling_heuristic": SchedulingHeuristic,
    **{f"experimental_{memory}allocation_mode": AllocationMode for memory in ("", "hbm_", "psum_", "sbuf_")},
}


def _check_types(config: Any) -> None:
    for field in dataclasses.fields(config):
        value, kind = getattr(config, field.name), _KINDS.get(field.name, bool)
        if value is not None and not isinstance(value, kind):
            members = [f"{kind.__name__}.{name}" for name in getattr(kind, "__members__", ())] or ["True", "False"]
            message = f"{type(config).__name__}: {field.name} cannot be {value!r}"
            refuse("bad-launch", message, f"use one of {', '.join(members)}", error=KernelTypeError)


@dataclasses.dataclass(frozen=True, kw_only=True)
class CompileConfig:
    """For `jit(compile_config=...)`. The options from `allocation` on are NKI 0.8's, and None leaves them to AWS."""

    address_rotation: AddressRotation = AddressRotation.AUTO
    non_ssa_legalization: bool = False
    dead_code_elim: bool = True
    barrier_check: bool = False
    prefetch_auto: bool = False
    nki_alloc_fallback: bool = True
    allocation: Allocation | None = None
    scheduling: bool | None = None
    opt_level: OptLevel | None = None
    dma_copy_elim: bool | None = None
    element_widening: bool | None = None
    engine_balancing: bool | None = None
    register_load_reuse: bool | None = None
    remove_overwritten_writes: bool | None = None
    remove_unused_instructions: bool | None = None
    sbuf_allocation_fallback: bool | None = None
    split_reused_buffers: bool | None = None
    tensor_copy_elim: bool | None = None
    experimental_allocation_mode: AllocationMode | None = None
    experimental_hbm_allocation_mode: AllocationMode | None = None
    experimental_psum_allocation_mode: AllocationMode | None = None
    experimental_sbuf_allocation_mode: AllocationMode | None = None
    experimental_scheduling_heuristic: SchedulingHeuristic | None = None

    @user_facing
    def __post_init__(self) -> None:
        _check_types(self)
        if self.scheduling and self.allocation is not Allocation.LINEAR:
            message = "CompileConfig: scheduling=True needs allocation=Allocation.LINEAR"
            refuse("bad-launch", message, "give both, or neither", error=KernelValueError)


@dataclasses.dataclass(frozen=True, kw_only=True)
class SpecializationConfig:
    """For `jit(specialization_config=...)`. With the override, a nested kernel's other config is only a warning."""

    allow_nested_config_override: bool = False

    @user_facing
    def __post_init__(self) -> None:
        _check_types(self)
