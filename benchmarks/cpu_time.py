"""CPU time, which other work on the machine disturbs less than it does wall time."""

import time


def timed(function, /, *arguments, **keywords):
    """The result of one call, and its seconds."""
    start = time.process_time()
    return function(*arguments, **keywords), time.process_time() - start


def best(function, /, *arguments, times=5):
    """The seconds of the quickest of several calls."""
    return min(timed(function, *arguments)[1] for _ in range(times))
