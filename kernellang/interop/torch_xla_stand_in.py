"""A stand-in for the device and step calls of `torch_xla`, with which NKI's scripts keep their tensors on the CPU."""

from __future__ import annotations

import contextlib
import importlib.machinery
import sys
import types
from typing import Any


def _device(*args: Any, **kwargs: Any) -> Any:
    import torch

    return torch.device("cpu")


def _nothing_pending(*args: Any, **kwargs: Any) -> None:
    """On the CPU, every operation has finished by the time it returns."""


_CONTENTS: dict[str, dict[str, Any]] = {
    "torch_xla": {
        "device": _device,
        "devices": lambda: [_device()],
        "device_count": lambda: 1,
        "sync": _nothing_pending,
        "step": contextlib.nullcontext,
    },
    "torch_xla.core": {},
    "torch_xla.core.xla_model": {
        "xla_device": _device,
        "mark_step": _nothing_pending,
        "wait_device_ops": _nothing_pending,
        "optimizer_step": lambda optimizer, *args, **kwargs: optimizer.step(),
    },
}


class _StandIn:
    """Last among the finders, so the real package wins wherever it is installed."""

    @classmethod
    def find_spec(cls, name: str, path: Any = None, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        return importlib.machinery.ModuleSpec(name, cls, is_package=True) if name in _CONTENTS else None  # type: ignore[arg-type]

    @staticmethod
    def create_module(spec: importlib.machinery.ModuleSpec) -> None:
        return None

    @staticmethod
    def exec_module(module: types.ModuleType) -> None:
        vars(module).update(_CONTENTS[module.__name__])
        if module.__name__ == "torch_xla":
            print("kernellang: torch_xla is not installed, so its device is the CPU", file=sys.stderr)
            importlib.import_module("torch_xla.core.xla_model")


def install_torch_xla_stand_in() -> None:
    if _StandIn not in sys.meta_path:
        sys.meta_path.append(_StandIn)
