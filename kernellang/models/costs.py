"""The modelled cost of a token: a block's profile for each layer, and the head's."""

from __future__ import annotations

import dataclasses
import weakref
from dataclasses import dataclass

from kernellang.models.programs import Programs
from kernellang.runtime.compiled import Compiled
from kernellang.runtime.profile import Profile

_profiles: weakref.WeakKeyDictionary[Compiled, Profile] = weakref.WeakKeyDictionary()


@dataclass(frozen=True, kw_only=True)
class Cost:
    """As in `Profile`, what the target does not model is None. `seconds` is device, link and host together."""

    seconds: float | None = None
    device_seconds: float | None = None
    link_seconds: float | None = None
    host_seconds: float | None = None
    host_only_seconds: float | None = None
    cycles: float | None = None
    joules: float | None = None
    device_multiply_adds: float | None = None
    host_multiply_adds: float | None = None
    written_bytes: float | None = None

    def __add__(self, other: Cost) -> Cost:
        ours, theirs = vars(self), vars(other)
        return Cost(**{key: (ours[key] or 0) + theirs[key] if theirs[key] is not None else ours[key] for key in ours})

    def __mul__(self, factor: float) -> Cost:
        return Cost(**{key: value and value * factor for key, value in vars(self).items()})

    def figures(self) -> dict[str, float | None]:
        """Of one token: the fields, and the rates that follow from them."""
        without_link = None if self.link_seconds is None else (self.seconds or 0) - self.link_seconds
        on_device, on_host = self.device_multiply_adds, self.host_multiply_adds or 0
        return {
            "tokens_per_second": _rate(self.seconds),
            "tokens_per_second_without_link": _rate(without_link),
            "host_only_tokens_per_second": _rate(self.host_only_seconds),
            "share_in_banks": on_device and on_device / (on_device + on_host),
            **dataclasses.asdict(self),
        }


def _rate(seconds: float | None) -> float | None:
    return 1 / seconds if seconds else None


def profile_of(program: Compiled) -> Profile:
    if program not in _profiles:
        _profiles[program] = program.profile()
    return _profiles[program]


def _cost(program: Compiled) -> Cost:
    profile = profile_of(program)
    link = profile.times.get("host link")
    device = profile.seconds and max(0.0, profile.seconds - (link or 0) - (profile.host_seconds or 0))
    shared = {key: value for key, value in vars(profile).items() if key in vars(Cost())}
    return Cost(**shared, device_seconds=device, link_seconds=link)


def blocks_cost(programs: Programs, tokens: int, length: int) -> Cost:
    return _cost(programs.block(tokens, length)) * programs.model.layers


def token_cost(programs: Programs, length: int) -> Cost:
    """Of the step that reads token number `length`, counting from one, and gives the logits of the next."""
    return blocks_cost(programs, 1, length) + _cost(programs.head)
