"""Triangular systems, Cholesky's factor and Gaussian elimination, unrolled over the rows."""

from __future__ import annotations

import math
from typing import Any

import torch

from kernellang.frontends.pytorch.decompositions.table import decomposition, require

_MOST_ROWS = 64


def _is_small(matrix: Any) -> bool:
    return bool(matrix.dtype == torch.float32 and 0 < matrix.shape[-1] <= _MOST_ROWS)


def _checked(result: Any, failures: Any) -> Any:
    """torch's own check cannot be traced. Without it, torch can still compute from constants of any size."""
    require(failures == 0, "a matrix cannot be factorised")
    return result


def _substitute(triangle: Any, sides: Any, upper: bool, has_unit_diagonal: bool = False) -> Any:
    if upper:
        return _substitute(triangle.flip(-1, -2), sides.flip(-2), False, has_unit_diagonal).flip(-2)
    rows, sides = [], sides.expand(*torch.broadcast_shapes(triangle.shape[:-2], sides.shape[:-2]), -1, -1)
    for step in range(triangle.shape[-1]):
        column = triangle[..., step:, step, None]
        rows.append(sides[..., :1, :] if has_unit_diagonal else sides[..., :1, :] / column[..., :1, :])
        sides = sides[..., 1:, :] - column[..., 1:, :] * rows[-1]
    return torch.cat(rows, -2)


@decomposition("linalg_solve_triangular")
def _solve_triangular(a: Any, b: Any, *, upper: bool, left: bool = True, unitriangular: bool = False) -> Any:
    if not _is_small(a):
        return NotImplemented
    return _substitute(a, b, upper, unitriangular) if left else _substitute(a.mT, b.mT, not upper, unitriangular).mT


@decomposition("cholesky_solve")
def _cholesky_solve(b: Any, factor: Any, upper: bool = False) -> Any:
    lower = factor.mT if upper else factor
    return _substitute(lower.mT, _substitute(lower, b, False), True) if _is_small(factor) else NotImplemented


decomposition("cholesky_inverse")(
    lambda factor, upper=False: _cholesky_solve(torch.eye(factor.shape[-1]), factor, upper)
)


@decomposition("linalg_cholesky")
def _cholesky(a: Any, *, upper: bool = False) -> Any:
    if not _is_small(a):
        return _checked(*torch.linalg.cholesky_ex(a, upper=upper))
    rest, columns = a.mT if upper else a, []
    for step in range(a.shape[-1]):
        root = rest[..., :1, :1].sqrt()
        below = rest[..., 1:, :1] / root
        columns.append(torch.nn.functional.pad(torch.cat([root, below], -2), (0, 0, step, 0)))
        rest = rest[..., 1:, 1:] - below * below.mT
    lower = torch.cat(columns, -1)
    require(lower.diagonal(0, -2, -1) > 0, "a matrix is not positive definite")
    return lower.mT if upper else lower


def _eliminate(rest: Any) -> tuple[Any, Any]:
    """The row echelon form by partial pivoting, and the sign of its permutation."""
    rows, sign = [], rest.new_ones(*rest.shape[:-2], 1, 1)
    for step in range(rest.shape[-2]):
        is_pivot = rest[..., :1].abs().argmax(-2, keepdim=True) == torch.arange(rest.shape[-2])[:, None]
        row = torch.where(is_pivot, rest, 0).sum(-2, keepdim=True)
        others, pivot = torch.where(is_pivot, rest[..., :1, :], rest)[..., 1:, :], row[..., :1]
        rows.append(torch.nn.functional.pad(row, (step, 0)))
        sign = torch.where(is_pivot[..., :1, :], sign, -sign)
        rest = others[..., 1:] - others[..., :1] / torch.where(pivot == 0, 1, pivot) * row[..., 1:]
    return torch.cat(rows, -2), sign[..., 0, 0]


def _solve_matrices(a: Any, b: Any) -> Any:
    batch, size = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-1]
    echelon, _ = _eliminate(torch.cat([a.expand(*batch, -1, -1), b.expand(*batch, -1, -1)], -1))
    require(echelon.diagonal(0, -2, -1) != 0, "a matrix is singular")
    return _substitute(echelon[..., :size], echelon[..., size:], True)


@decomposition("linalg_solve")
def _solve(a: Any, b: Any, *, left: bool = True) -> Any:
    if not _is_small(a):
        return _checked(*torch.linalg.solve_ex(a, b, left=left))
    if b.ndim == 1 or b.shape == a.shape[:-1]:
        return _solve_matrices(a, b[..., None])[..., 0]
    return _solve_matrices(a, b) if left else _solve_matrices(a.mT, b.mT).mT


@decomposition("linalg_inv inverse")
def _inverse(a: Any) -> Any:
    return _solve_matrices(a, torch.eye(a.shape[-1])) if _is_small(a) else _checked(*torch.linalg.inv_ex(a))


@decomposition("linalg_slogdet slogdet")
def _signed_log_determinant(a: Any) -> Any:
    if not _is_small(a):
        return NotImplemented
    echelon, sign = _eliminate(a)
    pivots = echelon.diagonal(0, -2, -1)
    return sign * pivots.sign().prod(-1), pivots.abs().log().sum(-1)


@decomposition("logdet")
def _log_determinant(a: Any) -> Any:
    if not _is_small(a):
        return NotImplemented
    sign, size = _signed_log_determinant(a)
    return torch.where(sign < 0, math.nan, size)
