"""What a sweep profiles, in a form that can go to another process: each point of a grid becomes one call."""

from __future__ import annotations

import dataclasses
import difflib
import functools
import inspect
import os
import re
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import cloudpickle
import numpy as np

from kernellang.callsite import refuse
from kernellang.errors import KernelWarning
from kernellang.frontends.sources import is_onnx
from kernellang.ir.dtypes import find_dtype
from kernellang.runtime import arrays, targets
from kernellang.runtime.binary import from_sections, to_sections
from kernellang.runtime.compiled import Compiled
from kernellang.runtime.options import current_options, options
from kernellang.runtime.ports import Port
from kernellang.tools.compilation import compile
from kernellang.tools.profile import profile
from kernellang.tracing.kernel import Kernel
from kernellang.tracing.trees import replace_leaves
from kernellang.tuning.grid import failure_text

FIGURES = ("seconds", "cycles", "joules", "host_seconds", "load_seconds", "host_only_seconds", "peak_share", "limit")
_SETTINGS = ("target", "cores", "precision")
_SPEC = re.compile(r"\s*(\w+)\s*\[([^][]*)\]\s*")
_LARGEST_SENT = 1024  # elements: only a small array can decide a shape, and so the time


@dataclasses.dataclass(frozen=True)
class Job:
    """`source` is a binary's sections where `is_binary`. `names` are those of `args`, as far as the source has them."""

    source: Any
    is_binary: bool
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    names: tuple[str, ...]
    keywords: frozenset[str]
    machines: dict[Any, tuple[str, dict[str, Any]]]
    options: dict[str, Any]

    def row(self, point: Mapping[str, Any]) -> dict[str, Any]:
        """The point's figures, or its error."""
        try:
            with warnings.catch_warnings(), options(**self.options):
                warnings.simplefilter("ignore", KernelWarning)
                cost = self._profile(point)
        except Exception as problem:  # whatever the user's code raises belongs to this point alone
            return failed(problem)
        if cost.seconds is None:
            return failed(ValueError(f"{cost.target} has no timing model"))
        return {**{name: getattr(cost, name) for name in FIGURES}, "error": None}

    def _profile(self, point: Mapping[str, Any]) -> Any:
        label, description = self.machines[point.get("target")]
        changes = {key: value for key, value in point.items() if key in description and key not in self.keywords}
        target = targets.target(targets.described_target(label, description), **changes)
        if self.is_binary:
            return profile(from_sections(self.source), target=target)
        args, kwargs = list(self.args), dict(self.kwargs)
        for key in point.keys() & self.keywords:
            if key in self.names[: len(args)]:
                args[self.names.index(key)] = _in_place_of(args[self.names.index(key)], point[key])
            else:
                kwargs[key] = _in_place_of(kwargs.get(key), point[key])
        args, kwargs = _with_shapes((args, kwargs), point)
        source, settings = self.source, {key: point[key] for key in ("cores", "precision") if key in point}
        if type(settings.get("precision")) is int:  # as the command line reads it
            settings["precision"] = str(settings["precision"])
        if isinstance(source, Kernel) and "cores" in settings:
            source = source[settings.pop("cores")]
        return compile(source, *args, target=target, kwargs=kwargs, **settings).profile()


def failed(problem: BaseException) -> dict[str, Any]:
    return {**dict.fromkeys(FIGURES), "error": failure_text(problem)}


def run_point(job: bytes, point: bytes) -> dict[str, Any]:
    """What an executor is given. Its own pickling need not know lambdas, or functions from a notebook."""
    return _unpacked(job).row(cloudpickle.loads(point))


@functools.lru_cache(maxsize=1)
def _unpacked(job: bytes) -> Job:
    return cloudpickle.loads(job)  # type: ignore[no-any-return]


def make_job(
    source: Any, args: Sequence[Any], kwargs: Mapping[str, Any], points: Sequence[dict[str, Any]], target: Any
) -> Job:
    """Changes the points too: targets become their names, and large arrays their shapes."""
    while isinstance(source, functools.partial):
        source, args, kwargs = source.func, (*source.args, *args), {**source.keywords, **kwargs}
    if is_onnx(source) and len(args) == 1 and isinstance(args[0], Mapping):
        kwargs = {**args[0], **kwargs}
        args = ()
    if is_onnx(source) and not args and not kwargs:
        kwargs = _declared_inputs(source, points[0].keys())
    own = source.target if isinstance(source, Compiled) else None
    machines: dict[Any, tuple[str, dict[str, Any]]] = {}
    labels: dict[tuple[str, targets.Target], str] = {}
    for point in points:
        chosen = targets.target(point.get("target") or target or own)
        point.update(replace_leaves({key: point[key] for key in point if key != "target"}, "", _shrunk))
        if (chosen.name, chosen) not in labels:  # two machine files may have one name
            namesakes = sum(name == chosen.name for name, _ in labels)
            labels[chosen.name, chosen] = chosen.name + "'" * namesakes
        label = labels[chosen.name, chosen]
        if "target" in point:
            point["target"] = label
        machines.setdefault(point.get("target"), (label, chosen.machine.description.model_dump()))
    names, parameters = _parameters(source)
    sizes = {size for value in _specs((args, kwargs, points)) for size in value if not size.isdigit()}
    if own and (fixed := sorted(sizes | (kwargs.keys() & points[0].keys()))):
        message = f"{fixed[0]} cannot vary, as the arguments of {source!r} were fixed when it was compiled"
        refuse("bad-option", message, "sweep the kernel or the model that it was compiled from")
    groups = {
        "a key of the machine": {key for _, description in machines.values() for key in description}
        - {"base", "format"},
        "an argument": parameters | kwargs.keys(),
        "a size": sizes,
        "a setting": {"target"} if own else set(_SETTINGS),
    }
    _check_keys(points[0], groups)
    if missing := sorted(sizes - points[0].keys()):
        refuse("bad-option", f"the grid has no values for the size {missing[0]}", f'add "{missing[0]}": [...] to it')
    for size, value in ((size, point[size]) for point in points for size in sizes):
        if type(value) is not int or value < 0:
            refuse("bad-option", f"the size {size} cannot be {value!r}", "give whole numbers")
    for label, description in machines.values():
        for key in points[0].keys() & groups["a key of the machine"] - description.keys():
            refuse("bad-machine", f"{label} has no key {key!r}", "sweep that machine apart")
    current = current_options()._asdict()
    return Job(
        source=to_sections(source)
        if own
        else os.path.abspath(source)
        if isinstance(source, str | os.PathLike)
        else source,
        is_binary=own is not None,
        args=() if own else replace_leaves(tuple(args), "", _shrunk),
        kwargs={} if own else replace_leaves(dict(kwargs), "", _shrunk),
        names=names,
        keywords=frozenset(groups["an argument"]),
        machines=machines,
        options={**current, "checks": dict(current["checks"])},
    )


