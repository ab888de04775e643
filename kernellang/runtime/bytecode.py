"""The names that a function's bytecode uses, with those of the functions inside it."""

from __future__ import annotations

import dis
import functools
import types
from typing import NamedTuple

_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_GLOBAL_LOADS = ("LOAD_GLOBAL", "LOAD_NAME")
_ADDERS = frozenset({"append", "appendleft", "add", "extend", "insert", "update"})


class Names(NamedTuple):
    """`loaded` are globals, `imported` modules, and `words` all that might name an attribute.

    `paths` are the dotted names, such as ("np", "random", "rand"); one that starts at a module imported inside the
    function begins with "import". `read` are the variables and attributes that are used other than to be updated.
    """

    loaded: frozenset[str]
    imported: frozenset[str]
    words: frozenset[str]
    paths: frozenset[tuple[str, ...]]
    read: frozenset[str]


@functools.lru_cache(maxsize=4096)
def names_in(code: types.CodeType) -> Names:
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    inner = [names_in(each) for each in code.co_consts if isinstance(each, types.CodeType)]
    loaded = {step.argval for step in steps if step.opname in _GLOBAL_LOADS}
    imported = {step.argval for step in steps if step.opname == "IMPORT_NAME"}
    words = {*code.co_names, *(value for value in code.co_consts if isinstance(value, str))}
    aliases = _aliases(steps)
    paths = [*_paths(steps), *(path for each in inner for path in each.paths)]
    return Names(
        frozenset(loaded.union(*(each.loaded for each in inner))),
        frozenset(imported.union(*(each.imported for each in inner))),
        frozenset(words.union(*(each.words for each in inner))),
        frozenset((*aliases.get(path[0], path[:1]), *path[1:]) for path in paths),
        frozenset(_read(steps).union(*(each.read for each in inner))),
    )


def parameter(name: str) -> str:
    """How `Names.read` lists a local variable, apart from a global or an attribute of the same name."""
    return f"local {name}"


def _variable(step: dis.Instruction) -> str | None:
    """From Python 3.13 on, one instruction can name two locals, of which the second is loaded last."""
    if step.opname not in (*_GLOBAL_LOADS, "LOAD_DEREF") and "LOAD_FAST" not in step.opname:
        return None
    return str(step.argval[-1] if isinstance(step.argval, tuple) else step.argval)


def _paths(steps: list[dis.Instruction]) -> list[tuple[str, ...]]:
    paths: list[tuple[str, ...]] = []
    is_open = False
    for step in steps:
        if name := _variable(step):
            paths.append((name,))
        elif is_open and step.opname in _ATTRIBUTE_LOADS:
            paths[-1] += (step.argval,)
            continue
        is_open = name is not None
    return paths


def _aliases(steps: list[dis.Instruction]) -> dict[str, tuple[str, ...]]:
    """The locals that an `import` binds, each with the path to its value."""
    aliases: dict[str, tuple[str, ...]] = {}
    module = ""
    path: tuple[str, ...] = ()
    for step in steps:
        if step.opname == "IMPORT_NAME":
            module, path = step.argval, ("import", step.argval.partition(".")[0])
        elif step.opname == "IMPORT_FROM":  # `import a.b as c` compiles to this too
            path = ("import", module) if module.endswith(f".{step.argval}") else ("import", module, step.argval)
        elif path and step.opname.startswith("STORE_"):
            aliases[step.argval[0] if isinstance(step.argval, tuple) else step.argval], path = path, ()
    return aliases


def _read(steps: list[dis.Instruction]) -> set[str]:
    """In `calls.append(x)`, `state["n"] += 1` and `self.last = x`, what starts the statement is only updated."""

    def start(step: dis.Instruction) -> tuple[int | None, int | None]:
        assert step.positions is not None
        return step.positions.lineno, step.positions.col_offset

    updates = {
        start(step)
        for step in steps
        if step.opname in ("STORE_SUBSCR", "STORE_ATTR")
        or (step.opname == "BINARY_OP" and step.argrepr.endswith("="))
        or (step.opname in _ATTRIBUTE_LOADS and step.argval in _ADDERS)
    }
    uses = [step for step in steps if start(step) not in updates]
    local = (step.argval for step in uses if "LOAD_FAST" in step.opname or step.opname == "LOAD_DEREF")
    read = {parameter(name) for names in local for name in (names if isinstance(names, tuple) else [names])}
    return read | {step.argval for step in uses if step.opname in (*_ATTRIBUTE_LOADS, *_GLOBAL_LOADS, "LOAD_DEREF")}
