"""What the jax target's machine file holds."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

from pydantic import Field

from kernellang.targets.machine_file import Description

FILES = Path(__file__).parent


class JaxDevice(Description):
    logical_cores: Annotated[int, Field(ge=1, le=64)]
    precise: bool
