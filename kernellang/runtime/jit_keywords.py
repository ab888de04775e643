"""NKI's keywords of `jit`. They choose a front end or steer AWS's compiler, so none changes what a kernel computes."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from kernellang.callsite import refuse
from kernellang.compiler import CompileConfig, SpecializationConfig
from kernellang.errors import KernelTypeError
from kernellang.releases import Spelling
from kernellang.tracing.builder import Builder, active

_CONFIGS = {"compile_config": CompileConfig, "specialization_config": SpecializationConfig}
_IGNORED = ("debug_kernel", "show_compiler_tb", "experimental_flags", "enable_cache", "additional_compile_opt")
_SPELLINGS = {
    "mode": None,  # which later releases ignore with a warning
    "platform_target": Spelling(
        what="jit with platform_target=",
        instead="set NEURON_PLATFORM_TARGET_OVERRIDE",
        source="the migration guide of NKI 0.3",
        until="0.2",
    ),
    **{
        name: Spelling(
            what=f"jit with {name}=", instead="leave it out", source="runs of 0.7.0b1", until="0.6", contested=True
        )
        for name in _IGNORED
    },
    **{
        name: Spelling(what=f"jit with {name}=", instead="leave it out", source="nki.jit of NKI 0.7", since="0.7")
        for name in _CONFIGS
    },
}
_NEWER_OPTIONS = {
    field.name: Spelling(
        what=f"CompileConfig with {field.name}=",
        instead="leave it out",
        source="nki.compiler.CompileConfig of NKI 0.8",
        since="0.8",
    )
    for field in dataclasses.fields(CompileConfig)
    if field.default is None
}


def check_keywords(keywords: Mapping[str, Any]) -> None:
    for name, value in keywords.items():
        if name not in _SPELLINGS:
            advice = f"it takes {', '.join(_SPELLINGS)}; choose the machine with kl.target"
            refuse("bad-launch", f"jit has no keyword {name!r}", advice, error=KernelTypeError)
        if name in _CONFIGS and not isinstance(value, _CONFIGS[name] | None):
            advice = f"pass a {_CONFIGS[name].__name__} from nki.compiler"
            refuse("bad-launch", f"{name} cannot be {value!r}", advice, error=KernelTypeError)


def with_keywords(function: Callable[..., Any], keywords: Mapping[str, Any]) -> Callable[..., Any]:
    """The function, made to tell each trace of its keywords. They then reach every tool that is given the kernel."""
    spellings = list(_spellings(keywords))
    if not spellings:
        return function
    compiling, specializing = (keywords.get(name) for name in _CONFIGS)

    @functools.wraps(function)
    def configured(*args: Any, **kwargs: Any) -> Any:
        if (builder := active.get()) is not None:
            for spelling in spellings:
                builder.uses(spelling)
            if builder.site() is builder.launch.site and builder.launch.configs is None:
                builder.launch.configs = compiling or CompileConfig(), specializing or SpecializationConfig()
            elif compiling is not None:
                _check_nested(builder, getattr(function, "__name__", "the kernel"), compiling)
        return function(*args, **kwargs)

    return configured


def _spellings(keywords: Mapping[str, Any]) -> Iterator[Spelling]:
    yield from filter(None, map(_SPELLINGS.get, keywords))
    config = keywords.get("compile_config")
    yield from (spelling for name, spelling in _NEWER_OPTIONS.items() if getattr(config, name, None) is not None)


def _check_nested(builder: Builder, name: str, own: CompileConfig) -> None:
    outer, specializing = builder.launch.configs or (CompileConfig(), SpecializationConfig())
    if differing := [option for option, value in vars(own).items() if value != getattr(outer, option)]:
        message = f"{name} is inlined into a kernel whose compile_config differs in {', '.join(differing)}"
        if specializing.allow_nested_config_override:
            advice = "the outer kernel's config applies; give both the same to silence this"
            builder.launch.report(builder.site(), "bad-launch", message, advice, severity="warning")
        else:
            advice = "give both the same, or the outer one SpecializationConfig(allow_nested_config_override=True)"
            builder.launch.report(builder.site(), "bad-launch", message, advice)
