"""Primitives whose derivatives ignore what has no influence.

Kernels compute on padding that is NaN and never stored. Its cotangent is 0, and JAX's own rules would multiply that
by NaN and spread the result. The derivatives here are made of *absorbing* products, in which 0 times anything is 0.
Those are bilinear, so the same holds at every order.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir


def define(name: str, function: Callable[..., Any], result: Callable[..., Any], many: bool = False) -> Primitive:
    """A primitive that computes `function`. `result` gives its abstract value."""
    primitive = Primitive(name)
    primitive.multiple_results = many
    primitive.def_impl(function)
    primitive.def_abstract_eval(result)
    mlir.register_lowering(primitive, mlir.lower_fun(function, multiple_results=many))
    return primitive


def batch_in_front(operands: Sequence[Array], axes: Sequence[int | None]) -> list[Array]:
    size = next(operand.shape[axis] for operand, axis in zip(operands, axes, strict=True) if axis is not None)
    return [batching.bdim_at_front(operand, axis, size) for operand, axis in zip(operands, axes, strict=True)]


def define_elementwise(name: str, function: Callable[..., Array]) -> Primitive:
    """Its operands have one rank and type, and axes of size 1 broadcast."""

    def result(*operands: Any, **params: Any) -> Any:
        return jax.core.ShapedArray(np.broadcast_shapes(*(each.shape for each in operands)), operands[0].dtype)

    def batch(operands: Sequence[Array], axes: Sequence[int | None], **params: Any) -> tuple[Array, int]:
        moved = (batching.bdim_at_front(operand, axis, 1) for operand, axis in zip(operands, axes, strict=True))
        return primitive.bind(*moved, **params), 0

    primitive = define(name, function, result)
    batching.primitive_batchers[primitive] = batch
    return primitive


def spread(array: Array, shape: tuple[int, ...]) -> Array:
    """Broadcasts the axes of size 1."""
    return array if array.shape == shape else lax.broadcast_in_dim(array, shape, tuple(range(array.ndim)))


def sealed(value: Array) -> Array:
    """The same value, which XLA can no longer merge with what uses it.

    It would fuse a product into a sum, or cancel `log` against `exp`, but only where the two happen to lie in one loop.
    """
    return lax.select(lax.ne(value, value), lax.full_like(value, np.nan), value)


def _keep_value(value: Array, carrier: Array, *, once: bool) -> Array:
    return value


def _follow_jvp(primals: Sequence[Array], tangents: Sequence[Any], *, once: bool) -> tuple[Array, Any]:
    return primals[0] if once else _follow_p.bind(*primals, once=once), tangents[1]


def _follow_batch(operands: Sequence[Array], axes: Sequence[int | None], *, once: bool) -> tuple[Array, int]:
    return _follow_p.bind(*batch_in_front(operands, axes), once=once), 0


_follow_p = define("with_tangent_of", _keep_value, lambda value, carrier, once: value)
ad.primitive_jvps[_follow_p] = _follow_jvp
batching.primitive_batchers[_follow_p] = _follow_batch


def with_tangent_of(value: Array, carrier: Array, once: bool = False) -> Array:
    """`value`, with the derivatives of `carrier`, which has the same shape and type.

    With `once`, only the first derivative is the carrier's, so the two must be the same function of the arguments.
    """
    return _follow_p.bind(value, carrier, once=once)  # type: ignore[no-any-return]


def _multiply(left: Array, right: Array, *, absorbing: bool) -> Array:
    product = lax.mul(left, right)
    if not absorbing:
        return sealed(product)
    zero = np.float32(0)
    return lax.select(lax.eq(left, zero) | lax.eq(right, zero), lax.full_like(product, 0), product)


def multiply(left: Array, right: Array, absorbing: bool = False) -> Array:
    return _multiply_p.bind(left, right, absorbing=absorbing)  # type: ignore[no-any-return]


def _multiply_transpose(cotangent: Any, left: Any, right: Any, *, absorbing: bool) -> list[Array | None]:
    if type(cotangent) is ad.Zero:
        return [None, None]
    on_left = ad.is_undefined_primal(left)
    shape = (left if on_left else right).aval.shape
    product = multiply(cotangent, right if on_left else left, True)
    summed = product.sum([axis for axis, size in enumerate(shape) if size != product.shape[axis]], keepdims=True)
    return [summed, None] if on_left else [None, summed]


_multiply_p = define_elementwise("multiply", _multiply)
ad.defjvp(
    _multiply_p,
    lambda tangent, left, right, absorbing: multiply(tangent, right, True),
    lambda tangent, left, right, absorbing: multiply(left, tangent, True),
)
ad.primitive_transposes[_multiply_p] = _multiply_transpose


def _matmul(left: Array, right: Array, *, over: tuple[int, int], absorbing: bool) -> Array:
    batch = tuple(range(left.ndim - 2))
    numbers = (((len(batch) + over[0],), (len(batch) + over[1],)), (batch, batch))
    dot = functools.partial(lax.dot_general, dimension_numbers=numbers, precision=lax.Precision.HIGHEST)
    product = dot(left, right)
    if not absorbing:
        return product

    def without_absorbed_terms() -> Array:
        finite = [jnp.where(jnp.isfinite(each), each, np.float32(0)) for each in (left, right)]
        # Terms with no zero in them, less those that are finite too, leave the ones that really spoil a sum.
        terms = dot(*[(each != 0).astype(np.float32) for each in (left, right)])
        spoiled = terms != dot(*[(each != 0).astype(np.float32) for each in finite])
        return jnp.where(spoiled, product, dot(*finite))

    return lax.cond(jnp.isnan(product.sum()), without_absorbed_terms, lambda: product)  # type: ignore[no-any-return]


def matmul(left: Array, right: Array, over: tuple[int, int], absorbing: bool = False) -> Array:
    """Sums over one of the last two axes of each, `over[0]` and `over[1]`. Any axes before those are a batch."""
    return _matmul_p.bind(left, right, over=over, absorbing=absorbing)  # type: ignore[no-any-return]


def _matmul_result(left: Any, right: Any, *, over: tuple[int, int], absorbing: bool) -> Any:
    return jax.core.ShapedArray((*left.shape[:-2], left.shape[-1 - over[0]], right.shape[-1 - over[1]]), left.dtype)


def _matmul_transpose(cotangent: Any, left: Any, right: Any, *, over: tuple[int, int], absorbing: bool) -> list[Any]:
    if type(cotangent) is ad.Zero:
        return [None, None]
    left_kept, right_kept = 1 - over[0], 1 - over[1]
    if ad.is_undefined_primal(left):
        if left_kept:
            return [matmul(right, cotangent, (right_kept, 1), True), None]
        return [matmul(cotangent, right, (1, right_kept), True), None]
    if right_kept:
        return [None, matmul(left, cotangent, (left_kept, 0), True)]
    return [None, matmul(cotangent, left, (0, left_kept), True)]


def _matmul_batch(operands: Sequence[Array], axes: Sequence[int | None], **params: Any) -> tuple[Array, int]:
    return _matmul_p.bind(*batch_in_front(operands, axes), **params), 0


_matmul_p = define("matmul", _matmul, _matmul_result)
ad.defjvp(
    _matmul_p,
    lambda tangent, left, right, over, absorbing: matmul(tangent, right, over, True),
    lambda tangent, left, right, over, absorbing: matmul(left, tangent, over, True),
)
ad.primitive_transposes[_matmul_p] = _matmul_transpose
batching.primitive_batchers[_matmul_p] = _matmul_batch
