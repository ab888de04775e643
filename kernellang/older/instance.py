"""The state of one instance of a launch grid while its Python runs."""

from __future__ import annotations

import ast
import difflib
import functools
import inspect
import linecache
import operator
import sys
from collections import Counter
from collections.abc import Callable, Hashable
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, TypeVar

from kernellang.callsite import refuse
from kernellang.errors import Note
from kernellang.ir.memory import Shape
from kernellang.ir.source import Site, syntax_nodes
from kernellang.tracing.builder import MIXED_APIS, Builder, active, fail

Result = TypeVar("Result")


@dataclass(slots=True, eq=False)
class LoopPass:
    """One pass of `nl.affine_range` or `nl.sequential_range`. The tensors that are made in it end with it.

    `loop` is one run of the loop, and `place` is the same for all the runs that AWS's compiler traced as one.
    """

    loop: object
    first: int
    is_independent: bool
    place: Hashable
    calls: dict[Site, int] = field(default_factory=dict)
    open: bool = True


class GridInstance:
    """Instances run in turn, so one object serves all those of a core.

    The latest instruction is held back as `pending`, since an assignment may yet give it its destination.
    """

    def __init__(self, builder: Builder, grid: Shape, cores_axis: int | None, places_tiles: bool) -> None:
        self.builder = builder
        self.grid = grid
        self.cores_axis = cores_axis
        self.places_tiles = places_tiles
        self.position: Shape = ()
        self.knows_its_position = False  # until then, all instances do the same
        self.pending: Callable[[], None] | None = None
        self.passes: list[LoopPass] = []
        self.in_hbm: dict[tuple[Site, int], Any] = {}  # what instances share, by the line and the count of its calls
        self.calls: Counter[Site] = Counter()
        self.outside_loops: dict[Site, int] = {}
        self.allocators: dict[Hashable, Any] = {}  # by place
        self.placed_at: Site | None = None  # of a tile with an address
        self.unplaced: dict[tuple[str, str], Site] = {}  # the first use of each thing that such a tile rules out
        self.reductions: dict[Site, Any] = {}  # the state of each line that calls `nl.loop_reduce`

    def site(self) -> Site:
        return self.builder.sites.at(sys._getframe(2)) or self.builder.launch.site

    def place(self, site: Site) -> Hashable:
        """Names a call as AWS's compiler saw it, which traced the body of a loop, and of the kernel, only once."""
        outer, calls = (self.passes[-1].place, self.passes[-1].calls) if self.passes else (None, self.outside_loops)
        calls[site] = count = calls.get(site, 0) + 1
        return outer, site, count

    def flush(self) -> None:
        if (pending := self.pending) is not None:
            self.pending = None
            pending()

    def at(self, site: Site, function: Callable[..., Result], *args: Any, **kwargs: Any) -> Result:
        """Calls a function of today's API, as if from that line of the user's."""
        builder = self.builder
        sites = builder.sites
        saved = sites.root, sites.outer, builder.in_older_code
        sites.root, sites.outer, builder.in_older_code = sys._getframe(), site, False
        try:
            return function(*args, **kwargs)
        finally:
            sites.root, sites.outer, builder.in_older_code = saved

    def warn(self, code: str, message: str, help: str, *notes: Note) -> None:
        """For what runs here, and what AWS's compiler refuses or may refuse."""
        self.builder.launch.report(self.site(), code, message, help, *notes, severity="warning")


running: ContextVar[GridInstance | None] = ContextVar("kernellang grid instance", default=None)


def current_instance(name: str) -> GridInstance:
    instance = running.get()
    if instance is not None:
        return instance
    if active.get() is None:
        advice = "call it from a function that neuronxcc.nki.jit decorates"
        refuse("outside-kernel", f"{name} was called outside a kernel", advice)
    fail("unsupported", f"{name} is from NKI's older API, and this kernel is written in the current one", MIXED_APIS)


