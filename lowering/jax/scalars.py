"""The IR's scalar functions in JAX. Operands have one rank, and axes of size 1 broadcast."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.interpreters import ad

from kernellang.ir.dtypes import DType, float32
from kernellang.ir.scalars import Expr
from lowering.jax.derivatives import define_elementwise, multiply, sealed, spread
from lowering.jax.formats import as_type

Function = Callable[..., Array]


def _slope(function: Function, position: int = 0) -> Function:
    """The partial derivative of an elementwise function whose operands have one shape."""

    def slope(*operands: Array) -> Array:
        def along(operand: Array) -> Array:
            return function(*operands[:position], operand, *operands[position + 1 :])

        return jax.jvp(along, (operands[position],), (jnp.ones_like(operands[position]),))[1]  # type: ignore[no-any-return]

    return slope


def _divide(top: Array, bottom: Array) -> Array:
    # XLA would multiply by the reciprocal of a divisor that is broadcast, which rounds twice and can overflow.
    return lax.div(top, lax.select(lax.ne(top, top), top, bottom))


def _gelu(value: Array) -> Array:
    return jax.nn.gelu(value, approximate=False)


def _gelu_by_sigmoid(value: Array) -> Array:
    return value * jax.nn.sigmoid(np.float32(1.702) * value)


# Their derivatives are JAX's, applied by an absorbing product.
_CURVED: dict[str, Function] = {
    "divide": _divide,
    "power": lax.pow,
    "fmod": lax.rem,
    "mod": jnp.mod,
    "maximum": lax.max,
    "minimum": lax.min,
    "abs": jnp.abs,
    "square": lax.square,
    "reciprocal": lax.reciprocal,
    "sqrt": lax.sqrt,
    "rsqrt": lax.rsqrt,
    "exp": lax.exp,
    "log": lax.log,
    "log1p": lax.log1p,
    "sin": lax.sin,
    "cos": lax.cos,
    "tan": lax.tan,
    "arctan": lax.atan,
    "tanh": lax.tanh,
    "erf": lax.erf,
    "erf_dx": _slope(lax.erf),
    "relu": jax.nn.relu,
    "prelu": jax.nn.leaky_relu,
    "sigmoid": jax.nn.sigmoid,
    "silu": jax.nn.silu,
    "silu_dx": _slope(jax.nn.silu),
    "softplus": jax.nn.softplus,
    "mish": jax.nn.mish,
    "gelu": _gelu,
    "gelu_dx": _slope(_gelu),
    "gelu_apprx_tanh": functools.partial(jax.nn.gelu, approximate=True),
    "gelu_apprx_sigmoid": _gelu_by_sigmoid,
    "gelu_apprx_sigmoid_dx": _slope(_gelu_by_sigmoid),
}


def _curve(*operands: Array, name: str, slopes: tuple[int, ...]) -> Array:
    """The function of that name, differentiated along each operand in `slopes`."""
    shape = np.broadcast_shapes(*(operand.shape for operand in operands))
    function = functools.reduce(_slope, slopes, _CURVED[name])
    return sealed(function(*(spread(operand, shape) for operand in operands)))


def _curve_jvp(primals: Sequence[Array], tangents: Sequence[Any], *, name: str, slopes: tuple[int, ...]) -> Any:
    value = _curve_p.bind(*primals, name=name, slopes=slopes)
    terms = []
    for position, tangent in enumerate(tangents):
        if type(tangent) is not ad.Zero:
            # exp is its own slope, so reverse mode has one tile fewer to keep.
            slope = value if name == "exp" else _curve_p.bind(*primals, name=name, slopes=(*slopes, position))
            terms.append(multiply(tangent, slope, absorbing=True))
    return value, functools.reduce(operator.add, terms)


_curve_p = define_elementwise("scalar_function", _curve)
ad.primitive_jvps[_curve_p] = _curve_jvp


def _shift(function: Function) -> Function:
    return lambda value, places: as_type(function(as_type(value, np.uint32), as_type(places, np.uint32)), value.dtype)


def _where(condition: Array, chosen: Array, other: Array) -> Array:
    return jnp.where(condition != 0, chosen, other)


_TESTS: dict[str, Function] = {
    "equal": lax.eq,
    "not_equal": lax.ne,
    "less": lax.lt,
    "less_equal": lax.le,
    "greater": lax.gt,
    "greater_equal": lax.ge,
    "logical_and": jnp.logical_and,
    "logical_or": jnp.logical_or,
    "logical_xor": jnp.logical_xor,
    "logical_not": jnp.logical_not,
}

# Their derivatives only add, select or vanish, or they work on integers.
_STRAIGHT: dict[str, Function] = {
    "add": lax.add,
    "subtract": lax.sub,
    "multiply": lax.mul,
    "maximum": lax.max,
    "minimum": lax.min,
    "abs_max": lambda left, right: jnp.where(jnp.abs(left) > jnp.abs(right), left, right),
    "abs_min": lambda left, right: jnp.where(jnp.abs(left) < jnp.abs(right), left, right),
    "bitwise_and": lax.bitwise_and,
    "bitwise_or": lax.bitwise_or,
    "bitwise_xor": lax.bitwise_xor,
    "invert": lax.bitwise_not,
    "left_shift": _shift(lax.shift_left),
    "right_shift": _shift(lax.shift_right_logical),
    "where": _where,
    "negative": lax.neg,
    "sign": lax.sign,
    "floor": lax.floor,
    "ceil": lax.ceil,
    "trunc": jnp.trunc,
}


def apply(name: str, *operands: Array) -> Array:
    """One function, in the operands' type."""
    dtype = operands[0].dtype
    if name in _TESTS:
        return lax.convert_element_type(_TESTS[name](*operands), dtype)
    if dtype == np.float32 and name == "multiply":
        return multiply(operands[0], operands[1])
    if dtype == np.float32 and name in _CURVED:
        return _curve_p.bind(*operands, name=name, slopes=())  # type: ignore[no-any-return]
    return _STRAIGHT[name](*operands)


def numbers(values: Sequence[float | int], compute: DType) -> np.ndarray[Any, Any]:
    """Python numbers as values of the type `compute`."""
    if compute is not float32:
        return np.array([int(value) & 0xFFFFFFFF for value in values], np.uint32).view(compute.numpy)
    with np.errstate(over="ignore"):
        return np.array(values, np.float64).astype(np.float32)


def evaluate(expr: Expr, operands: Sequence[Array], compute: DType, rank: int) -> Array:
    if isinstance(expr, int):
        return operands[expr]
    if expr[0] == "const":
        return lax.full((1,) * rank, numbers([expr[1]], compute)[0])
    return apply(expr[0], *(evaluate(argument, operands, compute, rank) for argument in expr[1:]))
