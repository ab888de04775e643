"""`nki-release`: holds one launch's spellings to the chosen release or, if none is chosen, to each other."""

from __future__ import annotations

import contextlib
import enum
import sys
from collections.abc import Callable, Hashable, Iterable, Iterator
from types import CodeType, FrameType
from typing import Any

from kernellang.callsite import Sites, is_ours
from kernellang.errors import Finding, Levels
from kernellang.ir.source import Site, site_at
from kernellang.releases import RELEASES, Spelling, subset
from kernellang.releases.authorship import is_judged
from kernellang.releases.spelling import parses, span
from kernellang.targets.options import Options
from kernellang.tracing.packages import is_library

CODE = "nki-release"
_MOST_NOTES = 6


class ReleaseCheck:
    """`settled` names the spellings of which no further use can change a finding."""

    def __init__(self, options: Options, parser_chosen: bool) -> None:
        self.settled: set[str] = set()
        self._options, self._release, self._parser_chosen = options, options.nki, parser_chosen
        self._parses = options.nki is not None and parses(options.nki, parser_chosen)
        self._first_uses: dict[Spelling, Site] = {}
        self._reported: set[Hashable] = set()
        self._unparsed: list[tuple[subset.Construct, Site]] = []

    def matters(self, spelling: Spelling) -> bool:
        """Whether a use of it can lead to a finding. If not, it is settled."""
        if spelling.contested if self._release is None else self._release in spelling.releases(self._parser_chosen):
            self.settled.add(spelling.what)
        return spelling.what not in self.settled

    def judge(self, spelling: Spelling, site: Site) -> Finding | None:
        """The error, the first time that a line uses what the chosen release refuses."""
        if not self.matters(spelling) or not is_judged(site.file) or site.node:
            return None
        if self._release is None:
            if self._options.level(CODE, site) != "off":
                self.settled.add(spelling.what)
                self._first_uses[spelling] = site
            return None
        if not self._is_new(spelling.what, site):
            return None
        taking = span(spelling.releases(self._parser_chosen))
        return site.finding(
            CODE, f"NKI {self._release} refuses {spelling.what}, which is in {taking}", spelling.instead
        )

    def _is_new(self, what: str, site: Site) -> bool:
        known = len(self._reported)
        self._reported.add((what, site.file, site.line, site.levels))
        return len(self._reported) > known

    @contextlib.contextmanager
    def following(self, kernel: Callable[..., Any], sites: Sites) -> Iterator[None]:
        """Around a kernel's Python. For a parser, it finds the functions that are called, and judges their source."""
        if not self._parses:
            yield
            return
        calls, profiler = _CallWatcher(kernel, sites), sys.getprofile()
        sys.setprofile(calls.on_event)
        try:
            yield
        finally:
            if callable(profiler) or profiler is None:
                sys.setprofile(profiler)
            else:  # cProfile's
                profiler.enable()
        self._unparsed += calls.refused()

    def at_the_end(self, kernel: Site, arguments: Iterable[Any]) -> Iterator[Finding]:
        """The warnings, once every core has been traced."""
        if self._release is None:
            yield from self._clash()
        elif self._parses and is_judged(kernel.file):
            lists = [(subset.LIST_ARGUMENT, kernel) for each in arguments if type(each) is list]
            for construct, site in (*lists, *self._unparsed):
                if self._release in construct.releases and self._is_new(construct.what, site):
                    message = f"the parser of NKI {self._release} refuses {construct.what}"
                    yield site.finding(CODE, message, construct.instead, severity="warning")

    def _clash(self) -> Iterator[Finding]:
        """It is at the line that was removed first, since the way out is to write that anew."""
        taking = {spelling: spelling.releases(self._parser_chosen) for spelling in self._first_uses}
        clashing = [one for one in taking if any(set(taking[one]).isdisjoint(other) for other in taking.values())]
        if not clashing:
            return
        oldest, *others = sorted(clashing, key=lambda each: [*map(RELEASES.index, taking[each][-1:])])
        notes = [self._first_uses[each].note(f"{each.what} is in {span(taking[each])}") for each in others]
        message = f"no release of NKI takes this kernel: {oldest.what} is in {span(taking[oldest])}"
        yield self._first_uses[oldest].finding(CODE, message, oldest.instead, *notes[-_MOST_NOTES:], severity="warning")


class _CallWatcher:
    """A profile function that collects the user's functions which a kernel calls, with the levels of the checks."""

    def __init__(self, kernel: Any, sites: Sites) -> None:
        self._sites = sites
        self._seen: dict[tuple[int, Levels], CodeType] = {}
        self._called: list[tuple[CodeType, Levels, bool]] = []  # and whether it is a method of a refused class
        self._decorators: set[CodeType | None] = set()  # which the parser looks through
        while hasattr(kernel, "__wrapped__"):
            self._decorators.add(getattr(kernel, "__code__", None))
            kernel = kernel.__wrapped__

    def on_event(self, frame: FrameType, event: str, argument: Any) -> None:
        if event != "call" or (key := (id(frame.f_code), self._sites.levels)) in self._seen:
            return
        code = self._seen[key] = frame.f_code
        if _is_users(frame) and code not in self._decorators and self._is_called_by_kernel(frame):
            is_method = code.co_argcount and code.co_varnames[0] == "self"
            self._called.append((code, key[1], bool(is_method) and not _is_parsed(type(frame.f_locals.get("self")))))

    def _is_called_by_kernel(self, frame: FrameType | None) -> bool:
        """Not by an import, NumPy or the like, which the parser would not enter."""
        while frame is not None and frame is not self._sites.root:
            if not (_is_users(frame) or is_ours(frame.f_code.co_filename)):
                return False
            frame = frame.f_back
        return True

    def refused(self) -> Iterator[tuple[subset.Construct, Site]]:
        for code, outer, of_other_class in self._called:
            if definition := subset.definition_of(code):
                blocks = {line: each for (file, line), each in self._sites.blocks.items() if file == code.co_filename}
                found = [(subset.OTHER_CLASS, definition.lineno, outer)] * of_other_class
                for construct, line, levels in (*found, *subset.refused_in(definition, outer, blocks)):
                    yield construct, site_at(code.co_filename, code.co_name, line, None, levels)


def _is_users(frame: FrameType) -> bool:
    return is_judged(frame.f_code.co_filename) and not is_library(frame.f_globals.get("__name__"))


def _is_parsed(kind: type) -> bool:
    return issubclass(kind, enum.Enum | tuple) or [base.__name__ for base in kind.__bases__] == ["NKIObject"]
