"""PyTorch's OpInfo database through `kl.compile`, judged by torch's own results and tolerances.

python -m benchmarks.opinfo [PATTERN ...] [--samples 5] [--seed 0] [--dtype float32] [--journal FILE] [--extreme]

It needs torch and expecttest. With a journal, a run resumes where the last one stopped.
"""

from __future__ import annotations

import argparse
import collections
import fnmatch
import json
import math
import random
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

import kernellang as kl

COUNTED = ("right", "near", "refused", "wrong", "crashed")
_EXTREMES = (math.nan, math.inf, -math.inf, 0.0, -0.0, 1e-30, -1e-8, 100.0, -100.0, 1e30, -1e30, 1.0, -1.0)


def operators(patterns: Sequence[str], dtype: Any) -> list[Any]:
    named = (op for op in op_db if any(fnmatch.fnmatchcase(op.full_name, pattern) for pattern in patterns))
    return [op for op in named if dtype in op.supported_dtypes("cpu")]


def chosen_samples(op: Any, dtype: Any, count: int, seed: int) -> list[tuple[int, Any]]:
    """One at random from each of `count` equal stretches of the operator's samples, which are ordered by option."""
    torch.manual_seed(seed)
    samples, choose = list(enumerate(op.sample_inputs("cpu", dtype, set_seed=False))), random.Random(seed).choice
    stretches = np.array_split(np.arange(len(samples)), count)
    return [samples[choose(stretch.tolist())] for stretch in stretches if stretch.size]


def as_function(op: Any, sample: Any) -> tuple[Callable[..., Any], list[Any]]:
    """The sample as a function of its tensors, and those."""
    leaves, structure = tree_flatten((sample.input, sample.args, sample.kwargs), lambda each: type(each) is torch.Size)
    places = [place for place, leaf in enumerate(leaves) if torch.is_tensor(leaf)]

    def function(*tensors: Any) -> Any:
        given = dict(zip(places, tensors, strict=True))
        first, args, kwargs = tree_unflatten([given.get(*pair) for pair in enumerate(leaves)], structure)
        return [each for each in tree_leaves(op.op(first, *args, **kwargs)) if torch.is_tensor(each)]

    return function, [leaves[place] for place in places]


def copies(tensors: Sequence[Any]) -> list[Any]:
    return [each.detach().clone(memory_format=torch.contiguous_format) for each in tensors]


def with_extremes(tensor: Any) -> Any:
    if not tensor.is_floating_point():
        return tensor
    extremes = torch.tensor(_EXTREMES)[torch.randint(len(_EXTREMES), tensor.shape)].to(tensor.dtype)
    return torch.where(torch.rand(tensor.shape) < (0.2 if tensor.numel() > 4 else 0.7), extremes, tensor)


def exclusion(op: Any, function: Callable[..., Any], tensors: Sequence[Any]) -> str | None:
    """Why a sample is not counted. None of the reasons depends on kernellang."""
    if any(each.layout != torch.strided or each.is_complex() for each in tensors):
        return "sparse or complex"
    if any(each.dtype == torch.float64 for each in tensors):
        return "float64 arguments"
    if op.has_nondeterministic_output:
        return "not deterministic"
    seen = _Operators()
    try:
        with seen:
            results = function(*copies(tensors))
    except Exception:
        return "torch fails"
    if seen.draws:
        return "not deterministic"
    if any(each.layout != torch.strided or each.is_complex() for each in results):
        return "sparse or complex"
    return None if results else "no tensor results"


class _Operators(torch.utils._python_dispatch.TorchDispatchMode):  # type: ignore[misc]
    """Notes whether any operator draws from torch's generator. OpInfo puts the generator's state back afterwards."""

    draws = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        before = torch.get_rng_state()
        result = func(*args, **(kwargs or {}))
        self.draws |= not torch.equal(before, torch.get_rng_state())
        return result


def tolerance(op: Any, dtype: Any) -> dict[str, float]:
    """Those of `torch.testing.assert_close`, or the widest that the database gives this operator in any test."""
    rtol, atol = torch.testing._comparison.default_tolerances(dtype)
    pending = list(op.decorators)
    while pending:
        each = pending.pop()
        pending += getattr(each, "decorators", ())
        given = getattr(each, "d", {}).get(dtype)
        if given is not None:
            rtol, atol = max(rtol, getattr(given, "rtol", 0)), max(atol, getattr(given, "atol", given))
    return {"rtol": rtol, "atol": atol}


def difference(op: Any, got: Any, expected: Any) -> str | None:
    try:
        torch.testing.assert_close(got, expected, equal_nan=True, **tolerance(op, expected.dtype))
    except AssertionError as problem:
        return " ".join(str(problem).split())
    return None


