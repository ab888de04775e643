"""The older API's ways to launch a kernel. All run it on the current target."""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from kernellang.callsite import refuse, user_facing
from kernellang.compilation.profile import profile as modelled_profile
from kernellang.older.kernel import OlderKernel, as_older_kernel
from kernellang.profiling.profile import Profile
from kernellang.targets.arrays import kind_of
from kernellang.tracing.builder import active
from kernellang.tracing.trees import named_arrays

_MODES = ("auto", "jax", "torchxla", "baremetal", "benchmark", "simulation", "trace")


def _decorator(make: Callable[[OlderKernel], OlderKernel], function: Any) -> Any:
    """Each of these is used as `f(kernel, **options)` or as `f(**options)(kernel)`."""
    return (
        user_facing(lambda function: make(as_older_kernel(function)))
        if function is None
        else make(as_older_kernel(function))
    )


@user_facing
def jit(func: Any = None, mode: str = "auto", **kwargs: Any) -> Any:
    """Makes a function a kernel. Keywords for AWS's compiler are accepted, and change nothing."""
    if mode not in _MODES:
        refuse("bad-launch", f"jit has no mode {mode!r}", f"use one of {', '.join(_MODES)}")
    if mode == "benchmark":
        return benchmark(func, **kwargs)
    return _decorator(lambda kernel: kernel.changed(is_simulated=mode == "simulation"), func)


@user_facing
def baremetal(kernel: Any = None, **kwargs: Any) -> Any:
    """The kernel, for NumPy arguments. No NEFF or trace file is written."""
    return _decorator(OlderKernel.changed, kernel)


@user_facing
def simulate_kernel(kernel: Any, *args: Any, **kwargs: Any) -> Any:
    """Runs a kernel, `kernel[grid]` or an undecorated function. As in AWS's simulator, bfloat16 is held in float32."""
    return as_older_kernel(kernel).changed(is_simulated=True)(*args, **kwargs)


@dataclass(frozen=True)
class ModelledLatency:
    """The timing model is deterministic, so every percentile is its one time."""

    profile: Profile

    def get_latency_percentile(self, percentile: float) -> float:
        """Microseconds of modelled time, start-up included. Nothing was measured."""
        if not 0 <= percentile <= 100:
            refuse("bad-argument", f"there is no percentile {percentile!r}", "give a number from 0 to 100")
        assert self.profile.seconds is not None
        return self.profile.seconds * 1e6

    def __str__(self) -> str:
        time = self.get_latency_percentile(50)
        return f"{time:,.2f} us at every percentile: modelled time on {self.profile.target}, not a measurement"


@dataclass(frozen=True)
class BenchmarkResult:
    """`profile` is what `kl.profile` gives."""

    nc_latency: ModelledLatency
    profile: Profile


class BenchmarkedKernel(OlderKernel):
    """After a call, `benchmark_result` has its modelled time. Launches with brackets report to it too."""

    def __init__(self, kernel: OlderKernel, owner: BenchmarkedKernel | None = None) -> None:
        super().__init__(kernel.body, kernel.settings)
        self._owner = owner or self
        self.benchmark_result: BenchmarkResult | None = None

    @user_facing
    def __getitem__(self, grid: Any) -> BenchmarkedKernel:
        return BenchmarkedKernel(super().__getitem__(grid), self._owner)

    @user_facing
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if active.get() is not None:
            return super().__call__(*args, **kwargs)
        kernel, arrays = self.changed(), named_arrays((args, kwargs), "").values()
        result = None if "shape" in map(kind_of, arrays) else kernel(*args, **kwargs)
        timed = modelled_profile(kernel, *args, kwargs=kwargs)
        self.benchmark_result = self._owner.benchmark_result = BenchmarkResult(ModelledLatency(timed), timed)
        print(f"kernellang: {self.func.__name__} takes {self.benchmark_result.nc_latency}", file=sys.stderr)
        return result


@user_facing
def benchmark(kernel: Any = None, **kwargs: Any) -> Any:
    """A kernel that also models its time. Shapes will do for arguments, and it then returns None."""
    return _decorator(BenchmarkedKernel, kernel)


@user_facing
def profile(func: Any = None, **kwargs: Any) -> Any:
    """As `benchmark`: `benchmark_result.profile` stands for the files that `neuron-profile` would read."""
    return benchmark(func)
