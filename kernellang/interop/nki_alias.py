"""`kl.install_as_nki`: makes code that imports `nki` get kernellang."""

from __future__ import annotations

import importlib
import importlib.machinery
import importlib.util
import sys
import types
from typing import Any

from kernellang.callsite import user_site
from kernellang.errors import KernelError

_MODULES = {
    "nki": "kernellang",
    "nki.language": "kernellang.language",
    "nki.isa": "kernellang.isa",
    "nki.isa.constants": "kernellang.isa.constants",
    "nki.compiler": "kernellang.compiler",
    "nki.lnc": "kernellang.lnc",
    "nki.typing": "kernellang.typing",
    "nki.dtype": "kernellang.ir.dtypes",
    "nki.collectives": "kernellang.collectives",
}
_OLDER_NAMES = ("jit", "baremetal", "benchmark", "profile", "simulate_kernel", "trace", "language", "isa", "compiler")


class MissingModule(KernelError, ImportError):
    """A part of NKI that kernellang lacks. `except ImportError` catches it too."""


def _older_api(name: str) -> MissingModule:
    return MissingModule(
        user_site().finding(
            "unsupported",
            f"{name} belongs to NKI's older API, which kernellang does not run",
            "port the kernel to `import nki`: instructions write to dst=, and slices replace nl.mgrid and mask=",
        )
    )


class _Refuser:
    """Names what is missing, where the import system would load one of our own modules a second time as `nki.x`."""

    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> None:
        if name.startswith("nki."):
            advice = f"it has {', '.join(_MODULES)}"
            raise MissingModule(user_site().finding("unsupported", f"kernellang has no module {name}", advice))
        if name.startswith("neuronxcc.nki.") and isinstance(sys.modules.get("neuronxcc.nki"), _OlderPackage):
            raise _older_api(name)


class _OlderPackage(types.ModuleType):
    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.__path__: list[str] = []
        self.__spec__ = importlib.machinery.ModuleSpec(name, None, is_package=True)

    def __getattr__(self, name: str) -> Any:
        if name in _OLDER_NAMES:
            raise _older_api(f"{self.__name__}.{name}")
        raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")


def install_as_nki() -> None:
    """From now on, in this process, `import nki` and its submodules give kernellang's."""
    for alias, name in _MODULES.items():
        sys.modules[alias] = importlib.import_module(name)
    if _Refuser not in sys.meta_path:
        sys.meta_path.insert(0, _Refuser)
    if "neuronxcc" not in sys.modules and importlib.util.find_spec("neuronxcc") is None:
        # Current kernels still take their annotations from the older package.
        root, older, annotations = _OlderPackage("neuronxcc"), _OlderPackage("neuronxcc.nki"), sys.modules["nki.typing"]
        vars(root)["nki"], vars(older)["typing"] = older, annotations
        sys.modules.update({"neuronxcc": root, "neuronxcc.nki": older, "neuronxcc.nki.typing": annotations})
