"""The machine that a drop-in runs on: that of a provider of `kl.InferenceSession` and its options, or of a family."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from operator import attrgetter
from typing import Any

from kernellang.callsite import refuse
from kernellang.targets import selection

CPU = "CPUExecutionProvider"
FAMILIES = {"PIMExecutionProvider": "pim", "AiMExecutionProvider": "pim", "SpatialExecutionProvider": "spatial"}


_IS_MEMBER = {"pim": attrgetter("computes_in_banks"), "spatial": attrgetter("one_stream")}
"""By the name of a family's first machine, the trait that all of its machines have."""


def family_target(family: str, named: selection.TargetLike | None, user: str) -> selection.Target:
    """The named target, else the current one if it is of the family, else the family's own."""
    chosen = selection.target(named)
    if _IS_MEMBER[family](chosen.traits):
        return chosen
    if named is not None:
        refuse("bad-machine", f"{user} cannot run on {chosen.name}", f"name a {family} machine, or use kl.compile")
    return selection.target(family)


def with_options(providers: Any, options: Sequence[Mapping[str, Any]] | None) -> dict[str, dict[str, Any]]:
    """The providers in order. As in ONNX Runtime, the CPU's is the last resort whether or not it is listed."""
    import onnxruntime

    if not providers:
        one_stream = selection.current_target().traits.one_stream
        providers = ["SpatialExecutionProvider" if one_stream else "PIMExecutionProvider"]
    entries = [providers] if isinstance(providers, str) else list(providers)
    if options is not None and len(options) != len(entries):
        refuse("bad-option", f"there are {len(entries)} providers and {len(options)} sets of options", "give one each")
    if not all(isinstance(each, Mapping) for each in options or ()):
        refuse("bad-option", f"provider_options is {options!r}", "give a list, with a dict for each provider")
    chosen: dict[str, dict[str, Any]] = {}
    for entry, apart in zip(entries, options or [{}] * len(entries), strict=True):
        match (entry, {}) if isinstance(entry, str) else entry:
            case (str(name), {**own}) if name in FAMILIES or name in onnxruntime.get_all_providers():
                given = {str(key): value for key, value in (own | dict(apart)).items()}
                if chosen.setdefault(name, given) != given:
                    refuse("bad-option", f"{name} is listed twice, with different options", "list it once")
            case _:
                advice = f"give {', '.join(FAMILIES)} or one of ONNX Runtime's, alone or as (name, options)"
                refuse("bad-option", f"{entry!r} is not a provider", advice)
    chosen.setdefault(CPU, {})
    return chosen


def machine_of(provider: str, options: Mapping[str, Any]) -> tuple[selection.Target, str | None]:
    """The target and the precision."""
    values = {key: _from_text(value) for key, value in options.items()}
    name, precision = values.pop("target", None), values.pop("precision", None)
    if precision not in (None, 16, 32):
        refuse("bad-option", f"the precision of {provider} is {precision!r}", 'give "16", or leave it out')
    return selection.target(family_target(FAMILIES[provider], name, provider), **values), precision and str(precision)


def _from_text(value: Any) -> Any:
    """ONNX Runtime's users write every option as a string."""
    try:
        return json.loads(value.lower()) if isinstance(value, str) else value
    except ValueError:
        return value