def _declared_inputs(source: Any, keys: Collection[str]) -> dict[str, str]:
    """An ONNX model's inputs as texts, if the grid has one of the sizes that they name."""
    from kernellang.frontends.onnx_file import read_onnx

    inputs = [each for each in read_onnx(source)[1].graph.inputs if not each.is_initializer()]
    sizes = [list(map(str, each.shape or ())) for each in inputs]
    if not any(size in keys for listed in sizes for size in listed):
        return {}
    return {
        str(each.name): f"{each.dtype.numpy().name}[{', '.join(listed)}]"
        for each, listed in zip(inputs, sizes, strict=True)
        if each.dtype is not None
    }


def _check_keys(keys: Collection[str], groups: Mapping[str, Collection[str]]) -> None:
    for key in keys:
        meanings = [meaning for meaning, members in groups.items() if key in members]
        if len(meanings) > 1 or key in (*FIGURES, "error"):
            listed = " and ".join([*meanings, "a column of the result"][: max(len(meanings), 2)])
            refuse("bad-option", f"the grid's key {key!r} is ambiguous: it is {listed}", "rename yours")
        if not meanings:
            known = sorted({member for members in groups.values() for member in members})
            near = difflib.get_close_matches(key.lower(), known, n=1)
            advice = f"did you mean {near[0]!r}?" if near else f"the keys are {', '.join(known)}"
            refuse("bad-option", f"the grid's key {key!r} is no key of the machine, argument or size", advice)


def _parameters(source: Any) -> tuple[tuple[str, ...], set[str]]:
    """The names of the positional parameters, and of all."""
    if isinstance(source, Compiled) or not callable(source):
        return (), set()
    every = inspect.signature(getattr(source, "forward", source)).parameters.values()
    named = [each for each in every if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    return tuple(each.name for each in named if each.kind is not each.KEYWORD_ONLY), {each.name for each in named}


def _shrunk(leaf: Any, path: str) -> Any:
    kind = arrays.kind_of(leaf)
    if kind is None or (kind in ("numpy", "torch") and np.prod(leaf.shape) <= _LARGEST_SENT):
        return None if kind is None else leaf
    return Port(tuple(leaf.shape), _host_dtype(leaf))


def _host_dtype(array: Any) -> np.dtype[Any]:
    dtype = arrays.dtype_of(array.dtype)
    return dtype.host if dtype else np.dtype(str(array.dtype).removeprefix("torch."))


def _in_place_of(old: Any, new: Any) -> Any:
    """A tuple of sizes stands for an array like the sample's."""
    spec = _spec(old)
    if type(new) not in (tuple, list) or (spec is None and arrays.kind_of(old) is None):
        return new
    return Port(tuple(new), spec[0] if spec else _host_dtype(old))


def _spec(value: Any) -> tuple[np.dtype[Any], list[str]] | None:
    """The dtype and the sizes of a text such as "float32[128, n]"."""
    if not isinstance(value, str) or len(value) > 200 or (match := _SPEC.fullmatch(value)) is None:
        return None
    name = match[1].lower()
    dtype = np.dtype(name) if name in ("int64", "float64") else getattr(find_dtype(name), "host", None)
    if re.search(r"[^\w\s,]", match[2]):
        if dtype is None:
            return None
        refuse("bad-argument", f"a size in {value!r} is neither a whole number nor a name", "write float32[128, n]")
    if dtype is None:
        refuse("bad-argument", f"{value!r} does not start with a dtype", "write it as float32[128, n]")
    return dtype, re.findall(r"\w+", match[2])


def _specs(tree: Any) -> Iterator[list[str]]:
    if (spec := _spec(tree)) is not None:
        yield spec[1]
    elif type(tree) in (tuple, list, dict):
        for item in tree.values() if isinstance(tree, dict) else tree:
            yield from _specs(item)


def _with_shapes(tree: Any, point: Mapping[str, Any]) -> Any:
    if (spec := _spec(tree)) is not None:
        return Port(tuple(int(size) if size.isdigit() else point[size] for size in spec[1]), spec[0])
    if type(tree) is dict:
        return {key: _with_shapes(item, point) for key, item in tree.items()}
    return type(tree)(_with_shapes(item, point) for item in tree) if type(tree) in (tuple, list) else tree
