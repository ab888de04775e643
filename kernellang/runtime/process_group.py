"""Ranks as the processes of a `torch.distributed` group.

Each process traces and checks its own kernel. The ranks that meet in its collectives then hand their programs and
arrays to the lowest of them, which links and runs them as a launch in one process would, and hands back the results.
So every check holds across the processes, and a deadlock is found before anything runs.

All of this goes through the group's key-value store, which any backend has, and where a wait can be given up.
"""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import itertools
import json
import sys
import time
import uuid
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import numpy as np

from kernellang.checks.run_time.checked import compile_checked
from kernellang.errors import Finding, KernelError, KernelWarning, Note, first_line
from kernellang.ir import serial
from kernellang.ir.memory import Buffer
from kernellang.ir.ops import Collective, walk
from kernellang.ir.program import Program
from kernellang.ir.ranks.matching import SAME_COLLECTIVES, peers_of
from kernellang.ir.source import Site
from kernellang.ir.verify import verify
from kernellang.runtime import cache
from kernellang.runtime.guards import Guards
from kernellang.runtime.ranks import checked_link
from kernellang.targets.arrays import Array
from kernellang.targets.options import Options, announce
from kernellang.targets.selection import Target
from kernellang.tracing.trace import Trace

ABSENT_SECONDS = 60.0
"""How long to wait for a rank that is in no launch, unless the script gave its group a timeout."""
PASSED_SECONDS = 5.0
"""The same for a rank that has just run this kernel without meeting ours, or has failed in it."""
_PIECE = 4 << 20  # bytes; a TCP store refuses a value of over 8 MiB
_LONGEST_SLEEP = 0.02
_BUSY, _WAITING, _DONE, _PASSED, _FAILED = "busy", "waiting", "done", "passed", "failed"
_stored: weakref.WeakKeyDictionary[Program, list[bytes]] = weakref.WeakKeyDictionary()


def world_size() -> int:
    """That of the script's default group, or 1 if it has none."""
    distributed = sys.modules.get("torch.distributed")
    if distributed is None or not (distributed.is_available() and distributed.is_initialized()):
        return 1
    return int(distributed.get_world_size())


