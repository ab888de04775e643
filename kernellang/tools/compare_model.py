"""`kl.compare` for a model: its results against those of its own framework, or of a reference."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from kernellang.frontends.sources import import_source
from kernellang.runtime import arrays, ports
from kernellang.runtime.arrays import Array
from kernellang.runtime.compiled_model import CompiledModel
from kernellang.runtime.targets import Target, target
from kernellang.tools.comparison import Comparison, name_of_reference
from kernellang.tools.departure import default_tolerances, first_departure
from kernellang.tools.donation import output_numbers
from kernellang.tools.judge import Judge
from kernellang.tools.model_compilation import compile_model
from kernellang.tools.noise import measure_noise
from kernellang.tools.outcomes import Outcome, Run, copied, require_values
from kernellang.tracing.trees import named_arrays


def compare_model(
    source: Any, args: Sequence[Any], kwargs: Mapping[str, Any], reference: Any, chosen: Sequence[Target], judge: Judge
) -> Comparison:
    require_values(map(arrays.kind_of, named_arrays((args, dict(kwargs)), "").values()))
    if not isinstance(source, CompiledModel):
        with chosen[0]:
            source = compile_model(import_source(source, args, kwargs), target=chosen[0])
    feeds = {name: np.array(arrays.to_numpy(array)) for name, array in source.named_arguments(args, kwargs).items()}
    models = [source.for_target(each) for each in chosen]
    runs = [_run(model, feeds) for model in models]
    if reference is None and source.origin is None:
        other = target("trn3", logical_cores=8) if chosen[0].machine.takes_jax else target("jax")
        against = f"{other.name}. No reference was given, so this tests only that the targets agree"
        expected = _run(source.for_target(other), feeds).results
    else:
        against = name_of_reference(reference)
        if reference is None:
            reference, against = source.origin.imported.native, source.origin.imported.framework
        if callable(reference):
            positional, keywords = copied((args, dict(kwargs)))
            reference = reference(*positional, **keywords)
        expected = _named(reference, list(runs[0].results))
    tables = [judge.rows(run, Outcome(expected, {})) for run in runs]
    wrong = next((model for model, rows in zip(models, tables, strict=True) if any(row.mismatch for row in rows)), None)
    return Comparison(
        title=f"{source.trace.program.name} against {against}",
        rows=[row for rows in tables for row in rows],
        _find_parting=functools.partial(first_departure, wrong, feeds, judge.rtol, judge.atol)
        if wrong
        else lambda: None,
        _parting_is_cheap=True,
    )


def _run(model: CompiledModel, feeds: Mapping[str, Array]) -> Run:
    numbers = output_numbers(model.trace.result, model.by_name)

    def by_name(given: Mapping[str, Array]) -> dict[str, Array]:
        outputs, _ = model.run_exposed({name: array.copy() for name, array in given.items()})
        return {name: np.asarray(outputs[number]) for name, number in numbers.items()}

    results = by_name(feeds)
    rtols, of_largest = default_tolerances(
        model, {name: model.plan.results[number] for name, number in numbers.items()}
    )
    noise = functools.cache(lambda: measure_noise(by_name, feeds, results))
    return Run(results, {}, model.target, rtols, of_largest=of_largest, noise=noise)


def _named(result: Any, names: Sequence[str]) -> dict[str, Array]:
    """An ONNX model's results go by name or, as ONNX Runtime gives them, in order."""
    result = ports.with_scalars_as_arrays(np.asarray(result) if isinstance(result, int | float) else result)
    if isinstance(result, Mapping) and result.keys() & names:
        return {name: arrays.to_numpy(array) for name, array in result.items()}
    found = {name: arrays.to_numpy(array) for name, array in named_arrays(result, "result").items()}
    in_order = isinstance(result, tuple | list) and len(found) == len(names) and not found.keys() & names
    return dict(zip(names, found.values(), strict=True)) if in_order else found
