"""Fourier transforms"""

from __future__ import annotations

import numpy as np

from lowering.graph.builder import Unsupported
from lowering.graph.operators.arrays import in_float32, merged
from lowering.graph.operators.products import matmul
from lowering.graph.operators.table import Operation, axis_of, one_int, rule
from lowering.graph.operators.windows import windows
from lowering.graph.values import Value

_LONGEST = 2048  # the matrix of a complex transform then takes 64 MiB


def _transform(x: Value, length: int, inverse: int, onesided: int) -> Value:
    """Of [..., samples, 1 or 2], as a product with the transform of each unit vector."""
    if x.shape[-1] not in (1, 2) or length < 1:
        raise ValueError("the last axis must hold a real or a complex number, and the length be positive")
    if length > _LONGEST:
        raise Unsupported(f"the transform is longer than {_LONGEST}")
    x = x[..., : length // 2 + 1 if inverse and onesided else length, :]
    units = np.eye(x.shape[-2])[:, None] * np.array([1, 1j])[: x.shape[-1], None]
    if inverse and onesided:
        matrix = np.fft.irfft(units, length)[..., None]
    else:
        spectra = (np.fft.ifft if inverse else np.fft.fft)(units, length)[..., : length // 2 + 1 if onesided else None]
        matrix = np.stack([spectra.real, spectra.imag], axis=-1)
    y = matmul(merged(x, x.ndim - 2), x.graph.constant(matrix.reshape(x.shape[-2] * x.shape[-1], -1), np.float32))
    return y.reshape([*x.shape[:-2], *matrix.shape[2:]])


@rule("DFT")
@in_float32
def dft(
    op: Operation,
    x: Value,
    length: Value | None = None,
    axis: Value | int | None = None,
    *,
    inverse: int,
    onesided: int,
) -> Value:
    """A matrix product, for lengths up to 2,048."""
    along = axis_of(-2 if axis is None else one_int(axis, "axis"), x.ndim)
    if along == x.ndim - 1:
        raise ValueError("the last axis holds the parts of a complex number")
    size = 2 * (x.shape[along] - 1) if inverse and onesided else x.shape[along]
    size = size if length is None else one_int(length, "dft_length")
    return _transform(x.moveaxis(along, -2), size, inverse, onesided).moveaxis(-2, along)


@rule("STFT")
@in_float32
def stft(
    op: Operation, x: Value, step: Value, window: Value | None = None, length: Value | None = None, *, onesided: int
) -> Value:
    """A matrix product, for frames of up to 2,048."""
    size = x.shape[1] if window is None else window.size
    size = size if length is None else one_int(length, "frame_length")
    at = windows(x.shape[1:2], [size], [one_int(step, "frame_step")])
    frames = at.view(x.moveaxis(2, 1), 0).moveaxis(1, 3)
    return _transform(frames if window is None else frames * window[:, None], size, 0, onesided)
