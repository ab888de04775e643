"""The scalar engine holds the tables of one set of functions at a time, and loads another set when it needs one.

The sets are from OswaldHe/neuron-neff-doc@788a1622:docs/generated/activation_functions.md. Functions that are in every
set, such as `relu` and `square`, are left out.
"""

from __future__ import annotations

from collections.abc import Iterable

_SETS = (
    ("exp", "tanh"),
    ("exp", "log"),
    ("sigmoid", "tanh", "erf", "arctan"),
    ("sin", "arctan"),
    ("gelu", "gelu_dx", "tanh"),
    ("gelu_apprx_tanh", "tanh"),
    ("gelu_apprx_sigmoid", "tanh"),
    ("gelu_apprx_sigmoid_dx", "tanh"),
    ("silu", "tanh", "sin"),
    ("silu_dx", "tanh", "sin"),
    ("softplus",),
    ("sqrt",),
    ("rsqrt",),
    ("reciprocal",),
    ("mish",),
    ("erf_dx",),
)
ANY_SET = (1 << len(_SETS)) - 1


def sets_with(functions: Iterable[str]) -> int:
    """A bit for each set that has the last of these functions to need a table. It is 0 if none needs one."""
    masks = (sum(1 << number for number, names in enumerate(_SETS) if name in names) for name in functions)
    return [0, *filter(None, masks)][-1]