class GroupLaunch:
    """One launch of this process. Each rank keeps its state in the store, for those that wait for it to see."""

    def __init__(self, name: str, site: Site) -> None:
        distributed = sys.modules["torch.distributed"]
        self._store = distributed.distributed_c10d._get_default_store()
        self._rank: int = distributed.get_rank()
        self._timeout: float = self._store.timeout.total_seconds()
        is_default = self._store.timeout == distributed.constants.default_pg_timeout
        self._patience = ABSENT_SECONDS if is_default else self._timeout
        self._name, self._site = name, site
        self._ending = _PASSED

    @contextlib.contextmanager
    def shown(self) -> Iterator[None]:
        """A kernel without collectives runs whatever has become of the other processes."""
        with contextlib.suppress(RuntimeError):
            self._show(_BUSY)
        problem = ""
        try:
            yield
        except BaseException as error:
            if self._ending == _PASSED:
                self._ending, problem = _FAILED, first_line(error) or type(error).__name__
            raise
        finally:
            with contextlib.suppress(RuntimeError):
                self._show(self._ending, problem)

    def run(self, program: Program, chosen: Target, options: Options, inputs: Sequence[Array]) -> list[Array]:
        """This rank's outputs."""
        rank, peers = self._rank, peers_of(self._rank, program.schedule) - {self._rank}
        if not peers:
            return _run_together({rank: [*_as_stored(program), *map(_as_bytes, inputs)]}, chosen, options)[rank]
        self._ending = _DONE
        self._site = next(op for op in walk(program.schedule) if type(op) is Collective and op.srcs).instruction.site
        try:
            findings, *outputs = self._meet(peers, [*_as_stored(program), *map(_as_bytes, inputs)], chosen, options)
        except sys.modules["torch.distributed"].DistError as error:
            self._give_up(f"the process that holds the group's store has ended ({first_line(error)})")
        for plain in json.loads(findings):
            announce(Finding(**plain | {"notes": tuple(Note(*note) for note in plain["notes"])}))
        return [_as_array(*pair).copy() for pair in zip(outputs, program.outputs, strict=True)]

    def _meet(self, peers: set[int], parts: list[bytes], chosen: Target, options: Options) -> list[bytes]:
        """A ticket pairs a result with its launch, since that of a launch which was given up may still come."""
        rank, ticket = self._rank, uuid.uuid4().bytes
        try:
            self._store.set(_key("peers", rank), json.dumps(sorted(peers)))
            leader, *others = self._members(peers)
            if rank == leader:
                return self._lead(parts, others, chosen, options)
            self._put(_key("launch", rank), [ticket, *parts])
            while (result := self._take(_key("result", rank), leader))[0] != ticket:
                pass
            return result[1:]
        except BaseException:
            for name in ("peers", "launch"):
                self._store.set(_key(name, rank), "")
            raise

    def _members(self, peers: set[int]) -> list[int]:
        """The ranks that this one meets, and those that they meet."""
        self._show(_WAITING)
        known, pending = {self._rank}, [(self._rank, peer) for peer in sorted(peers)]
        while pending:
            asker, peer = pending.pop(0)
            if peer not in known:
                known.add(peer)
                theirs = self._await(peer, lambda asker=asker, peer=peer: self._peers_if_with(peer, asker))
                pending += [(peer, each) for each in theirs if each not in known]
        self._show(_BUSY)
        return sorted(known)

    def _peers_if_with(self, peer: int, asker: int) -> list[int] | None:
        theirs = json.loads(self._read(_key("peers", peer)) or "[]")
        return theirs if asker in theirs else None

    def _lead(self, own: list[bytes], others: list[int], chosen: Target, options: Options) -> list[bytes]:
        """Every rank gets every finding, and then its outputs."""
        launches = {self._rank: own} | {rank: self._take(_key("launch", rank), rank) for rank in others}
        tickets = {rank: launches[rank].pop(0) for rank in others}
        for rank in launches:  # before any can come back with its next launch
            self._store.set(_key("peers", rank), "")
        outputs: dict[int, list[Array]] = {}
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", KernelWarning)
            try:
                outputs, errors = _run_together(launches, chosen, options), []
            except KernelError as error:
                errors = [error.finding]
            except BaseException:
                self._ending = _PASSED
                raise
        findings = [each.message.finding for each in caught if isinstance(each.message, KernelWarning)] + errors
        text = json.dumps([{name: getattr(each, name) for name in _OF_A_FINDING} for each in findings]).encode()
        for rank in others:
            self._put(_key("result", rank), [tickets[rank], text, *map(_as_bytes, outputs.get(rank, ()))])
        for rank in others:  # this process may hold the store, and end
            self._await(rank, lambda rank=rank: not self._read(_key("result", rank)) or None)
        return [text, *map(_as_bytes, outputs.get(self._rank, ()))]

    def _await(self, peer: int, look: Callable[..., Any]) -> Any:
        """What `look` gives, once that is not None. A peer's time starts anew whenever its state changes."""
        before, since, pause = None, time.monotonic(), _LONGEST_SLEEP / 128
        while (found := look()) is None:
            if (seen := self._read(_key("state", peer))) != before:
                before, since = seen, time.monotonic()
            state, name, file, line, problem = json.loads(seen) if seen else (_DONE, "", "", 0, "")
            has_left = state in (_PASSED, _FAILED) and name == self._name
            limit = self._timeout if state == _BUSY else PASSED_SECONDS if has_left else self._patience
            if time.monotonic() - since > limit:
                what = {
                    _BUSY: f"has not finished its launch of {name} in {limit:.0f} s",
                    _WAITING: f"waits in {name} for other ranks",
                    _PASSED: f"has run {name} without meeting it",
                    _FAILED: f"has failed in {name}: {problem}",
                }.get(state, f"has launched no kernel for {limit:.0f} s")
                notes = [Note(f"rank {peer} is here" if state != _DONE else f"rank {peer} was here", file, line)]
                self._give_up(f"rank {peer} {what}", *notes * bool(seen))
            time.sleep(pause := min(2 * pause, _LONGEST_SLEEP))
        return found

    def _give_up(self, reason: str, *notes: Note) -> NoReturn:
        advice = f"{SAME_COLLECTIVES}; if a rank is only late, give init_process_group a timeout="
        message = f"rank {self._rank} is waiting in a collective of {self._name}, but {reason}"
        raise KernelError(self._site.finding("deadlock", message, advice, *notes)) from None

    def _show(self, state: str, problem: str = "") -> None:
        shown = [state, self._name, self._site.file, self._site.line, problem]
        self._store.set(_key("state", self._rank), json.dumps(shown))

    def _read(self, key: str) -> bytes:
        """Keys are emptied and never deleted, since reading a missing one blocks."""
        return bytes(self._store.get(key)) if self._store.check([key]) else b""

    def _put(self, key: str, parts: Sequence[bytes]) -> None:
        whole = b"".join(parts)
        for start in range(0, len(whole), _PIECE):
            self._store.set(f"{key}/{start}", whole[start : start + _PIECE])
        self._store.set(key, json.dumps(list(map(len, parts))))

    def _take(self, key: str, sender: int) -> list[bytes]:
        ends = np.cumsum([0, *json.loads(self._await(sender, lambda: self._read(key) or None))]).tolist()
        pieces = [f"{key}/{start}" for start in range(0, ends[-1], _PIECE)]
        whole = b"".join(map(self._store.get, pieces))
        for each in (*pieces, key):
            self._store.set(each, "")
        return [whole[start:stop] for start, stop in itertools.pairwise(ends)]


