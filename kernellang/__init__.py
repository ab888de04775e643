"""A tile language in the style of NKI that runs and checks kernels with no hardware."""

from kernellang import isa, language
from kernellang.errors import KernelError, KernelWarning
from kernellang.runtime.options import options
from kernellang.runtime.targets import target
from kernellang.tools.inspection import check, trace
from kernellang.tracing.cache import clear_cache
from kernellang.tracing.kernel import jit, simulate

__all__ = [
    "KernelError",
    "KernelWarning",
    "check",
    "clear_cache",
    "isa",
    "jit",
    "language",
    "options",
    "simulate",
    "target",
    "trace",
]
