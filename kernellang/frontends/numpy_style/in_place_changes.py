"""Finds where `x += y` means one thing to NumPy, which changes the array, and another to JAX, which rebinds the name.

skip = x
x += layer(x)
return x + skip    # NumPy's skip has changed, and JAX's has not

The trace marks the old and the new value of each such statement. The marks are then followed through the jaxpr, with
an unfilled NumPy array standing for each variable, so that NumPy itself says which are views of the same memory.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from jax.ad_checkpoint import checkpoint_name
from jax.extend import core

from kernellang.errors import Finding, Note
from kernellang.frontends.jaxpr.origins import origin
from kernellang.ir.source import Site
from kernellang.targets.arrays import Array

_OLD, _NEW, _STRICT = "kernellang: changed in place", "kernellang: its new value", "kernellang: NumPy's alone"
# An operator, a method or a NumPy function enters JAX through this file. What else does gives a JAX array anyway.
_NUMPY_STYLE = "hooks.py"


def _split(x: Array, *, sizes: Sequence[int], axis: int) -> list[Array]:
    return np.split(x, list(itertools.accumulate(sizes))[:-1], axis)


_VIEWS: dict[str, Callable[..., list[Array]]] = {
    "slice": lambda x, *, start_indices, limit_indices, strides: [
        x[tuple(map(slice, start_indices, limit_indices, strides or [1] * x.ndim))]
    ],
    "name": lambda x, *, name: [x],
    "split": _split,
    "unstack": lambda x, *, axis: list(np.moveaxis(x, axis, 0)),
    "rev": lambda x, *, dimensions: [np.flip(x, dimensions)],
    "transpose": lambda x, *, permutation: [x.transpose(permutation)],
}
_RESHAPES = ("reshape", "squeeze", "broadcast_in_dim")
# NumPy gives views from these, and JAX wraps them in a jit.
_JITTED_VIEWS = ("_flip", "rot90", "rollaxis", "atleast_1d", "atleast_2d", "atleast_3d")


def marked(old: Any, new: Any, strict: bool = False) -> Any:
    """`new`, after marks that say that NumPy would have written it over `old`.

    It is `strict` where JAX's meaning cannot be the intended one. A result that misses the change is then an error.
    """
    checkpoint_name(old, _OLD)
    return checkpoint_name(new, _STRICT if strict else _NEW)


def lost_change(site: Site, consequence: str, *notes: Note, strict: bool = False) -> Finding:
    message = f"NumPy would change the array in place here, but the compiled function {consequence}"
    advice = "write x = x + y, then use or return that; an argument that is named in donate= takes a returned value"
    return site.finding("unsupported", message, advice, *notes, severity="error" if strict else "warning")


@dataclass
class _ArrayMemory:
    """Each change is a view and the statement that wrote it. `argument` names the array that the caller has."""

    argument: str | None = None
    changes: list[tuple[Array, Site]] = field(default_factory=list)


@dataclass(frozen=True)
class _ArrayVariable:
    """A variable that would be a NumPy array. Its value has the first `seen` of its memory's changes."""

    view: Array
    memory: _ArrayMemory
    seen: int = 0

    def missed(self) -> Site | None:
        later = self.memory.changes[self.seen :]
        return next((site for view, site in later if np.shares_memory(view, self.view)), None)


def lost_changes(jaxpr: Any, numpy_arguments: Mapping[int, str]) -> Iterator[Finding]:
    """A finding for each statement whose change NumPy would show elsewhere. The arguments go by their positions."""
    if not any(each.primitive.name == "name" and each.params["name"] == _OLD for each in jaxpr.eqns):
        return
    shadows = {jaxpr.invars[place]: _fresh(jaxpr.invars[place], name) for place, name in numpy_arguments.items()}
    arguments, varying, lost = list(shadows.values()), set(jaxpr.invars), dict[tuple[str, int], Finding]()
    strict = set[Site]()

    def report(site: Site, consequence: str, *notes: Note) -> None:
        lost.setdefault((site.file, site.line), lost_change(site, consequence, *notes, strict=site in strict))

    old = None
    for equation in jaxpr.eqns:
        reads = [each for each in equation.invars if _is_in(each, varying)]
        site, entry = origin(equation)
        if not reads and entry != _NUMPY_STYLE:  # np.zeros_like reads nothing, and gives an array that can change
            continue
        varying.update(equation.outvars)
        given, mark = [shadows[each] for each in reads if each in shadows], equation.params.get("name")
        is_numpy = site is not None and len(given) == len(reads) and entry == _NUMPY_STYLE
        if mark == _OLD:
            old = given[0] if is_numpy and given and given[0].view.ndim else None  # a NumPy scalar never changes
        elif mark in (_NEW, _STRICT) and old and site and is_numpy:
            strict.update([site] if mark == _STRICT else [])
            old.memory.changes.append((old.view, site))
            shadows[equation.outvars[0]] = _ArrayVariable(old.view, old.memory, len(old.memory.changes))
        elif is_numpy and given and (views := _views(given[0].view, equation)):
            shadows.update(
                (each, _ArrayVariable(view, given[0].memory, given[0].seen))
                for each, view in zip(equation.outvars, views, strict=True)
            )
        else:
            for change in filter(None, map(_ArrayVariable.missed, given)):
                report(change, "goes on to use its old value", *([site.note("it is used here")] if site else []))
            shadows.update((each, _fresh(each)) for each in equation.outvars if is_numpy)
    results = [shadows[each] for each in jaxpr.outvars if _is_in(each, shadows)]
    for change in filter(None, map(_ArrayVariable.missed, results)):
        report(change, "returns its old value")
    for argument in arguments:
        if (first := argument.missed()) and not any(each.memory is argument.memory for each in results):
            strict.discard(first)  # the results are NumPy's
            report(first, f"leaves the caller's {argument.memory.argument} as it is")
    yield from lost.values()


def _is_in(atom: Any, variables: Any) -> bool:
    return isinstance(atom, core.Var) and atom in variables


def _fresh(variable: Any, argument: str | None = None) -> _ArrayVariable:
    return _ArrayVariable(np.empty(getattr(variable.aval, "shape", ()), bool), _ArrayMemory(argument))


def _views(x: Array, equation: Any) -> list[Array]:
    """The results, where NumPy would give views. One element is a scalar, and so a copy."""
    primitive, aval = equation.primitive.name, equation.outvars[0].aval
    if primitive == "jit" and equation.params["name"] in _JITTED_VIEWS:
        return _views_within(equation.params["jaxpr"].jaxpr, x)
    if primitive in _RESHAPES and aval.ndim and aval.size == x.size:
        return [view] if np.may_share_memory(view := x.reshape(aval.shape), x) else []
    return _VIEWS[primitive](x, **equation.params) if primitive in _VIEWS and aval.ndim else []


def _views_within(jaxpr: Any, x: Array) -> list[Array]:
    views = {jaxpr.invars[0]: x}
    for equation in jaxpr.eqns:
        if equation.invars and _is_in(equation.invars[0], views):
            views.update(zip(equation.outvars, _views(views[equation.invars[0]], equation), strict=False))
    return [views[each] for each in jaxpr.outvars] if all(_is_in(each, views) for each in jaxpr.outvars) else []
