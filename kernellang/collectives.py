"""The names of `nki.collectives`, so that modules which import them load. Calling a collective says it is missing."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from kernellang.tracing.builder import fail


@dataclass(frozen=True)
class ReplicaGroup:
    """Disjoint groups of ranks."""

    ranks: Sequence[Sequence[int]]


def _missing(name: str) -> Callable[..., NoReturn]:
    def collective(*args: Any, **kwargs: Any) -> NoReturn:
        advice = "a launch is one rank; between its cores use nisa.sendrecv, or shared_hbm and nisa.core_barrier"
        fail("unsupported", f"kernellang does not run nki.collectives, and so not {name}", advice)

    return collective


all_gather = _missing("all_gather")
all_gather_v = _missing("all_gather_v")
all_reduce = _missing("all_reduce")
all_to_all = _missing("all_to_all")
all_to_all_v = _missing("all_to_all_v")
collective_permute = _missing("collective_permute")
collective_permute_implicit = _missing("collective_permute_implicit")
collective_permute_implicit_reduce = _missing("collective_permute_implicit_reduce")
collective_permute_implicit_current_processing_rank_id = _missing(
    "collective_permute_implicit_current_processing_rank_id"
)
rank_id = _missing("rank_id")
reduce_scatter = _missing("reduce_scatter")
