"""Replica groups: which ranks take part in a collective together."""

from __future__ import annotations

import collections
import enum
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from kernellang.releases import Spelling
from kernellang.tensor.arguments import as_int
from kernellang.tracing.builder import Builder, active, fail

Groups = tuple[tuple[int, ...], ...]
_HOW_TO_LAUNCH = "several ranks run under kl.multi_rank_simulate, ranks= or a torch.distributed group"
_MOST_NAMED = 8
_PARTITIONED = Spelling(
    what="ReplicaGroup.from_partition_op",
    instead="write out the lists of ranks",
    source="the reference pages of nki.collectives",
    since="0.7",
)


class rg_partition_op(enum.Enum):
    """How `ReplicaGroup.from_partition_op` numbers a rank's list: `rank // n`, `rank % n` or `rank & n`."""

    div = "div"
    mod = "mod"
    bitwise_and = "and"


_PARTITIONS = {
    rg_partition_op.div: operator.floordiv,
    rg_partition_op.mod: operator.mod,
    rg_partition_op.bitwise_and: operator.and_,
}


@dataclass(frozen=True, init=False, repr=False)
class ReplicaGroup:
    """Lists of ranks, such as `[[0, 1], [2, 3]]`, each of which runs a collective apart from the others."""

    ranks: Groups

    def __init__(self, ranks: Iterable[Iterable[int]]) -> None:
        lists = list(ranks) if isinstance(ranks, Iterable) else []
        if not lists or not all(isinstance(each, Iterable) for each in lists):
            advice = "write ReplicaGroup([[0, 1]]) for one group of two ranks"
            fail("illegal-operand", f"a replica group is a list of lists of ranks, not {ranks!r}", advice)
        groups = tuple(tuple(as_int(rank, "a rank") for rank in each) for each in lists)
        counts = collections.Counter(rank for group in groups for rank in group)
        if not all(groups) or min(counts) < 0:
            fail("illegal-operand", "the replica group has an empty list or a negative rank", "ranks count from 0")
        if repeated := [rank for rank, count in counts.items() if count > 1]:
            fail("illegal-operand", f"the replica group has {_named(repeated)} twice", "put each rank in one list")
        object.__setattr__(self, "ranks", groups)

    @staticmethod
    def from_partition_op(world_size: int, op: rg_partition_op, operand: int) -> ReplicaGroup:
        """Puts the ranks for which `op(rank, operand)` is equal in one list."""
        count, operand = as_int(world_size, "world_size"), as_int(operand, "operand")
        if not isinstance(op, rg_partition_op):
            fail("illegal-operand", f"op cannot be {op!r}", "use rg_partition_op.div, .mod or .bitwise_and")
        if count < 1 or operand < (op is not rg_partition_op.bitwise_and):
            message = f"world_size is {count} and the operand of {op.name} is {operand}"
            fail("illegal-operand", message, "both must be positive; only the mask of bitwise_and may be 0")
        if builder := active.get():
            builder.uses(_PARTITIONED)
        lists: dict[int, list[int]] = {}
        for rank in range(count):
            lists.setdefault(_PARTITIONS[op](rank, operand), []).append(rank)
        return ReplicaGroup(lists.values())

    def __repr__(self) -> str:
        return f"ReplicaGroup({list(map(list, self.ranks))})"


def _named(ranks: Sequence[int]) -> str:
    listed = ", ".join(map(str, ranks[:_MOST_NAMED])) + ", ..." * (len(ranks) > _MOST_NAMED)
    return f"rank{'s' * (len(ranks) > 1)} {listed}"


def require_launched(builder: Builder, role: str, ranks: Iterable[int]) -> None:
    count = builder.launch.ranks
    if absent := sorted({rank for rank in ranks if not 0 <= rank < count}):
        message = f"{role} names {_named(absent)}, and the launch has {count} rank{'s' * (count > 1)}"
        builder.fail("illegal-operand", message, _HOW_TO_LAUNCH if count == 1 else f"the ranks are 0 to {count - 1}")


def groups_of(builder: Builder, replica_group: Any, equal: bool = False) -> Groups:
    """The lists of a group that covers the launch. With `equal`, the collective's shapes depend on their one length."""
    if not isinstance(replica_group, ReplicaGroup):
        message = f"replica_group must be a ReplicaGroup, not {replica_group!r}"
        builder.fail("illegal-operand", message, "wrap the lists of ranks, as in ncc.ReplicaGroup([[0, 1]])")
    groups, count = replica_group.ranks, builder.launch.ranks
    if max(map(max, groups)) >= count or sum(map(len, groups)) < count:
        members = {rank for group in groups for rank in group}
        require_launched(builder, "replica_group", members)
        message = f"replica_group leaves out {_named(sorted(set(range(count)) - members))} of the launch's {count}"
        builder.fail("illegal-operand", message, "every rank runs this line, so put each in one of the lists")
    if equal and len(lengths := set(map(len, groups))) > 1:
        message = f"replica_group has lists of {' and '.join(map(str, sorted(lengths)))} ranks"
        builder.fail("illegal-operand", message, "the shapes of this collective need lists of one length")
    return groups