_OF_A_FINDING = [field.name for field in dataclasses.fields(Finding) if field.name not in ("causes", "levels")]


def _key(name: str, rank: int) -> str:
    return f"kernellang/{name}/{rank}"


def _as_stored(program: Program) -> list[bytes]:
    if program not in _stored:
        plain, constants = serial.to_plain(program)
        _stored[program] = [json.dumps(plain).encode(), constants]
    return _stored[program]


def _as_bytes(array: Array) -> bytes:
    return np.asarray(array).tobytes()


def _as_array(contents: bytes, buffer: Buffer) -> Array:
    return np.frombuffer(contents, buffer.dtype.numpy).reshape(buffer.shape)


def _run_together(launches: dict[int, list[bytes]], chosen: Target, options: Options) -> dict[int, list[Array]]:
    """Each launch is a stored program, its constants and its arguments."""
    digests = {rank: hashlib.sha256(text + constants).digest() for rank, (text, constants, *_) in launches.items()}
    key = (tuple(digests.items()), chosen.key, options)
    if (entry := cache.find(key)) is None:
        examples = {digest: launches[rank] for rank, digest in digests.items()}
        programs = {digest: serial.from_plain(json.loads(each[0]), each[1]) for digest, each in examples.items()}
        for program in programs.values():
            verify(program)
        linked = checked_link({rank: programs[digest] for rank, digest in digests.items()}, chosen, options)
        entry = cache.Entry(Trace(linked.program, linked.outputs), Guards([]))
        entry.executables[chosen] = compile_checked(chosen, linked.program, options)
        cache.keep(key, entry)
    given = [each for parts in launches.values() for each in parts[2:]]
    outputs = entry.executables[chosen](list(map(_as_array, given, entry.trace.program.arguments)))
    return {rank: [outputs[place] for place in places] for rank, places in entry.trace.result.items()}
