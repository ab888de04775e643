"""A launch of several ranks in this process: each distinct call is traced once, and the traces are linked."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import numbers
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from kernellang.callsite import refuse, user_site
from kernellang.checks.ranks import find_linked_faults, once_for_each_line
from kernellang.collector import collector_paused
from kernellang.errors import Finding, KernelError
from kernellang.ir.program import Program
from kernellang.ir.ranks.linking import Linked, link
from kernellang.ir.ranks.matching import has_collectives
from kernellang.progress import report
from kernellang.runtime import cache
from kernellang.runtime.guards import Guards
from kernellang.targets.options import Options
from kernellang.targets.selection import Target, every_target
from kernellang.tracing.call import KernelCall
from kernellang.tracing.eager_ranks import EagerRanks
from kernellang.tracing.trace import Output, Trace
from kernellang.tracing.trees import replace_leaves

PerRankInputs = (
    Sequence[tuple[Sequence[Any], Mapping[str, Any]]] | Mapping[int, tuple[Sequence[Any], Mapping[str, Any]]]
)
_PAIRS = "give an (args, kwargs) pair for each rank, as in [((x,), {}) for x in shards]"


class MultiRankExecutionError(KernelError):
    """A `KernelError` of a launch of several ranks. `rank_failures` has it for each rank that it stopped."""

    def __init__(self, finding: Finding, ranks: Sequence[int] = ()) -> None:
        super().__init__(finding)
        self.rank_failures = dict.fromkeys(ranks, KernelError(finding))


MultiRankExecutionError.__module__ = "kernellang"


@contextlib.contextmanager
def failing_on(ranks: Sequence[int], of: int) -> Iterator[None]:
    try:
        yield
    except MultiRankExecutionError:
        raise
    except KernelError as error:
        raise MultiRankExecutionError(said_of(ranks, of, error.finding), ranks) from None


def said_of(ranks: Sequence[int], of: int, finding: Finding) -> Finding:
    """The finding, saying which ranks it is about unless that is all of them."""
    which = f"rank {ranks[0]}" + f" and {len(ranks) - 1} more like it" * (len(ranks) > 1)
    return finding if len(ranks) == of else dataclasses.replace(finding, message=f"on {which}, {finding.message}")


class RankInputs(NamedTuple):
    """The keywords come first, as they do among the arrays of a `KernelCall`."""

    kwargs: dict[str, Any]
    args: tuple[Any, ...]


@dataclass(frozen=True)
class EveryRank:
    """The function of a `KernelCall` whose arguments are the `RankInputs` of each rank."""

    kernel: Callable[..., Any]

    def __call__(self, *ranks: RankInputs) -> Any:
        raise TypeError("each rank is traced on its own")


def inputs_of_ranks(
    count: Any, per_rank: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None, name: str = "ranks"
) -> list[RankInputs]:
    """What each rank is given: its pair of `per_rank`, or else the same arguments as every other."""
    if count is not None and (isinstance(count, bool) or not isinstance(count, numbers.Integral) or count < 1):
        refuse("bad-launch", f"{name} is {count!r}", "give a positive integer")
    if per_rank is None and count is not None:
        return [RankInputs(dict(kwargs or {}), tuple(args))] * int(count)
    if args or kwargs:
        refuse("bad-launch", "both arguments and per_rank_inputs are given", "put all arguments in per_rank_inputs")
    if not isinstance(per_rank, list | tuple | Mapping) or not per_rank:
        refuse("bad-launch", f"per_rank_inputs is {per_rank!r}", _PAIRS)
    if count not in (None, len(per_rank)):
        refuse("bad-launch", f"{name} is {count}, and per_rank_inputs has {len(per_rank)} entries", _PAIRS)
    if isinstance(per_rank, Mapping) and set(per_rank) != set(range(len(per_rank))):
        refuse("bad-launch", f"the keys of per_rank_inputs are {list(per_rank)}", f"use 0 to {len(per_rank) - 1}")
    pairs = [per_rank[rank] for rank in range(len(per_rank))]
    for rank, pair in enumerate(pairs):
        is_pair = isinstance(pair, list | tuple) and len(pair) == 2
        if not (is_pair and isinstance(pair[0], list | tuple) and isinstance(pair[1], Mapping)):
            refuse("bad-launch", f"per_rank_inputs[{rank}] is not a tuple of arguments and a dict of keywords", _PAIRS)
    return [RankInputs(dict(keywords), tuple(given)) for given, keywords in pairs]


def require_links(target: Target, ranks: int) -> None:
    if ranks > 1 and not target.traits.has_links:
        able = ", ".join(each.name for each in every_target() if each.traits.has_links)
        message = f"the launch has {ranks} ranks, and {target.name} has no links between chips, so it runs one"
        refuse("unsupported", message, f"run several ranks on one of {able}")


def alike(calls: Sequence[KernelCall]) -> list[list[int]]:
    """The ranks whose calls have one trace, in the order of their first."""
    classes: dict[Hashable, list[int]] = {}
    for rank, call in enumerate(calls):
        classes.setdefault(call.key, []).append(rank)
    return list(classes.values())


Prepare = Callable[[KernelCall, Target, Options, int], cache.Entry]


def prepare_ranks(world: KernelCall, chosen: Target, options: Options, prepare: Prepare) -> cache.Entry:
    """The checked trace of a call of `EveryRank`. `prepare` gives that of one rank."""
    assert isinstance(world.function, EveryRank)
    given, _ = world.substitute(lambda number, name: world.arrays[number])
    calls = [KernelCall(world.function.kernel, world.grid, each.args, each.kwargs) for each in given]
    count = len(calls)
    require_links(chosen, count)

    def traced(ranks: list[int]) -> Trace:
        with failing_on(ranks, count):
            return prepare(calls[ranks[0]], chosen, options, count).trace

    if options.eager:
        traces = EagerRanks(count).trace(lambda rank: traced([rank]))
    else:
        by_rank = {rank: trace for ranks in alike(calls) for trace in [traced(ranks)] for rank in ranks}
        traces = [by_rank[rank] for rank in range(count)]
    uses = iter(world.uses)
    places = tuple(_places(call, uses) for call in calls)
    key = (tuple(trace.program for trace in traces), places, chosen.key, options)
    if (entry := cache.find(key)) is None:
        programs = {rank: trace.program for rank, trace in enumerate(traces)}
        _warn_of_shared_writes(programs, places, options)
        linked = checked_link(programs, chosen, options, dict(enumerate(places)), len(world.arrays))
        results = [_renumbered(trace.result, linked.outputs[rank]) for rank, trace in enumerate(traces)]
        entry = cache.Entry(
            Trace(linked.program, results), Guards([]), ranks=list(zip(programs.values(), places, strict=True))
        )
        if not options.eager:
            cache.keep(key, entry)
    return entry


def _places(call: KernelCall, uses: Iterator[int]) -> tuple[int, ...]:
    """Where each of a rank's arrays is among those of all ranks."""
    places = dict(zip(call.uses, uses, strict=False))
    return tuple(places[number] for number in range(len(call.arrays)))


