"""A tile language in the style of NKI that runs and checks kernels with no hardware."""

from kernellang import collectives, isa, language, typing
from kernellang.comparing.capture import capture
from kernellang.comparing.compare import compare
from kernellang.errors import Finding, KernelError, KernelWarning
from kernellang.interop.inference_session import InferenceSession
from kernellang.interop.nki_alias import install_as_nki
from kernellang.interop.to_pim import to_pim
from kernellang.ir import dtypes as dtype
from kernellang.runtime.binary import load
from kernellang.runtime.device_array import DeviceArray
from kernellang.runtime.options import options
from kernellang.runtime.targets import target
from kernellang.tools.compilation import compile
from kernellang.tools.device_put import device_put
from kernellang.tools.inspection import check, trace
from kernellang.tools.profile import profile
from kernellang.tracing.cache import clear_cache
from kernellang.tracing.kernel import jit, simulate
from kernellang.tuning.autotune import autotune
from kernellang.tuning.sweep import sweep

__all__ = [
    "DeviceArray",
    "Finding",
    "InferenceSession",
    "KernelError",
    "KernelWarning",
    "autotune",
    "capture",
    "check",
    "clear_cache",
    "collectives",
    "compare",
    "compile",
    "device_put",
    "dtype",
    "install_as_nki",
    "isa",
    "jit",
    "language",
    "load",
    "options",
    "profile",
    "simulate",
    "sweep",
    "target",
    "to_pim",
    "trace",
    "typing",
]
