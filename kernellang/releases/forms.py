"""Forms that only some releases take, and that belong to no one instruction."""

from __future__ import annotations

from kernellang.releases.spelling import Spelling

PRIVATE_RESULT = Spelling(
    what="a result in nl.hbm or nl.private_hbm",
    instead="allocate it with buffer=nl.shared_hbm",
    source="the migration guide to 0.3",
    until="0.2",
    contested=True,  # later guides return such tensors
)
OLDER_API = Spelling(
    what="a kernel of neuronxcc.nki",
    instead="port it to `import nki`: instructions write to dst=, and slices replace index grids and masks",
    source="the migration guide to 0.2",
    since=None,
    contested=True,  # it is no fault to write for the older compiler
)
RSQRT_OF_PSUM = Spelling(
    what="nl.rsqrt of a tile in PSUM",
    instead="copy it to SBUF first, or pass nl.rsqrt to nisa.activation",
    source="the release notes of 0.5",
    until="0.4",
)

# AWS's simulator runs the next three, so they are contested.
_KNOWN_ISSUES = "the known issues of 0.3 to 0.7"
COLUMN_OPERAND = Spelling(
    what="a function of nl on a tile and a column",
    instead="use nisa.tensor_scalar",
    source="the known issues of 0.3 to 0.6, and runs of 0.7.0b1",
    since="0.7",
    contested=True,
)
CONSTANT_EXPONENT = Spelling(
    what="nl.power with a number as the exponent",
    instead="fill a tile with the exponent",
    source=_KNOWN_ISSUES,
    since=None,
    contested=True,
)
UNTRANSPOSED_MATMUL = Spelling(
    what="nl.matmul without transpose_x=True",
    instead="load x transposed, or transpose it with nisa.nc_transpose",
    source=_KNOWN_ISSUES,
    since=None,
    contested=True,
)

RUN_TIME_WINDOW = Spelling(
    what="nl.ds with a run-time start",
    instead="give the start to .ap() as scalar_offset=",
    source="the release notes of 0.7",
    since="0.7",
    contested=True,  # the guide of 0.6 indexes with a loop's register
)
WIDE_ARGUMENT = Spelling(
    what="an int64 argument",
    instead="convert it to int32",
    source="the release notes of 0.7",
    since="0.7",
    contested=True,  # torch narrows it on its way to the device
)