def checked_link(
    programs: Mapping[int, Program],
    chosen: Target,
    options: Options,
    arguments: Mapping[int, Sequence[int]] | None = None,
    count: int = 0,
) -> Linked:
    with collector_paused():
        report(f"linking {len(programs)} ranks")
        linked = link(programs, arguments, count)
        if any(map(has_collectives, set(programs.values()))):
            for finding in find_linked_faults(linked.program, chosen.machine.rules, options):
                options.report(finding)
    return linked


def _warn_of_shared_writes(programs: Mapping[int, Program], places: Sequence[Sequence[int]], options: Options) -> None:
    writers: dict[int, int] = {}
    findings = []
    for rank, program in programs.items():
        for place, buffer in zip(places[rank], program.arguments, strict=True):
            if buffer.written and (first := writers.setdefault(place, rank)) != rank:
                message = (
                    f"ranks {first} and {rank} both write one array, as {buffer.name}; it keeps what {first} wrote"
                )
                advice = "give each rank an array of its own, through per_rank_inputs"
                findings.append(user_site().finding("bad-argument", message, advice, severity="warning"))
    for finding in once_for_each_line(findings):
        options.report(finding)


def _renumbered(result: Any, numbers: Sequence[int]) -> Any:
    return replace_leaves(result, "", functools.partial(_renumbered_leaf, numbers))


def _renumbered_leaf(numbers: Sequence[int], leaf: Any, path: str) -> Output | None:
    return Output(numbers[leaf.number], leaf.shape) if type(leaf) is Output else None
