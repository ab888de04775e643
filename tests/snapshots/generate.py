"""Snapshots of generated code: the IR, the spatial assembly and the PIM trace of a few small library kernels.

`python -m tests.snapshots.generate` rewrites them, so that `git diff` shows what a change does to generated code.
"""

import functools
import re
from pathlib import Path

import jax

import kernellang as kl
import stdlib_kernels as library

FOLDER = Path(__file__).parent


def _shaped(*shape, dtype="bfloat16"):
    return jax.ShapeDtypeStruct(shape, dtype)


_KERNELS = {
    "matmul": (library.matmul, _shaped(2, 64), _shaped(64, 32)),
    "matmul_of_blocks": (library.matmul, _shaped(1024, 256), _shaped(256, 2048)),
    "gemv": (library.gemv, _shaped(1024, 2048), _shaped(2048), _shaped(1024), "relu"),
    "softmax": (library.softmax, _shaped(16, 32, dtype="float32")),
    "attention": (library.attention, _shaped(2, 2, 16), _shaped(2, 16, 16), _shaped(2, 16, 16)),
}


def _without_sources(text):
    """Paths and line numbers would change with every edit of the library. A product's description stays."""
    text = re.sub(r"(?m)^# \S+:\d+: ", "# ", text)
    return re.sub(r"(?m)^ *# \S+:\d+\b.*\n", "", text).rstrip() + "\n"


def _ir(name):
    return _without_sources(str(kl.trace(*_KERNELS[name], target="trn2")))


def _assembly(target, name):
    return _without_sources(kl.compile(*_KERNELS[name], target=target).assembly)


SNAPSHOTS = {
    **{f"{name}.ir": functools.partial(_ir, name) for name in ("matmul", "matmul_of_blocks", "softmax", "attention")},
    **{f"{name}.vsm": functools.partial(_assembly, "spatial", name) for name in ("matmul", "softmax", "attention")},
    **{f"{name}.trace": functools.partial(_assembly, "pim", name) for name in ("matmul", "gemv", "attention")},
}

if __name__ == "__main__":
    for file, text in SNAPSHOTS.items():
        (FOLDER / file).write_text(text())