def check_calls_of(names: dict[str, Any], module: str) -> None:
    """The older API ignores keywords that it does not know. Makes a module's functions report those that are slips."""
    for name, function in list(names.items()):
        if inspect.isfunction(function) and "kwargs" in inspect.signature(function).parameters:
            names[name] = _checking(function, f"{module}.{name}")


def _checking(function: Callable[..., Any], name: str) -> Callable[..., Any]:
    parameters = inspect.signature(function).parameters
    known, kinds = frozenset(parameters), [each.kind for each in parameters.values()]
    most = kinds.count(inspect.Parameter.POSITIONAL_OR_KEYWORD)
    if inspect.Parameter.VAR_POSITIONAL in kinds:
        return function
    needed = [key for key, each in parameters.items() if each.default is each.empty and key != "kwargs"]
    advice = "name the others" if "dst" in known else f"name any options, and write dst[...] = {name}(...)"

    @functools.wraps(function)
    def checked(*args: Any, **kwargs: Any) -> Any:
        if len(args) > most:
            current_instance(name)
            fail("illegal-operand", f"the older {name} takes {most} arguments by position, not {len(args)}", advice)
        for keyword in kwargs.keys() - known:
            instance = current_instance(name)
            if keyword == "dst":
                fail("illegal-operand", f"the older {name} returns its result, and has no dst", advice)
            for meant in difflib.get_close_matches(keyword, known, 1, 0.8):
                instance.warn("illegal-operand", f"{name} ignores the keyword {keyword}", f"did you mean {meant}?")
        for key in needed[len(args) :]:
            if key not in kwargs:
                current_instance(name)
                fail("illegal-operand", f"the older {name} is given no {key}", f"it needs {', '.join(needed)}")
        result = function(*args, **kwargs)
        if "name" in kwargs and (made := getattr(result, "declaration", None)) is not None and made.producer:
            made.name = kwargs["name"] or ""
        return as_annotated(result)

    return checked


def as_annotated(result: Result) -> Result:
    """Checks `t: nt.tensor[a, b] = call(...)`, where the user made this function's caller give that result."""
    frame = sys._getframe(2)
    sizes = _annotated_calls(frame.f_code).get(frame.f_lasti)
    if sizes is None or (shape := getattr(result, "shape", None)) is None:
        return result
    try:  # Python itself does not evaluate the annotation of a local variable
        expected = eval(sizes, frame.f_globals, frame.f_locals)
        expected = tuple(map(operator.index, expected if isinstance(expected, tuple | list) else (expected,)))
    except (NameError, AttributeError, LookupError, TypeError):
        return result
    if [size for size in expected if size != 1] != [size for size in shape if size != 1]:
        message = f"the result has shape {shape} and is annotated as {expected}, so AWS's compiler refuses it"
        current_instance("an annotation").warn("illegal-operand", message, "correct the annotation or the call")
    return result


@functools.lru_cache(maxsize=256)
def _annotated_calls(code: CodeType) -> dict[int, CodeType]:
    """The compiled sizes of each annotation, by the offsets at which the function computes the annotated value."""
    annotated = _annotations("".join(linecache.getlines(code.co_filename)))
    spans = enumerate(code.co_positions()) if annotated else ()
    return {2 * number: annotated[span] for number, span in spans if span in annotated}


@functools.lru_cache(maxsize=32)
def _annotations(source: str) -> dict[tuple[int | None, ...], CodeType]:
    found: dict[tuple[int | None, ...], CodeType] = {}
    for node in syntax_nodes(source) if "tensor[" in source else ():
        match node:
            case ast.AnnAssign(annotation=ast.Subscript(value=kind, slice=sizes), value=ast.expr() as value):
                is_plain = not any(isinstance(each, ast.Slice) for each in ast.walk(sizes))
                if is_plain and ast.unparse(kind).rpartition(".")[2] == "tensor":
                    span = value.lineno, value.end_lineno, value.col_offset, value.end_col_offset
                    found[span] = compile(ast.Expression(sizes), "<annotation>", "eval")
    return found
