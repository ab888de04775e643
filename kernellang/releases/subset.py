"""The Python that NKI's parser does not take. Up to 0.6 a release reads a kernel's source, and does not run it.

AWS publishes no full list. This one is that of the parser of 0.2 (leanprover/KLR@7ccd18c1: interop/klr/gather.c and
KLR/NKI/Simplify.lean) and of the migration guide to 0.3, less `in` and most of `is`, which AWS's library uses.
"""

from __future__ import annotations

import ast
import functools
import linecache
from collections.abc import Callable, Iterator, Mapping
from types import CodeType
from typing import Any, NamedTuple

from kernellang.errors import Levels
from kernellang.releases.spelling import RELEASES


class Construct(NamedTuple):
    """The parsers of `releases` refuse the nodes of those `kinds` for which `when` holds."""

    what: str
    instead: str
    kinds: tuple[type[ast.AST], ...] = ()
    when: Callable[[Any], object] = lambda node: True
    releases: tuple[str, ...] = RELEASES


def _compares_identity(node: ast.Compare) -> bool:
    pairs = zip(node.ops, node.comparators, strict=True)
    return any(isinstance(op, ast.Is | ast.IsNot) and ast.unparse(right) in ("True", "False") for op, right in pairs)


def _has_other_key(node: ast.Dict) -> bool:
    return any(
        isinstance(key, ast.Tuple) or not isinstance(getattr(key, "value", ""), str | ast.AST) for key in node.keys
    )


def _unpacks(node: ast.Call) -> bool:
    return any(isinstance(each, ast.Starred) for each in node.args) or any(not each.arg for each in node.keywords)


_OUTSIDE = "move it out of the function"
LIST_ARGUMENT = Construct("a list as a kernel's argument", "pass a tuple", releases=RELEASES[1:])
OTHER_CLASS = Construct("a method of a class with a base other than `NKIObject`", "derive it from nl.NKIObject alone")
CONSTRUCTS = (
    Construct("`try`", "test the condition with `if`", (ast.Try, ast.TryStar)),
    Construct("`raise`", "use `assert`", (ast.Raise,)),
    Construct("`del`", "leave it out", (ast.Delete,)),
    Construct("`global` or `nonlocal`", "pass the value in, and return the new one", (ast.Global, ast.Nonlocal)),
    Construct("`match`", "use `if` and `elif`", (ast.Match,)),
    Construct("`import` inside a function", _OUTSIDE, (ast.Import, ast.ImportFrom)),
    Construct("`class` inside a function", _OUTSIDE, (ast.ClassDef,)),
    Construct("`def` inside a function", _OUTSIDE, (ast.FunctionDef,), releases=RELEASES[: RELEASES.index("0.6")]),
    Construct("`else` on a loop", "set a flag in the loop", (ast.For, ast.While), lambda node: node.orelse),
    Construct(
        "`with ... as`", "leave out the name", (ast.With,), lambda node: any(each.optional_vars for each in node.items)
    ),
    Construct("`yield`", "return a list", (ast.Yield, ast.YieldFrom)),
    Construct("`lambda`", "define a function", (ast.Lambda,)),
    Construct(
        "a comprehension or a generator expression",
        "fill a list in a `for` loop",
        (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp),
    ),
    Construct("a set", "use a tuple", (ast.Set,)),
    Construct("`:=`", "assign in a statement of its own", (ast.NamedExpr,)),
    Construct(
        "`@`",
        "compute it outside the kernel",
        (ast.BinOp, ast.AugAssign),
        lambda node: isinstance(node.op, ast.MatMult),
    ),
    Construct("`*` or `**` in a call", "write each argument out", (ast.Call,), _unpacks),
    Construct("a dict key that is no string", "use strings, or a list", (ast.Dict,), _has_other_key),
    Construct("`is True` or `is False`", "use `==` or `!=`", (ast.Compare,), _compares_identity, RELEASES[1:]),
    Construct("`*args` or `**kwargs`", "name each parameter", (ast.arguments,), lambda node: node.vararg or node.kwarg),
    Construct("a positional-only parameter", "leave out the `/`", (ast.arguments,), lambda node: node.posonlyargs),
    Construct(
        "a keyword-only parameter", "leave out the `*`", (ast.arguments,), lambda node: node.kwonlyargs, RELEASES[1:]
    ),
    LIST_ARGUMENT,
    OTHER_CLASS,
)


def definition_of(code: CodeType) -> ast.FunctionDef | None:
    """None for a lambda, and for a function whose source is not at hand."""
    linecache.checkcache(code.co_filename)
    return _definitions("".join(linecache.getlines(code.co_filename))).get((code.co_name, code.co_firstlineno))


@functools.lru_cache(maxsize=64)
def _definitions(source: str) -> dict[tuple[str, int], ast.FunctionDef]:
    try:
        nodes = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.FunctionDef)]
    except SyntaxError:  # a notebook cell may hold more than Python
        return {}
    return {(node.name, min([node.lineno, *(each.lineno for each in node.decorator_list)])): node for node in nodes}


def refused_in(
    function: ast.FunctionDef, levels: Levels, blocks: Mapping[int, Levels]
) -> Iterator[tuple[Construct, int, Levels]]:
    """Each construct with its line and the levels of the checks there. `blocks` has those that a `with` set, by line.

    An inner function is left to be judged when it is called.
    """

    def visit(node: ast.AST, levels: Levels) -> Iterator[tuple[Construct, int, Levels]]:
        line = getattr(node, "lineno", function.lineno)
        yield from ((each, line, levels) for each in CONSTRUCTS if isinstance(node, each.kinds) and each.when(node))
        if isinstance(node, ast.With):
            header = range(line, max(node.body[0].lineno, line + 1))
            levels = next((blocks[each] for each in reversed(header) if each in blocks), levels)
        if not isinstance(node, ast.FunctionDef | ast.ClassDef | ast.Lambda | ast.arguments):
            for child in ast.iter_child_nodes(node):
                yield from visit(child, levels)

    for part in (function.args, *function.body):
        yield from visit(part, levels)
