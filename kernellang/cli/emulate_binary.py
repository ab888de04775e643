"""`kernellang emulate` for a binary: its inputs come from a `.npz` file, by argument name."""

from __future__ import annotations

import io
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

import kernellang as kl
from kernellang.errors import Finding, KernelError
from kernellang.files import require_writable, write_atomically
from kernellang.targets.arrays import Array
from kernellang.tracing.trees import named_arrays


def emulate_binary(
    file: Path, inputs: Path | None, outputs: Path | None, target: str | None, overrides: Mapping[str, Any]
) -> tuple[list[str], dict[str, Any]]:
    """Gives the lines to print, and the report that `--json` prints in their place."""
    if outputs is not None:
        require_writable(outputs)
    compiled = kl.load(file)
    compiled = compiled.for_target(kl.target(target or compiled.target, **overrides))
    ports = compiled.convention.inputs
    given = {name: _as(array, ports[name].dtype) if name in ports else array for name, array in _read(inputs).items()}
    result = compiled.run_named(given)
    by_name = compiled.convention.by_name
    results = {
        name: np.asarray(array) for name, array in (result if by_name else named_arrays(result, "result")).items()
    }
    if compiled.plan is None:
        results |= {buffer.name: given[buffer.name] for buffer in compiled.trace.program.arguments if buffer.written}
    if outputs is not None:
        archive = io.BytesIO()
        with zipfile.ZipFile(archive, "w") as members:  # np.savez takes the names "file" and "allow_pickle" for its own
            for name, array in results.items():
                with members.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array, allow_pickle=False)
        write_atomically(outputs, archive.getvalue())
    profile = compiled.profile()
    described = {name: {"dtype": array.dtype.name, "shape": array.shape} for name, array in results.items()}
    lines = [f"{name}: {array.dtype.name}{list(array.shape)}\n{array}" for name, array in results.items()]
    return [*lines, str(profile)], {**profile.to_dict(), "outputs": described}


def _read(path: Path | None) -> dict[str, Array]:
    if path is None:
        return {}
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            return {name: np.asarray(member) for name, member in archive.items()}
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as problem:
        advice = "write it with np.savez(path, x=...), with a keyword for each argument"
        finding = Finding(code="bad-file", message=f"cannot read the inputs: {problem}", file=str(path), help=advice)
        raise KernelError(finding) from None


def _as(array: Array, dtype: np.dtype[Any]) -> Array:
    """`np.savez` keeps the bits of bfloat16 and the 8-bit floats, but not the name of their type."""
    return array.view(dtype) if array.dtype == np.dtype((np.void, dtype.itemsize)) else array
