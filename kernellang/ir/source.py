"""Positions in the user's source. They are kept as code object and offset, and become lines only on demand."""

from __future__ import annotations

import ast
import functools
import itertools
import linecache
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from types import CodeType
from typing import NamedTuple

from kernellang.errors import Finding, Levels, Note, Severity, short_path

_RETURNED = "return"
_MODEL = "<model>"
_LOOPS = (ast.For, ast.While, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


class ProfilerRegion(NamedTuple):
    label: str
    color: str


Regions = tuple[ProfilerRegion, ...]
"""Those that are open, the outermost first."""


@dataclass(slots=True, eq=False)
class Site:
    """A call in the user's code. `caller` leads out through helper functions to the kernel's own body.

    `levels` are those of the blocks of `kl.options` that were open in the kernel, in this function or in its callers.
    So are the `regions` of the profile.
    """

    code: CodeType
    offset: int
    caller: Site | None = None
    levels: Levels = ()
    regions: Regions = ()

    @property
    def file(self) -> str:
        return self.code.co_filename

    @property
    def line(self) -> int:
        lines = (line for start, end, line in self.code.co_lines() if start <= self.offset < end)
        return next(lines, None) or self.code.co_firstlineno

    def __str__(self) -> str:
        return f"{short_path(self.file)}:{self.line}"

    def stack(self) -> Iterator[Site]:
        """This site, then its callers."""
        site: Site | None = self
        while site is not None:
            yield site
            site = site.caller

    @property
    def node(self) -> str:
        """The node of a model on whose behalf the call is made. Outside a model it is empty."""
        *_, outermost = self.stack()
        return outermost.code.co_name if outermost.file == _MODEL else ""

    def _span(self) -> tuple[int | None, ...]:
        return next(itertools.islice(self.code.co_positions(), max(self.offset, 0) // 2, None))

    def text(self) -> str:
        """The source text of the expression, or nothing where the file cannot be read."""
        first, last, start, end = self._span()
        lines = [line.encode() for line in linecache.getlines(self.file)[(first or 1) - 1 : last or 0]]
        return b"".join([*lines[:-1], *(line[:end] for line in lines[-1:])])[start:].decode(errors="replace")

    def variable(self) -> str | None:
        """The variable that the call's result goes into, followed out through `return`. It takes the source text."""
        for site in self.stack():
            name = _destinations(_text(site.file)).get(site._span())
            if name != _RETURNED:
                return name
        return None

    def loops(self) -> list[Note]:
        """A note for each Python loop around this call and its callers, innermost first. It takes the source text."""
        notes = []
        for site in self.stack():
            first, line = site.code.co_firstlineno, site.line
            spans = [
                (node.lineno, node.end_lineno) for node in syntax_nodes(_text(site.file)) if isinstance(node, _LOOPS)
            ]
            starts = [start for start, end in spans if first <= start <= line <= (end or start)]
            notes += [Note("inside this loop", site.file, start) for start in sorted(starts, reverse=True)]
        return list(dict.fromkeys(notes))

    def note(self, label: str) -> Note:
        return Note(label, self.file, self.line)

    def finding(
        self, code: str, message: str, help: str | None = None, *notes: Note, severity: Severity = "error"
    ) -> Finding:
        """A finding at this site. Its notes end with the calls that led here."""
        callers = (site.note(f"called from {site.code.co_name}") for site in itertools.islice(self.stack(), 1, None))
        return Finding(
            code=code,
            message=message,
            severity=severity,
            file=self.file,
            line=self.line,
            help=help,
            notes=(*notes, *dict.fromkeys(callers)),
            node=self.node or None,
            levels=self.levels,
        )


def site_at(
    file: str, name: str, line: int, caller: Site | None = None, levels: Levels = (), regions: Regions = ()
) -> Site:
    """A site with no running code behind it."""
    return Site(compile("", file, "exec").replace(co_name=name, co_firstlineno=line), -1, caller, levels, regions)


def node_site(name: str, number: int) -> Site:
    """The outermost caller of all that a model's node does."""
    return site_at(_MODEL, name, number)


def _text(file: str) -> str:
    return "".join(linecache.getlines(file))


def syntax_nodes(source: str) -> Iterable[ast.AST]:
    try:
        return ast.walk(ast.parse(source))
    except (SyntaxError, MemoryError):  # a notebook cell may hold more than Python, and a trace may have filled memory
        return ()


@functools.lru_cache(maxsize=32)
def _destinations(source: str) -> dict[tuple[int | None, ...], str]:
    """For each call in a file, by its span, the variable that takes its result."""
    found: dict[tuple[int | None, ...], str] = {}

    def assign(name: str, value: ast.expr | None) -> None:
        match value:
            case ast.Call():
                found[value.lineno, value.end_lineno, value.col_offset, value.end_col_offset] = name
                if isinstance(value.func, ast.Attribute):  # a view of a new tensor: nl.ndarray(...).reshape(...)
                    assign(name, value.func.value)
            case ast.ListComp(elt=inner) | ast.Subscript(value=inner):
                assign(name, inner)
            case ast.IfExp():
                assign(name, value.body)
                assign(name, value.orelse)
            case ast.List() | ast.Tuple() if name != _RETURNED:
                for element in value.elts:
                    assign(name, element)

    def unpack(target: ast.expr, value: ast.expr | None) -> None:
        if not isinstance(target, ast.Tuple | ast.List):
            assign(ast.unparse(target), value)
        elif isinstance(value, ast.Tuple | ast.List) and len(target.elts) == len(value.elts):
            for pair in zip(target.elts, value.elts, strict=True):
                unpack(*pair)

    for node in syntax_nodes(source):
        match node:
            case ast.Assign(targets=[target, *_]) | ast.AnnAssign(target=target) | ast.NamedExpr(target=target):
                unpack(target, node.value)
            case ast.Return(value=result) | ast.Lambda(body=result):
                assign(_RETURNED, result)
            case ast.Call(func=ast.Attribute(attr="append", value=owner), args=[item]):
                assign(ast.unparse(owner), item)
    return found
