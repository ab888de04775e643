"""The tensor engine's limit on changes of current: from trn2 on, it runs at half its rate while it is little used.

AWS describes it in tools/neuron-explorer/overview-summary-page.rst. That use is counted by the rows of the array is
inferred from measurements, in which an unbroken stream of matmuls that contract 64 rows never leaves the half rate.
Nothing was measured between 64 and 128 rows.
"""

from __future__ import annotations

import math

from backends.neuron.description import NeuronCore


class Throttle:
    """Keeps a moving average of one core's use. The launch's time includes the first ramp, so it starts released."""

    __slots__ = ("_machine", "_time", "_use")

    def __init__(self, machine: NeuronCore) -> None:
        self._machine, self._time, self._use = machine, machine.launch_nanoseconds, 1.0

    def stretched(self, start: float, nanoseconds: float, rows_share: float) -> float:
        """How long an instruction takes that starts then, and that needs `nanoseconds` at the full rate."""
        machine = self._machine
        window = machine.throttle_window_nanoseconds
        use = self._use * math.exp(min(self._time - start, 0) / window)
        rate = 1 if use >= machine.throttle_release_share else machine.throttled_share
        nanoseconds /= rate
        target = rate * rows_share
        self._use, self._time = target + (use - target) * math.exp(-nanoseconds / window), start + nanoseconds
        return nanoseconds
