"""Runs a sweep's points in local processes, on the user's Executor, or on a Dask cluster."""

from __future__ import annotations

import concurrent.futures as futures
import contextlib
import os
import signal
from collections.abc import Generator, Mapping
from typing import Any

from kernellang.callsite import refuse
from kernellang.plugins import import_extra
from kernellang.tuning.files_read import FilesRead
from kernellang.tuning.job import run_point

_CONNECT_SECONDS = 10
Row = tuple[dict[str, Any], FilesRead]
Finished = tuple[int, Row | BaseException]
"""A point's number, and its row with the files that it read, or what kept the executor from making one."""


def run_points(job: bytes, packed: Mapping[int, bytes], executor: Any) -> Generator[Finished]:
    """`executor` is None or a number of local processes, an Executor, a Dask client, or a scheduler's address."""
    if executor is None or (type(executor) is int and executor > 0):
        yield from _locally(job, packed, executor)
    elif isinstance(executor, str):
        with _client(executor) as client:
            yield from _on(client.get_executor(pure=False), job, packed)
    elif hasattr(executor, "get_executor"):
        yield from _on(executor.get_executor(pure=False), job, packed)
    elif isinstance(executor, futures.Executor):
        yield from _on(executor, job, packed)
    else:
        advice = "give a number of processes, a concurrent.futures.Executor, or a Dask client or scheduler address"
        refuse("bad-option", f"executor is {executor!r}", advice)


def _on(
    executor: futures.Executor, job: bytes, points: Mapping[int, bytes], cancels: bool = True
) -> Generator[Finished]:
    waiting: dict[futures.Future[Row], int] = {}
    try:
        for number, point in points.items():
            try:
                waiting[executor.submit(run_point, job, point)] = number
            except futures.BrokenExecutor as problem:
                yield number, problem
        for future in futures.as_completed(waiting):
            try:
                yield waiting[future], future.result()
            except (Exception, SystemExit, futures.CancelledError) as problem:  # a point's own errors are in its row
                yield waiting[future], problem
    finally:
        for future in waiting if cancels else ():
            future.cancel()


def _locally(job: bytes, points: Mapping[int, bytes], processes: int | None) -> Generator[Finished]:
    """A process that dies takes its pool's other points with it, so those that had begun run again, one at a time."""
    import loky  # unlike multiprocessing, it does not run the user's script again in each process

    most, left, suspects = processes or loky.cpu_count(), dict(points), dict[int, bytes]()
    single_threaded = {name: os.environ.get(name, "1") for name in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS")}
    while left:
        batch, lost = suspects or dict(left), {}
        workers = 1 if suspects else min(most, len(batch))
        pool = loky.ProcessPoolExecutor(workers, initializer=_leave_interrupts_to_the_parent, env=single_threaded)
        try:
            # Killing the pool ends its futures, and fails on one that was cancelled.
            with contextlib.closing(_on(pool, job, batch, cancels=False)) as finished:
                for number, outcome in finished:
                    if isinstance(outcome, futures.BrokenExecutor):
                        lost[number] = outcome
                    else:
                        del left[number]
                        yield number, outcome
        finally:
            pool.shutdown(kill_workers=True)
        if lost and suspects:
            del left[min(lost)]
            yield min(lost), lost[min(lost)]
        suspects = {} if suspects else {number: left[number] for number in sorted(lost)[:most]}


def _leave_interrupts_to_the_parent() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)


def _client(address: str) -> Any:
    distributed = import_extra("distributed", "dask", "a Dask scheduler's address")
    try:
        return distributed.Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as problem:
        reason = str(problem)
    refuse("bad-option", f"no Dask scheduler answers at {address}: {reason}", "give one such as tcp://127.0.0.1:8786")
