"""Runs a program on arrays, or on tracers by binding the primitive `kernellang_launch`.

Its parameters are the `program`, the `kernel` that runs it, and `batches`: for each leading axis that `vmap` added,
outermost first, which operands have it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from kernellang.collector import collector_paused
from kernellang.ir.program import Program
from kernellang.targets.options import Options
from lowering.jax.function import LoweredProgram
from lowering.jax.host import Host, tells_host

Batches = tuple[tuple[bool, ...], ...]


class JaxExecutable:
    """The jax target's executable. It is lowered when it first runs, which a launch inside a model never does."""

    def __init__(self, program: Program, precise: bool, options: Options) -> None:
        self.program = self._executed = program
        self.has_effects = tells_host(program, options)
        self._precise, self._options = precise, options
        self._functions: dict[tuple[Batches, bool], Callable[..., Any]] = {}

    @functools.cached_property
    def _lowered(self) -> LoweredProgram:
        with collector_paused():
            return LoweredProgram(self._executed, self._precise, self._options, self.has_effects)

    @property
    def host(self) -> Host:
        return self._lowered.host

    def __repr__(self) -> str:
        return self.program.name

    def __call__(self, inputs: Sequence[Any]) -> Sequence[Any]:
        if any(isinstance(array, jax.core.Tracer) for array in inputs):
            return launch_p.bind(*inputs, program=self.program, kernel=self, batches=())  # type: ignore[no-any-return]
        # The caller expects arrays, even if it is itself being traced, and may change its own as soon as this returns.
        with jax.core.eval_context():
            outputs, status = jax.block_until_ready(self.function((), False)(*inputs))
            self.host.report(status)
        return outputs  # type: ignore[no-any-return]

    def function(self, batches: Batches, differentiable: bool) -> Callable[..., Any]:
        """Gives the outputs and the status."""
        key = (batches, differentiable)
        if key not in self._functions:

            def run(*operands: Array) -> Any:
                return self._over(batches, operands, differentiable)

            run.__name__ = self.program.name
            # Each segment is jitted. One jit around them all would have XLA compile each of their occurrences.
            self._functions[key] = jax.jit(run) if batches or differentiable or self._lowered.is_one_piece else run
        return self._functions[key]

    def _over(self, batches: Batches, operands: Sequence[Array], differentiable: bool) -> Any:
        """A batch runs an example at a time, so each has the bits, prints and faults of a launch of its own."""
        if not batches:
            return self._lowered(*operands, differentiable=differentiable)

        def example(mapped: dict[int, Array]) -> Any:
            chosen = [mapped.get(place, operand) for place, operand in enumerate(operands)]
            return self._over(batches[1:], chosen, differentiable)

        return lax.map(example, {place: operand for place, operand in enumerate(operands) if batches[0][place]})


def _run(*operands: Array, program: Program, kernel: JaxExecutable, batches: Batches) -> list[Array]:
    outputs, status = kernel.function(batches, False)(*operands)
    kernel.host.report(status)
    return outputs  # type: ignore[no-any-return]


@functools.cache
def _host_effects() -> Any:
    """Those of JAX's own debugging, which every transformation allows and none drops."""
    return jax.make_jaxpr(lambda: jax.debug.callback(lambda: None))().effects


def _results(*operands: Any, program: Program, kernel: JaxExecutable, batches: Batches) -> tuple[list[Any], Any]:
    sizes = []
    for level, mapped in enumerate(batches):
        place = mapped.index(True)
        sizes.append(operands[place].shape[sum(outer[place] for outer in batches[:level])])
    results = [jax.core.ShapedArray((*sizes, *buffer.shape), buffer.dtype.numpy) for buffer in program.outputs]
    return results, _host_effects() if kernel.has_effects else frozenset()


def _jvp(
    primals: Sequence[Array], tangents: Sequence[Any], *, program: Program, kernel: JaxExecutable, batches: Batches
) -> Any:
    moving = {place: tangent for place, tangent in enumerate(tangents) if type(tangent) is not ad.Zero}

    def run(varied: dict[int, Array]) -> Any:
        return kernel.function(batches, True)(*(varied.get(place, primal) for place, primal in enumerate(primals)))

    outputs, output_tangents, status = jax.jvp(run, ({at: primals[at] for at in moving},), (moving,), has_aux=True)
    if kernel.host.prints:
        launch_p.bind(*map(lax.stop_gradient, primals), program=program, kernel=kernel, batches=batches)
    else:
        kernel.host.report(status)
    return outputs, output_tangents


def _batch(operands: Sequence[Array], axes: Sequence[int | None], *, batches: Batches, **params: Any) -> Any:
    moved = [
        each if axis is None else jax.numpy.moveaxis(each, axis, 0) for each, axis in zip(operands, axes, strict=True)
    ]
    outputs = launch_p.bind(*moved, batches=(tuple(axis is not None for axis in axes), *batches), **params)
    return outputs, [0] * len(outputs)


launch_p = Primitive("kernellang_launch")
launch_p.multiple_results = True
launch_p.def_impl(_run)
launch_p.def_effectful_abstract_eval(_results)
mlir.register_lowering(launch_p, mlir.lower_fun(_run, multiple_results=True))
ad.primitive_jvps[launch_p] = _jvp
batching.primitive_batchers[launch_p] = _batch
