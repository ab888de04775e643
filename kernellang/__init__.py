"""A tile language in the style of NKI that runs and checks kernels with no hardware."""

from kernellang.errors import KernelError, KernelWarning

__all__ = ["KernelError", "KernelWarning"]
