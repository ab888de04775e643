"""Complex tensors inside a model, each as two real terms."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch.utils._pytree import tree_map

from kernellang.frontends.jaxpr.elementwise import RULES as JAX_RULES
from kernellang.frontends.pytorch.rules.elementwise import hypotenuse
from kernellang.frontends.pytorch.rules.table import RULES, AtenCall, overloads, resized
from kernellang.frontends.terms import NoRule, Term, stack, unstack


@dataclass(frozen=True)
class Complex:
    real: Any
    imag: Any


COMPLEX_RULES: dict[Any, Callable[..., Any]] = {}
"""For calls with a complex operand or result. The `dtype` of such a call is that of a part."""


def _rule(names: str, function: Callable[..., Any]) -> None:
    COMPLEX_RULES.update(dict.fromkeys(overloads(names), function))


def _parts(call: AtenCall, x: Any) -> Complex:
    if isinstance(x, Complex):
        return x
    if isinstance(x, Term):
        return Complex(call.term(x), call.term(0).broadcast(x.shape))
    return Complex(call.term(x.real), call.term(x.imag))


def _by_part(op: Any, data: Sequence[int]) -> Callable[..., Any]:
    """An operator that is linear in the arguments at the places `data` treats both parts alike."""

    def apply(call: AtenCall, *args: Any, **kwargs: Any) -> Any:
        if any(isinstance(each, complex) for each in (*kwargs.values(), *args[max(data) + 1 :])):
            raise NoRule("with a complex option")
        pairs = {place: tree_map(lambda each: _parts(call, each), args[place]) for place in data}

        def part(name: str) -> Any:
            chosen = tree_map(lambda pair: getattr(pair, name), pairs)
            return RULES[op](call, *(chosen.get(place, each) for place, each in enumerate(args)), **kwargs)

        return tree_map(Complex, part("real"), part("imag"))

    return apply


def _product(op: Any) -> Callable[..., Complex]:
    def apply(call: AtenCall, left: Any, right: Any) -> Complex:
        def times(x: Term, y: Term) -> Any:
            return RULES[op](call, x, y)

        x, y = _parts(call, left), _parts(call, right)
        if not isinstance(right, Complex | complex):
            return Complex(times(x.real, y.real), times(x.imag, y.real))
        return Complex(times(x.real, y.real) - times(x.imag, y.imag), times(x.real, y.imag) + times(x.imag, y.real))

    return apply


def _quotient(call: AtenCall, left: Any, right: Any) -> Complex:
    x, y = _parts(call, left), _parts(call, right)
    size = hypotenuse(y.real, y.imag)
    cos, sin = y.real / size, y.imag / size
    return Complex((x.real * cos + x.imag * sin) / size, (x.imag * cos - x.real * sin) / size)


def _polar(call: AtenCall, size: Term, angle: Term) -> Complex:
    return Complex(size * angle.map("Cos"), size * angle.map("Sin"))


def _converted(call: AtenCall, x: Any, *, dtype: Any) -> Any:
    x = _parts(call, x) if isinstance(x, Term) else x
    if dtype is None or dtype.is_complex:
        return x
    return x.real.cast(bool) + x.imag.cast(bool) if call.dtype == bool else x.real


def _transform(
    call: AtenCall, x: Term, axis: int, size: int, normalization: int, inverse: bool, onesided: bool
) -> Term:
    """Of terms with their parts along a last axis. torch divides by a power of `size`, and ONNX's inverse by `size`."""
    count = size // 2 + 1 if onesided and not inverse else size
    shape = (*resized(x.shape[:-1], axis, count), 1 if onesided and inverse else 2)
    operands = call.term(size, np.int64), call.term(axis, np.int64)
    result = x.op("DFT", *operands, shape=shape, inverse=+inverse, onesided=+onesided)
    return result * size ** (inverse - normalization / 2) if normalization != 2 * inverse else result


def _transforms(call: AtenCall, x: Term, axes: Sequence[int], normalization: int, inverse: bool) -> Term:
    for axis in axes:
        x = _transform(call, x, axis, x.shape[axis], normalization, inverse, False)
    return x


def _packed(call: AtenCall, x: Complex) -> Term:
    return stack([x.real, x.imag], x.real.ndim)


def _unpacked(call: AtenCall, x: Term) -> Complex:
    return Complex(*unstack(x, x.ndim - 1))


def _from_real(call: AtenCall, x: Term, dims: Sequence[int], normalization: int, onesided: bool) -> Complex:
    half = _transform(call, x.reshape((*x.shape, 1)), dims[-1], x.shape[dims[-1]], normalization, False, onesided)
    return _unpacked(call, _transforms(call, half, dims[:-1], normalization, False))


def _to_real(call: AtenCall, x: Complex, dims: Sequence[int], normalization: int, size: int) -> Term:
    half = _transforms(call, _packed(call, x), dims[:-1], normalization, True)
    return _transform(call, half, dims[-1], size, normalization, True, True).reshape(call.shape)


def _to_complex(call: AtenCall, x: Complex, dims: Sequence[int], normalization: int, forward: bool) -> Complex:
    return _unpacked(call, _transforms(call, _packed(call, x), dims, normalization, not forward))


_UNARY = """alias detach clone lift_fresh lift_fresh_copy expand view _unsafe_view unsqueeze squeeze squeeze.dim
    squeeze.dims permute t transpose.int unbind.int split_with_sizes flip slice.Tensor select.int cat repeat unfold
    diagonal triu tril index.Tensor index_select gather neg sum sum.dim_IntList mean mean.dim cumsum"""
_BINARY = "add.Tensor add.Scalar sub.Tensor sub.Scalar rsub.Tensor rsub.Scalar slice_scatter select_scatter"
for _names, _data in (
    (_UNARY, [0]),
    (_BINARY, [0, 1]),
    ("where.self", [1, 2]),
    ("constant_pad_nd masked_fill.Scalar index_put", [0, 2]),
    ("full full_like fill.Scalar", [1]),
    ("scalar_tensor", [0]),
):
    COMPLEX_RULES |= {op: _by_part(op, _data) for op in overloads(_names)}
COMPLEX_RULES |= {op: _product(op) for op in overloads("mul.Tensor mul.Scalar mm bmm mv dot")}
_rule("div.Tensor div.Scalar", _quotient)
_rule("view_as_real", _packed)
_rule("view_as_complex", _unpacked)
_rule("complex", lambda call, real, imag: Complex(real, imag))
_rule("polar", _polar)
_rule("exp", lambda call, x: _polar(call, x.real.map("Exp"), x.imag))
_rule("abs", lambda call, x: hypotenuse(x.real, x.imag))
_rule("angle", lambda call, x: JAX_RULES["atan2"](x.imag, x.real))
_rule("_conj _conj_physical conj_physical", lambda call, x: Complex(x.real, -x.imag))
_rule("_to_copy", _converted)
_rule("copy", lambda call, old, new, non_blocking: _converted(call, new, dtype=call.samples[0].dtype))
_rule("_fft_r2c", _from_real)
_rule("_fft_c2r", _to_real)
_rule("_fft_c2c", _to_complex)
