"""What a NeuronCore's machine file holds."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from kernellang.machine_file import Description

FILES = Path(__file__).parent


class NeuronCore(Description):
    generation: Literal[2, 3, 4]
    logical_cores: Annotated[int, Field(ge=1, le=64)]
    partitions: Literal[128]
    sbuf_bytes: Annotated[int, Field(ge=1, le=1 << 24)]
    sbuf_reserved_bytes: Annotated[int, Field(ge=0)]
    psum_banks: Annotated[int, Field(ge=1, le=1024)]
    psum_bank_bytes: Annotated[int, Field(ge=4, le=1 << 16, multiple_of=4)]
    hbm_gibibytes: Annotated[int, Field(ge=1)]
    precise: bool

    @model_validator(mode="after")
    def _leaves_room(self) -> Self:
        if self.sbuf_reserved_bytes >= self.sbuf_bytes:
            raise ValueError("sbuf_reserved_bytes must be below sbuf_bytes")
        return self
