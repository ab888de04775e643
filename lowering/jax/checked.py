"""A launch with the run-time checks. They are part of the primitive, so they hold under `jit`, `vmap` and `grad`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array, lax

from kernellang.checks.run_time.checked import RunChecks
from kernellang.ir.program import Program
from kernellang.targets.options import Options
from lowering.jax.launch import Batches, JaxExecutable


class CheckedExecutable(JaxExecutable):
    """The host is called only if the screen raised its alarm, or if the checks need to know what steers the run."""

    def __init__(self, program: Program, precise: bool, options: Options, checks: RunChecks) -> None:
        super().__init__(checks.values.screened(program) if checks.values else program, precise, options)
        self.program = program
        self.has_effects = True
        self._checks = checks

    def function(self, batches: Batches, differentiable: bool) -> Callable[..., Any]:
        unchecked = super().function(batches, differentiable)
        inspect = functools.partial(self._inspect, batches)

        def run(*operands: Array) -> Any:
            outputs, status = unchecked(*operands)
            *outputs, alarms = outputs if self._checks.values else (*outputs, status.printed != 0)
            given = (alarms, status.running, *operands)
            if not any(isinstance(each, jax.core.Tracer) for each in given):
                inspect(*given)
            elif self._checks.steering or (not isinstance(alarms, jax.core.Tracer) and alarms.any()):
                jax.debug.callback(inspect, *map(lax.stop_gradient, given))
            elif isinstance(alarms, jax.core.Tracer):
                held = [lax.stop_gradient(each) for each in given]
                lax.cond(alarms.any(), lambda: jax.debug.callback(inspect, *held), lambda: None)
            return outputs, status

        return run

    def _inspect(self, batches: Batches, alarms: Any, running: Any, *operands: Any) -> None:
        """An example that ended in a fault is left to the report of that."""
        alarms, running = np.asarray(alarms), np.asarray(running)
        for example in np.ndindex(running.shape):

            def fetch(place: int, example: tuple[int, ...] = example) -> Any:
                own = tuple(at for at, mapped in zip(example, batches, strict=True) if mapped[place])
                return np.ascontiguousarray(np.asarray(operands[place])[own])

            if running[example]:
                self._checks.beside(fetch, bool(alarms[example].any()))
