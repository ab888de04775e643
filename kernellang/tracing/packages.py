"""Tells the modules of Python, of the array libraries and of tools from those of the user."""

from __future__ import annotations

import os
import sys

# Objects from these hold machinery, not settings, and lead to most of the process.
MACHINERY = frozenset(
    {"kernellang", "jax", "jaxlib", "numba", "_pytest", "pluggy", "hypothesis", "IPython", "ipykernel"}
    | {"logging", "threading", "asyncio", "concurrent", "typing"}
)
_LIBRARIES = MACHINERY | {"numpy", "ml_dtypes", "torch", "scipy", "pytest", "pydantic", "pydantic_core"}


def is_library(module: object) -> bool:
    if not isinstance(module, str) or module.startswith("kernellang.cli"):
        return False
    package = module.partition(".")[0]
    if package not in sys.stdlib_module_names:
        return package in _LIBRARIES
    # A user's file may have the name of a standard module, such as profile.py.
    file = getattr(sys.modules.get(package), "__file__", None)
    is_standard = file is None or file.startswith(os.path.dirname(os.__file__))
    return package in sys.modules and is_standard
