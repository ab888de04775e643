"""Communication between ranks, each of which is one launch of a kernel. Kernels import it as `ncc`."""

from kernellang.collectives.fixed import all_gather, all_reduce, all_to_all, reduce_scatter
from kernellang.collectives.groups import ReplicaGroup, rg_partition_op
from kernellang.collectives.identity import (
    collective_permute_implicit_current_processing_rank_id,
    rank_id,
    self_index_in_replica_group,
)
from kernellang.collectives.permutes import (
    collective_permute,
    collective_permute_implicit,
    collective_permute_implicit_reduce,
)
from kernellang.collectives.varying import (
    all_gather_v,
    all_gather_v_prepare,
    all_gather_v_trigger,
    all_to_all_v,
    all_to_all_v_prepare,
    all_to_all_v_trigger,
)

__all__ = [
    "ReplicaGroup",
    "all_gather",
    "all_gather_v",
    "all_gather_v_prepare",
    "all_gather_v_trigger",
    "all_reduce",
    "all_to_all",
    "all_to_all_v",
    "all_to_all_v_prepare",
    "all_to_all_v_trigger",
    "collective_permute",
    "collective_permute_implicit",
    "collective_permute_implicit_current_processing_rank_id",
    "collective_permute_implicit_reduce",
    "rank_id",
    "reduce_scatter",
    "rg_partition_op",
    "self_index_in_replica_group",
]
