"""`kl.install_as_nki`: makes code that imports `nki` get kernellang."""

from __future__ import annotations

import importlib
import importlib.machinery
import logging
import sys
import types
from typing import Any

from kernellang.callsite import user_site
from kernellang.errors import KernelError
from kernellang.releases import RELEASES
from kernellang.targets.options import current_options

_MODULES = {
    "nki.language": "kernellang.language",
    "nki.isa": "kernellang.isa",
    "nki.isa.constants": "kernellang.isa.constants",
    "nki.compiler": "kernellang.compiler",
    "nki.lnc": "kernellang.lnc",
    "nki.typing": "kernellang.typing",
    "nki.dtype": "kernellang.ir.dtypes",
    "nki.collectives": "kernellang.collectives",
}
_OLDER_MODULES = {
    "neuronxcc.nki": "kernellang.older",
    "neuronxcc.nki.language": "kernellang.older.language",
    "neuronxcc.nki.isa": "kernellang.older.isa",
    "neuronxcc.nki.isa.constants": "kernellang.isa.constants",
    "neuronxcc.nki.compiler": "kernellang.older.compiler",
    "neuronxcc.nki.typing": "kernellang.typing",
}
# Undocumented modules from which AWS's samples take a few names.
_INNER_MODULES = {
    "neuronxcc.nki.language.constants": "kernellang.older.language",
    "neuronxcc.nki.isa.neuron_isa": "kernellang.older.isa",
    "neuronxcc.nki.compiler.backends.neuron.tensor": "kernellang.older.language",
    "neuronxcc.nki.compiler.backends.neuron.indexing": "kernellang.older.language",
}


class MissingModule(KernelError, ImportError):
    """A part of NKI that kernellang lacks. `except ImportError` catches it too."""


class _Finder:
    """Gives the older API when it is first imported, and names what is missing. The import system would otherwise load
    one of our own modules a second time, as `nki.x`."""

    @classmethod
    def find_spec(cls, name: str, path: Any = None, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        if name == "neuronxcc":
            return importlib.machinery.ModuleSpec(name, cls, is_package=True)  # type: ignore[arg-type]
        if name.startswith(("nki.", "neuronxcc.")):
            advice = f"it has {', '.join(_MODULES if name.startswith('nki.') else _OLDER_MODULES)}"
            if name.startswith("neuronxcc.nki.kernels"):
                advice = "import AWS's kernels from a checkout of aws-neuron/nki-samples, as nki_samples.reference"
            raise MissingModule(user_site().finding("unsupported", f"kernellang has no module {name}", advice))
        return None

    @staticmethod
    def create_module(spec: importlib.machinery.ModuleSpec) -> None:
        return None

    @staticmethod
    def exec_module(module: types.ModuleType) -> None:
        for alias, name in (_OLDER_MODULES | _INNER_MODULES).items():
            sys.modules[alias] = importlib.import_module(name)
        vars(module)["nki"] = sys.modules["neuronxcc.nki"]
        vars(logging).setdefault("OFF", logging.CRITICAL + 10)  # scripts count on neuronxcc to add this level


class _Nki(types.ModuleType):
    """The names of `kernellang`, with the version of NKI."""

    def __init__(self) -> None:
        super().__init__("nki")
        vars(self).update(vars(sys.modules["kernellang"]), __name__="nki", __package__="nki")
        self.__spec__ = importlib.machinery.ModuleSpec("nki", None, is_package=True)

    @property
    def __version__(self) -> str:
        return f"{current_options().nki or RELEASES[-1]}.0"


def install_as_nki() -> None:
    """From now on, in this process, `import nki`, `import neuronxcc.nki` and their submodules give kernellang's."""
    if not isinstance(sys.modules.get("nki"), _Nki):
        sys.modules["nki"] = _Nki()
    for alias, name in _MODULES.items():
        sys.modules[alias] = importlib.import_module(name)
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)
