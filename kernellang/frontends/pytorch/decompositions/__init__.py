"""Our own decompositions. Importing a module enters them in the table."""

from kernellang.frontends.pytorch.decompositions import indexing, layers, linear_algebra, ordering, special  # noqa: F401
from kernellang.frontends.pytorch.decompositions.table import DECOMPOSITIONS

__all__ = ["DECOMPOSITIONS"]