def is_as_accurate(op: Any, got: Any, expected: Any, exact: Any) -> bool:
    """`exact` is torch's result in float64. Ours may be four times as far from it as torch's own is."""
    if exact is None or not got.is_floating_point() or (got.shape, got.dtype) != (exact.shape, expected.dtype):
        return False
    limits, own = tolerance(op, expected.dtype), (expected - exact).abs().nan_to_num(0, 0, 0).max()
    is_near = torch.isclose(got.double(), exact.double(), limits["rtol"], limits["atol"] + 4 * own)
    return bool((is_near | torch.isclose(got, expected, equal_nan=True, **limits)).all())


def in_float64(function: Callable[..., Any], tensors: Sequence[Any]) -> list[Any] | None:
    try:
        return list(function(*(each.double() if each.is_floating_point() else each for each in copies(tensors))))
    except RuntimeError:
        return None


def as_tensor(array: Any) -> Any:
    host = np.array(array)
    return torch.from_numpy(host.view(f"i{host.itemsize}")).view(getattr(torch, host.dtype.name))


def judge(op: Any, sample: Any, extreme: bool = False) -> tuple[str, str]:
    """The outcome, and what there is to say about it."""
    function, tensors = as_function(op, sample)
    if extreme and all(each.layout == torch.strided for each in tensors):
        tensors = list(map(with_extremes, tensors))
    if reason := exclusion(op, function, tensors):
        return reason, ""
    ours, theirs = copies(tensors), copies(tensors)
    expected = function(*theirs)
    spare = [] if tensors else [torch.zeros(1)]  # a sample with no tensor would be traced by JAX
    try:
        compiled = kl.compile(lambda *given: function(*given[len(spare) :]), *spare, *ours)
        got = list(map(as_tensor, compiled(*spare, *ours)))
    except kl.KernelError as error:
        return "refused", error.finding.message
    except Exception:
        return "crashed", traceback.format_exc(-4)
    if len(got) != len(expected):
        return "wrong", f"{len(got)} results for {len(expected)}"
    pairs = list(zip([*got, *ours], [*expected, *theirs], strict=True))
    problems = {place: found for place, pair in enumerate(pairs) if (found := difference(op, *pair))}
    if not problems:
        return "right", ""
    exact = dict(enumerate(in_float64(function, tensors) or ()))
    is_near = all(is_as_accurate(op, *pairs[place], exact.get(place)) for place in problems)
    return "near" if is_near else "wrong", next(iter(problems.values()))


def sweep(options: argparse.Namespace, done: set[str]) -> Iterator[list[dict[str, Any]]]:
    dtype = getattr(torch, options.dtype)
    for op in operators(options.patterns, dtype):
        if op.full_name not in done:
            samples = chosen_samples(op, dtype, options.samples, options.seed)
            verdicts = ((number, *judge(op, sample, options.extreme)) for number, sample in samples)
            yield [
                dict(zip(("op", "sample", "outcome", "detail"), (op.full_name, *each), strict=True))
                for each in verdicts
            ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"], help="operators by name, with wildcards")
    parser.add_argument("--samples", type=int, default=5, help="for each operator")
    parser.add_argument("--seed", type=int, default=0, help="chooses the samples and their values")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--extreme", action="store_true", help="put NaN, infinities, zeros and far values among floats")
    parser.add_argument("--journal", type=Path, help="a line of JSON for each operator; one file for each setting")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    lines = options.journal.read_text().splitlines(True) if options.journal and options.journal.exists() else []
    rows = [row for line in lines if line.endswith("]\n") for row in json.loads(line[line.rindex('[{"op"') :])]
    with torch.no_grad():
        for new in filter(None, sweep(options, {row["op"] for row in rows})):
            rows += new
            if options.journal:
                with options.journal.open("a") as journal:
                    journal.write(json.dumps(new) + "\n")
    for row in rows:
        if row["outcome"] in ("near", "wrong", "crashed"):
            print(f"{row['outcome']}: {row['op']}, sample {row['sample']}: {row['detail']}")
    counts = collections.Counter(row["outcome"] for row in rows)
    total = sum(counts[outcome] for outcome in COUNTED)
    print(f"{total} samples of {len({row['op'] for row in rows if row['outcome'] in COUNTED})} operators")
    for outcome in dict.fromkeys([*COUNTED, *counts]):
        share = f"{counts[outcome] / max(total, 1):.1%}" if outcome in COUNTED else "not counted"
        print(f"{outcome:20}{counts[outcome]:6}  {share}")


if __name__ == "__main__":
    main()
