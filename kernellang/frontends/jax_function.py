"""The front end for NumPy-style and JAX functions."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from kernellang.callsite import refuse
from kernellang.errors import Finding, KernelError, first_line
from kernellang.frontends.arguments import Arguments, name_of, split_result
from kernellang.frontends.imported import Imported
from kernellang.frontends.in_place_changes import lost_changes
from kernellang.frontends.jaxpr.converter import Converter
from kernellang.frontends.jaxpr.origins import is_users
from kernellang.frontends.model import Model
from kernellang.frontends.numpy_constants import refuse_cut_constants
from kernellang.frontends.numpy_style import numpy_takes_tracers
from kernellang.runtime import arrays, launch, ports
from kernellang.runtime.arrays import Array
from kernellang.runtime.options import current_options
from kernellang.tracing.trees import replace_leaves

_NEEDS_VALUES = {
    jax.errors.TracerArrayConversionError: (
        "a traced array is turned into a NumPy array",
        "leave out np.array and np.asarray, index a NumPy array as jnp.asarray(table)[indices], "
        "and in place of out[i] = row, use np.stack",
    ),
    jax.errors.NonConcreteBooleanIndexError: ("a mask as an index makes a shape depend on data", "use np.where"),
    (jax.errors.ConcretizationTypeError, jax.errors.TracerIntegerConversionError): (
        "Python asks for the contents of an array, which exist only when the compiled function runs",
        "use np.where or lax.cond for a choice, and pass a Python number where a constant is meant",
    ),
}


def import_function(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Imported:
    name, sample = name_of(function), Arguments(function, args, kwargs)
    shapes = [_shape_of(path, array) for path, array in sample.arrays.items()]
    kinds = list(map(arrays.kind_of, sample.arrays.values()))
    numpy_arguments = {place: path for place, path in enumerate(sample.arrays) if kinds[place] == "numpy"}
    skeleton, paths = None, list[str]()

    def flat(*tracers: Any) -> list[Any]:
        nonlocal skeleton, paths
        with numpy_takes_tracers(type(tracers[0]) if tracers and numpy_arguments else None):
            skeleton, results = split_result(sample.call(function, tracers), name)
        paths = list(results)
        return [each if arrays.kind_of(each) == "tracer" else _constant(each, path) for path, each in results.items()]

    with jax.enable_x64(False):
        jaxpr, converter = _trace(flat, shapes, name), Converter()
        refuse_cut_constants(function, name, jaxpr)
        for finding in lost_changes(jaxpr.jaxpr, numpy_arguments):
            current_options().report(finding)
        inputs = {
            path: converter.argument(path, each, ports.dtype_name(array.dtype) in ("int64", "uint64"))
            for (path, array), each in zip(sample.arrays.items(), shapes, strict=True)
        }
        results = converter.call(jaxpr, list(inputs.values()))
        suffix = "_" * any(path in inputs for path in paths)  # a parameter may be called `result`
        model = converter.finish(
            name, list(inputs.values()), {p + suffix: term for p, term in zip(paths, results, strict=True)}
        )

    def inner_values(feeds: Mapping[str, Any], names: Collection[str]) -> dict[str, Array]:
        terms = {name: term for name, term in converter.recipes.by_value().items() if name in names}
        given = {term: arrays.to_numpy(feeds[path]).astype(term.dtype) for path, term in inputs.items()}
        return dict(zip(terms, map(np.asarray, converter.recipes.evaluate(list(terms.values()), given)), strict=True))

    return Imported(
        model=Model(name=name, onnx=model, kernels=converter.kernels),
        positional=sample.positional,
        constants=sample.constants,
        result=skeleton,
        native=lambda *args, **kwargs: _run_natively(function, args, kwargs),
        inner_values=inner_values,
        framework="itself, run natively",
    )


def _shape_of(path: str, array: Any) -> jax.ShapeDtypeStruct:
    dtype = arrays.dtype_of(ports.narrow_name(array.dtype))
    if dtype is None or dtype.kind == "packed":
        advice = "draw random numbers outside the function" if "key" in str(array.dtype) else "convert it to float32"
        refuse("bad-argument", f"argument {path} is {array.dtype}, which the device does not have", advice)
    return jax.ShapeDtypeStruct(tuple(array.shape), dtype.numpy, weak_type=getattr(array, "weak_type", False))


def _constant(array: Any, path: str) -> Array:
    return ports.narrowed(arrays.to_numpy(array), path)


def _trace(flat: Callable[..., Any], shapes: Sequence[Any], name: str) -> Any:
    try:
        with launch.kernels_kept():
            return jax.make_jaxpr(flat)(*shapes)
    except KernelError as error:
        if error.code == "outside-kernel":
            refuse("unsupported", f"{name} calls instructions, so it is a kernel", "decorate the function with @kl.jit")
        raise
    except (TypeError, IndexError, ValueError, NotImplementedError) as problem:
        frames = traceback.extract_tb(problem.__traceback__)
        if (diagnosis := _diagnosis(problem, is_users(frames[-1].filename))) is None:
            raise
    code, message, advice = diagnosis
    file, line = next(((each.filename, each.lineno) for each in frames[::-1] if is_users(each.filename)), (None, None))
    raise KernelError(Finding(code=code, message=message, help=advice, file=file, line=line))


def _diagnosis(problem: Exception, raised_by_user: bool) -> tuple[str, str, str] | None:
    """The code, message and help for what only tracing objects to. None for an error of the function's own."""
    if "are immutable" in str(problem) and not raised_by_user:
        message = "an array is changed in place, and a compiled function changes none"
        return "traced-value", message, "write x = x.at[i].set(y)"
    if isinstance(problem, NotImplementedError) and not raised_by_user:
        return "unsupported", f"JAX cannot trace this: {first_line(problem)}", "write it in other terms"
    known = (words for kinds, words in _NEEDS_VALUES.items() if isinstance(problem, kinds))  # type: ignore[arg-type]
    return next((("traced-value", *words) for words in known), None)


def _run_natively(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """On copies: NumPy arrays where those were given and will do, and else JAX arrays."""

    def run(convert: Callable[[Any], Any]) -> Any:
        given = replace_leaves((args, kwargs), "", lambda leaf, _: convert(leaf) if arrays.kind_of(leaf) else None)
        return function(*given[0], **given[1])

    try:
        return run(lambda array: array if arrays.kind_of(array) == "jax" else np.array(arrays.to_numpy(array)))
    except (TypeError, AttributeError, IndexError):
        with numpy_takes_tracers():  # for its use of jax.grad
            return run(lambda array: jnp.asarray(arrays.to_numpy(array)))
