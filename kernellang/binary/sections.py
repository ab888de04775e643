"""A compiled kernel or model as the sections of a binary, and back."""

from __future__ import annotations

import dataclasses
import json
import os
import zlib
from collections.abc import Mapping
from typing import Any

from kernellang.binary import model_sections, upgrade
from kernellang.callsite import refuse, user_facing
from kernellang.collector import collector_paused
from kernellang.compilation.compiled import Compiled, Interface
from kernellang.compilation.compiled_model import CompiledModel
from kernellang.errors import KernelError
from kernellang.files import PathLike
from kernellang.ir import serial
from kernellang.runtime.host_device import device_of
from kernellang.targets.container import (
    MAX_UNPACKED_BYTES,
    bad_binary,
    read_sections,
    require_sections,
    unpacked,
)
from kernellang.targets.device import Hint, Section
from kernellang.targets.options import Options
from kernellang.targets.selection import described_target
from kernellang.tracing.trace import Output, Trace

_VERSIONS = {"interface": 2, "ir": serial.VERSION, "ir-constants": 1}
_SENSELESS = (LookupError, TypeError, ValueError, ArithmeticError, AttributeError, RecursionError, zlib.error)


def to_sections(compiled: Compiled) -> dict[str, Section]:
    interface = {
        **dataclasses.asdict(compiled.interface),
        "target": compiled.target.name,
        "machine": compiled.target.machine.description.model_dump(mode="json"),
        "checks": compiled.options.checks,
        "max_trips": compiled.options.max_trips,
        "hints": list(map(dataclasses.asdict, compiled.hints)),
        "result": _plain_result(compiled.trace.result),
    }
    with collector_paused():
        plain, constants = serial.to_plain(compiled.trace.program)
        text = json.dumps(plain, separators=(",", ":")).encode()
    if len(text) > MAX_UNPACKED_BYTES:
        refuse("too-many-instructions", "this trace is too large to save", "use larger tiles, or nl.fori_loop")
    contents = {"interface": json.dumps(interface).encode(), "ir": zlib.compress(text), "ir-constants": constants}
    ours = {name: Section(_VERSIONS[name], contents[name]) for name in _VERSIONS}
    if isinstance(compiled, CompiledModel):
        ours |= model_sections.model_sections(compiled)
    return compiled.built.sections() | ours


@user_facing
def load(path: PathLike) -> Compiled:
    """What `compiled.save(path)` wrote, for the machine that it was compiled for. No code in the file is run."""
    try:
        return from_sections(read_sections(path))
    except KernelError as error:
        if error.code == "bad-binary":
            error.carry(dataclasses.replace(error.finding, file=os.fsdecode(path), line=None))
        raise


def from_sections(sections: Mapping[str, Section]) -> Compiled:
    from kernellang.binary.rules import check_trace, check_types  # pydantic is slow to import

    is_model = "model" in sections
    require_sections(sections, _VERSIONS | model_sections.VERSIONS if is_model else _VERSIONS)
    with collector_paused():
        try:
            stored, plain = json.loads(sections["interface"].contents), json.loads(unpacked(sections["ir"]))
            plain = upgrade.ir(plain, sections["ir"].version)
            check_types(stored, plain)
            program = serial.from_plain(plain, sections["ir-constants"].contents)
            trace = Trace(program, _result_from(stored["result"]))
            interface = Interface(**{field.name: stored[field.name] for field in dataclasses.fields(Interface)})
            options = Options(checks=tuple(map(tuple, stored["checks"])), max_trips=stored["max_trips"])
            hints = [Hint(**record) for record in stored.get("hints", ())]  # version 1 has none
            target = described_target(stored["target"], stored["machine"])
            more = model_sections.model_fields(program, sections) if is_model else {}
            check_trace(trace, more)
        except _SENSELESS as problem:
            reason = problem if type(problem) is ValueError else repr(problem)
            bad_binary(f"the file's contents are not a compiled kernel: {reason}")
        built = device_of(target).load(program, sections, options)
    kind = CompiledModel if is_model else Compiled
    return kind(target=target, trace=trace, interface=interface, options=options, built=built, hints=hints, **more)


def _plain_result(value: Any) -> Any:
    if isinstance(value, Output):
        return {"output": [value.number, value.shape]}
    if isinstance(value, tuple | list):
        return {"tuple" if isinstance(value, tuple) else "list": [_plain_result(item) for item in value]}
    if isinstance(value, dict):
        return {"dict": [[_plain_result(name), _plain_result(item)] for name, item in value.items()]}
    if value is not None and not isinstance(value, int | float | str):
        message = f"it returns a {type(value).__name__}, which a binary cannot hold"
        refuse("bad-result", message, "return tensors, numbers and text, in tuples, lists or dicts")
    return value


def _result_from(plain: Any) -> Any:
    match plain:
        case {"output": [number, shape]}:
            return Output(number, tuple(shape))
        case {"tuple": items}:
            return tuple(map(_result_from, items))
        case {"list": items}:
            return list(map(_result_from, items))
        case {"dict": pairs}:
            return {_result_from(name): _result_from(item) for name, item in pairs}
    return plain
