"""The instructions of the vector, scalar and gpsimd engines. Each returns its result, where today's takes `dst`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from kernellang import isa as nisa
from kernellang import language as nl
from kernellang.ir import dtypes
from kernellang.ir.memory import PSUM, Shape, row_major
from kernellang.isa.operators import BITWISE
from kernellang.older.assignment import pair
from kernellang.older.boxes import aligned
from kernellang.older.elementwise import binary_call, broadcast, current_operator, operator_name, tile_or_number
from kernellang.older.emission import OlderCall, Use, by_rows, converted, in_sbuf, into_sbuf, row_length
from kernellang.older.indices import GridIndex, GridMask, truth
from kernellang.older.number_types import element_type, fp32, is_number, promoted
from kernellang.older.placement import NO_BIAS
from kernellang.older.tensor import OlderTensor, as_tile
from kernellang.tensor.tensor import NkiTensor
from kernellang.tracing.builder import fail

_ANY_ENGINE, _IDLE = nisa.engine.unknown, nisa.reduce_cmd.idle


def _column(name: str, role: str, value: Any, data: OlderTensor, is_written: bool = False) -> Any:
    """None, a number, or a tile with one element for each partition of `data`."""
    if value is None or (is_number(value) and not is_written):
        return value.item() if isinstance(value, np.generic | np.ndarray) else value
    tile = as_tile(value, role).without_repeats()
    if row_length(tile) != 1 or tile.shape[0] != data.shape[0]:
        message = f"{name}: {role} has shape {tile.shape}, and must be ({data.shape[0]}, 1)"
        fail("illegal-operand", message, "it is a number or a column; .broadcast_to repeats one element")
    return by_rows(tile.rearranged(range(tile.ndim), (tile.shape[0], 1)), is_written)


def _in_float32(view: Any) -> Any:
    return converted(view, dtypes.float32)


def _apart(first: NkiTensor, second: Any) -> Any:
    """The second of two operands, which cannot both be in PSUM."""
    return in_sbuf(second) if first.buffer is PSUM else second


def _same_partitions(name: str, *tiles: Any) -> None:
    counts = [tile.shape[0] for tile in tiles if type(tile) is OlderTensor]
    if len(set(counts)) > 1:
        message = f"{name}: the operands have {' and '.join(map(str, counts))} partitions"
        fail("illegal-operand", message, "nisa does not broadcast partitions: call .broadcast_to first")


def _by_rows_into(call: OlderCall, *free: int) -> OlderCall:
    """Gives the call a result of those free sizes, which depends on the whole of each row."""
    call.result = (call.shape[0], *free), (0, *[None] * len(free))
    return call


def _with_accumulators(call: OlderCall, command: nisa.reduce_cmd, reduce_res: Any) -> OlderCall:
    if command is not _IDLE or reduce_res is not None:
        call.whole_axes = tuple(range(1, len(call.shape)))
        call.shares_sums = command is not nisa.reduce_cmd.reset_reduce or reduce_res is None
    return call


def activation(
    op: Any,
    data: Any,
    *,
    bias: Any = None,
    scale: Any = 1.0,
    reduce_op: Any = None,
    reduce_res: Any = None,
    reduce_cmd: nisa.reduce_cmd = _IDLE,
    mask: Any = None,
    dtype: Any = None,
    **kwargs: Any,
) -> OlderTensor:
    """`op(data * scale + bias)`. `reduce_cmd` sums its rows into the accumulators, and `reduce_res` reads them."""
    name, tile = "nisa.activation", as_tile(data, "data")
    function, reducer = current_operator(op), current_operator(reduce_op, "reduce_op")

    def run(dst: NkiTensor, view: NkiTensor, bias: Any, scale: Any, sums: Any) -> None:
        if is_number(bias) and nisa.get_nc_version() < nisa.nc_version.gen3:  # it then has to be a column
            bias = nl.full((view.shape[0], 1), bias, dtypes.float32)
        nisa.activation(dst, function, view, bias, scale, reducer, sums, reduce_cmd)

    columns = _column(name, "bias", bias, tile), _column(name, "scale", scale, tile)
    call = OlderCall(name, tile.shape, mask, run, tile, *columns, _column(name, "reduce_res", reduce_res, tile, True))
    if bias is None and function is not nl.copy:
        call.instance.unplaced.setdefault(NO_BIAS, call.site)
    return _with_accumulators(call, reduce_cmd, reduce_res).value(tile.element, dtype)


def activation_reduce(
    op: Any,
    data: Any,
    *,
    reduce_op: Any,
    reduce_res: Any,
    bias: Any = None,
    scale: Any = 1.0,
    mask: Any = None,
    dtype: Any = None,
    **kwargs: Any,
) -> OlderTensor:
    """`activation`, with the sum of each row of the result in `reduce_res`."""
    sums = {"reduce_op": reduce_op, "reduce_res": reduce_res, "reduce_cmd": nisa.reduce_cmd.reset_reduce}
    return activation(op, data, bias=bias, scale=scale, mask=mask, dtype=dtype, **sums)


def tensor_tensor(
    data1: Any,
    data2: Any,
    op: Any,
    *,
    dtype: Any = None,
    mask: Any = None,
    engine: nisa.engine = _ANY_ENGINE,
    **kwargs: Any,
) -> OlderTensor:
    """`data1 op data2`. Free dimensions broadcast, and the types promote."""
    name = "nisa.tensor_tensor"
    _, (left, right) = _tiles(name, data1=as_tile(data1, "data1"), data2=as_tile(data2, "data2"))
    call, promoted_type = binary_call(name, operator_name(op), left, right, mask, engine)
    return call.value(promoted_type, dtype)


def tensor_scalar(
    data: Any,
    op0: Any,
    operand0: Any,
    reverse0: bool = False,
    op1: Any = None,
    operand1: Any = None,
    reverse1: bool = False,
    *,
    dtype: Any = None,
    mask: Any = None,
    engine: nisa.engine = _ANY_ENGINE,
    **kwargs: Any,
) -> OlderTensor:
    """`(data op0 operand0) op1 operand1`. An operand is a number or a column; `reverseN` swaps its sides."""
    name, tile = "nisa.tensor_scalar", as_tile(data, "data")
    first, second = current_operator(op0, "op0"), current_operator(op1, "op1")
    functions = {each.operator for each in (first, second) if each is not None}
    is_on_gpsimd = engine is nisa.engine.gpsimd or bool(functions & {"power", "rsqrt"})

    def run(dst: NkiTensor, view: NkiTensor, *operands: Any) -> None:
        one, other = operands if functions & BITWISE.keys() else map(_in_float32, operands)
        nisa.tensor_scalar(
            dst, in_sbuf(view) if is_on_gpsimd else view, first, one, reverse0, second, other, reverse1, engine
        )

    operands = _column(name, "operand0", operand0, tile), _column(name, "operand1", operand1, tile)
    call = OlderCall(name, tile.shape, mask, run, tile, *operands)
    return (into_sbuf(call) if is_on_gpsimd else call).value(tile.element, dtype)


def tensor_scalar_reduce(
    *,
    data: Any,
    op0: Any,
    operand0: Any,
    reduce_op: Any,
    reduce_res: Any,
    reverse0: bool = False,
    dtype: Any = None,
    mask: Any = None,
    **kwargs: Any,
) -> OlderTensor:
    """`data op0 operand0`, with each row of that folded into `reduce_res`."""
    name, tile = "nisa.tensor_scalar_reduce", as_tile(data, "data")
    function, reducer = current_operator(op0, "op0"), current_operator(reduce_op, "reduce_op")

    def run(dst: NkiTensor, view: NkiTensor, operand: Any, sums: NkiTensor) -> None:
        nisa.tensor_scalar_reduce(dst, view, function, _in_float32(operand), reducer, sums, reverse0)

    columns = _column(name, "operand0", operand0, tile), _column(name, "reduce_res", reduce_res, tile, True)
    call = OlderCall(name, tile.shape, mask, run, tile, *columns)
    call.whole_axes = tuple(range(1, tile.ndim))
    return call.value(tile.element, dtype)


def _tiles(name: str, **values: Any) -> tuple[Shape, list[Any]]:
    """The operands under one shape. Rows of equal length pair up even where their shapes do not broadcast."""
    first, *others = (tile_or_number(value, role) for role, value in values.items())
    _same_partitions(name, first, *others)
    for number, tile in enumerate(others):
        is_alike = type(tile) is OlderTensor and (tile.size, tile.ndim) == (first.size, first.ndim)
        if is_alike and 1 not in tile.shape[1:] and (fitted := tile.fitted(first.shape)) is not None:
            others[number] = fitted
    return broadcast(name, [first, *others])


def scalar_tensor_tensor(
    *,
    data: Any,
    op0: Any,
    operand0: Any,
    op1: Any,
    operand1: Any,
    reverse0: bool = False,
    reverse1: bool = False,
    dtype: Any = None,
    mask: Any = None,
    **kwargs: Any,
) -> OlderTensor:
    """`(data op0 operand0) op1 operand1`, where `operand0` is a number or a column and `operand1` a tile."""
    name = "nisa.scalar_tensor_tensor"
    shape, (tile, other) = _tiles(name, data=as_tile(data, "data"), operand1=as_tile(operand1, "operand1"))
    first, second = current_operator(op0, "op0"), current_operator(op1, "op1")

    def run(dst: NkiTensor, view: NkiTensor, column: Any, last: NkiTensor) -> None:
        nisa.scalar_tensor_tensor(dst, view, first, column, second, _apart(view, last), reverse0, reverse1)

    call = OlderCall(name, shape, mask, run, tile, _column(name, "operand0", operand0, tile), other)
    return call.value(promoted(tile.element, other.element), dtype)


def tensor_tensor_scan(
    data0: Any,
    data1: Any,
    initial: Any,
    op0: Any,
    op1: Any,
    reverse0: bool = False,
    reverse1: bool = False,
    *,
    dtype: Any = None,
    mask: Any = None,
    **kwargs: Any,
) -> OlderTensor:
    """Along each row, `s = (data0[i] op0 s) op1 data1[i]` from `s = initial`. The result has each `s`."""
    name = "nisa.tensor_tensor_scan"
    shape, (one, other) = _tiles(name, data0=as_tile(data0, "data0"), data1=as_tile(data1, "data1"))
    first, second = current_operator(op0, "op0"), current_operator(op1, "op1")

    def run(dst: NkiTensor, left: NkiTensor, right: NkiTensor, start: Any) -> None:
        nisa.tensor_tensor_scan(dst, left, _apart(left, right), start, first, second, reverse0, reverse1)

    call = OlderCall(name, shape, mask, run, one, other, _column(name, "initial", initial, one))
    call.whole_axes = tuple(range(1, len(shape)))
    return call.value(promoted(one.element, other.element), dtype)


def _simple(name: str, run: Callable[..., Any], data: Any, mask: Any, *more: Any) -> tuple[OlderCall, dtypes.DType]:
    tile = as_tile(data, "data")
    return OlderCall(name, tile.shape, mask, run, tile, *more), tile.element


def reciprocal(data: Any, *, dtype: Any = None, mask: Any = None, **kwargs: Any) -> OlderTensor:
    """`1 / data`."""
    call, own = _simple("nisa.reciprocal", nisa.reciprocal, data, mask)
    return call.value(own, dtype)


def tensor_copy(
    src: Any, *, mask: Any = None, dtype: Any = None, engine: nisa.engine = _ANY_ENGINE, **kwargs: Any
) -> OlderTensor:
    """A copy of a tile in SBUF or PSUM."""
    call, own = _simple("nisa.tensor_copy", _copy, src, mask, engine)
    return (into_sbuf(call) if engine is nisa.engine.gpsimd else call).value(own, dtype)


def _copy(dst: NkiTensor, src: NkiTensor, engine: nisa.engine) -> None:
    if engine is nisa.engine.scalar and nisa.get_nc_version() < nisa.nc_version.gen3:
        nisa.activation(dst, nl.copy, src)
    else:
        nisa.tensor_copy(dst, src, engine)


def tensor_copy_dynamic_src(src: Any, **kwargs: Any) -> OlderTensor:
    """`tensor_copy` from a view that a tile of one element offsets."""
    return tensor_copy(src, **kwargs)


def tensor_copy_dynamic_dst(
    *, dst: Any, src: Any, mask: Any = None, engine: nisa.engine = _ANY_ENGINE, **kwargs: Any
) -> None:
    """`tensor_copy` to a view that a tile of one element offsets."""
    name = "nisa.tensor_copy_dynamic_dst"
    target, source, conditions = pair(name, as_tile(dst, "dst"), as_tile(src, "src"), mask, False)
    OlderCall(name, target.shape, conditions, _copy, source, engine).now(target)


def tensor_copy_predicated(
    *, src: Any, dst: Any, predicate: Any, reverse_pred: bool = False, mask: Any = None, **kwargs: Any
) -> None:
    """Writes `src`, a tile or a number, where the predicate is set, and leaves the rest of `dst`."""
    name = "nisa.tensor_copy_predicated"
    shape, (target, source, chosen) = _tiles(
        name, dst=as_tile(dst, "dst"), src=src, predicate=as_tile(predicate, "predicate")
    )

    def run(dst: NkiTensor, value: Any, chosen: NkiTensor) -> None:
        value, reverse = converted(value, dst.dtype), reverse_pred
        if type(value) is not NkiTensor:
            value = int(value) if dst.dtype.kind == "int" else float(value)
        elif reverse:
            chosen, reverse = nl.logical_not(chosen, dtypes.uint8), False
        nisa.tensor_copy_predicated(dst, value, _predicate(in_sbuf(chosen)), reverse)

    call = OlderCall(name, shape, mask, run, source, chosen)
    call.kind = "some elements"
    call.now(target)


def _predicate(view: NkiTensor) -> NkiTensor:
    return view.view(dtypes.uint8) if view.dtype is dtypes.bool_ else view


def dropout(data: Any, prob: Any, *, mask: Any = None, dtype: Any = None, **kwargs: Any) -> OlderTensor:
    """Zeroes each element with probability `prob`, a number or a column. The others are not rescaled."""
    call, own = _simple(
        "nisa.dropout", nisa.dropout, data, mask, _column("nisa.dropout", "prob", prob, as_tile(data, "data"))
    )
    call.is_random = True
    return call.value(own, dtype)


def bn_stats(data: Any, *, mask: Any = None, dtype: Any = None, **kwargs: Any) -> OlderTensor:
    """Six statistics of each row, for `bn_aggr`."""
    call, own = _simple("nisa.bn_stats", nisa.bn_stats, data, mask)
    return _by_rows_into(call, 6).value(own, dtype)


def bn_aggr(data: Any, *, mask: Any = None, dtype: Any = None, **kwargs: Any) -> OlderTensor:
    """The mean and the variance of each row, from the results of `bn_stats`."""
    call, own = _simple("nisa.bn_aggr", nisa.bn_aggr, data, mask)
    return _by_rows_into(call, 2).value(own, dtype)


def max8(*, src: Any, mask: Any = None, dtype: Any = None, **kwargs: Any) -> OlderTensor:
    """The eight largest values of each row, in descending order."""
    call, own = _simple("nisa.max8", nisa.max8, src, mask)
    return _by_rows_into(call, 8).value(own, dtype)


def nc_find_index8(*, data: Any, vals: Any, mask: Any = None, dtype: Any = None, **kwargs: Any) -> OlderTensor:
    """The first positions of eight values in each row."""
    call, _ = _simple("nisa.nc_find_index8", nisa.nc_find_index8, data, mask, by_rows(as_tile(vals, "vals")))
    return _by_rows_into(call, 8).value(dtypes.uint32, dtype)


def nc_match_replace8(
    *, data: Any, vals: Any, imm: float, dst_idx: Any = None, mask: Any = None, dtype: Any = None, **kwargs: Any
) -> OlderTensor:
    """`data` with one match of each of eight values replaced by `imm`. `dst_idx` gets their positions."""
    positions = None if dst_idx is None else by_rows(as_tile(dst_idx, "dst_idx"), True)
    call, own = _simple(
        "nisa.nc_match_replace8", nisa.nc_match_replace8, data, mask, by_rows(as_tile(vals, "vals")), imm, positions
    )
    call.whole_axes = tuple(range(1, len(call.shape)))
    return call.value(own, dtype)


def sequence_bounds(*, segment_ids: Any, dtype: Any = None, **kwargs: Any) -> OlderTensor:
    """For each of n ids, where its run of equal ids starts and ends, as (1, 2, n)."""
    call, own = _simple("nisa.sequence_bounds", nisa.sequence_bounds, segment_ids, None)
    return into_sbuf(_by_rows_into(call, 2, row_length(as_tile(segment_ids, "segment_ids")))).value(own, dtype)


def local_gather(
    src_buffer: Any,
    index: Any,
    num_elem_per_idx: int = 1,
    num_valid_indices: int | None = None,
    *,
    mask: Any = None,
    **kwargs: Any,
) -> OlderTensor:
    """Gathers runs along the rows. Each 16 partitions share one list of offsets: their rows of `index`, by column."""
    indices = as_tile(index, "index")
    count = num_valid_indices or row_length(indices) * 16
    call, own = _simple(
        "nisa.local_gather", nisa.local_gather, src_buffer, mask, by_rows(indices), num_elem_per_idx, num_valid_indices
    )
    free = (count,) if count % 16 else (count // 16, 16)
    return into_sbuf(_by_rows_into(call, *free, num_elem_per_idx)).value(own)


def gather_flattened(data: Any, indices: Any, *, mask: Any = None, dtype: Any = None, **kwargs: Any) -> OlderTensor:
    """`result[p, i] = data[p, indices[p, i]]`, with the free dimensions of `data` flattened."""
    tile, positions = as_tile(data, "data"), as_tile(indices, "indices")
    _same_partitions("nl.gather_flattened", tile, positions)
    call = OlderCall(
        "nl.gather_flattened",
        positions.shape,
        mask,
        lambda dtype, rows, places: nl.gather_flattened(in_sbuf(rows), in_sbuf(places), dtype=dtype),
        by_rows(tile),
        positions,
    )
    call.makes_tile = True
    return call.value(tile.element, dtype)


def nc_stream_shuffle(src: Any, dst: Any, shuffle_mask: Sequence[int], *, mask: Any = None, **kwargs: Any) -> None:
    """Within each 32 partitions, partition i of `dst` takes partition `shuffle_mask[i]` of `src`."""
    source, target = as_tile(src, "src"), as_tile(dst, "dst")
    axes = (
        0 if source.shape[0] == target.shape[0] else None,
        *(range(1, source.ndim) if source.shape[1:] == target.shape[1:] else [None] * (source.ndim - 1)),
    )
    call = OlderCall(
        "nisa.nc_stream_shuffle", target.shape, mask, nisa.nc_stream_shuffle, Use(source, axes), list(shuffle_mask)
    )
    call.kind = "some elements"
    call.now(target)


def _pattern(name: str, index: GridIndex) -> dict[str, Any]:
    if index.table is not None:
        fail(
            "illegal-operand", f"{name} takes an affine expression", "give the quotient and the remainder an axis each"
        )
    pairs = [[step, size] for step, size in zip(index.steps[1:], index.shape[1:], strict=True) if size > 1]
    return {"pattern": pairs or [[0, 1]], "offset": index.start, "channel_multiplier": index.steps[0]}


def iota(expr: Any, dtype: Any, *, mask: Any = None, **kwargs: Any) -> OlderTensor:
    """A tile with the values of an index grid, or of an int."""
    if type(expr) is not GridIndex:
        if not is_number(expr) or not float(expr).is_integer():
            fail("illegal-operand", f"nisa.iota cannot take {expr!r}", "give an expression of nl.arange and ints")
        expr = GridIndex((1, 1), int(expr), (0, 0))
    index = expr if expr.ndim > 1 else expr[:, None]
    call = OlderCall(
        "nisa.iota", index.shape, mask, lambda dst, part: nisa.iota(dst, **_pattern("nisa.iota", part)), index
    )
    return into_sbuf(call).value(element_type(dtype), dtype)


def affine_select(
    pred: Any, on_true_tile: Any, on_false_value: Any, *, mask: Any = None, dtype: Any = None, **kwargs: Any
) -> OlderTensor:
    """`on_true_tile` where `pred`, one comparison of index grids, holds, and elsewhere the number `on_false_value`."""
    name, tile = "nisa.affine_select", as_tile(on_true_tile, "on_true_tile")
    if type(pred) is not GridMask:
        pred = GridIndex((1,), 0, (0,)) >= int(not truth(pred))
    if pred.equality is None and len(pred.conditions) > 1:
        fail("illegal-operand", f"{name} takes one comparison as pred", "select twice, once for each comparison")
    index, comparison = pred.conditions[0], nl.greater_equal
    if pred.equality is not None:
        index, comparison = pred.equality[0], nl.equal if pred.equality[1] else nl.not_equal
    if index.ndim == tile.ndim and index.shape != tile.shape:
        tile = _grown(tile, index)

    def run(dst: NkiTensor, view: NkiTensor, part: GridIndex) -> None:
        nisa.affine_select(
            dst, on_true_tile=in_sbuf(view), on_false_value=on_false_value, cmp_op=comparison, **_pattern(name, part)
        )

    return into_sbuf(OlderCall(name, tile.shape, mask, run, tile, aligned(index, tile.shape))).value(
        tile.element, dtype
    )


def _grown(tile: OlderTensor, index: GridIndex) -> OlderTensor:
    grown = tile.repeated(tuple(map(max, tile.shape, index.shape)))
    return tile if grown is None else grown


def range_select(
    *,
    on_true_tile: Any,
    comp_op0: Any,
    comp_op1: Any,
    bound0: Any,
    bound1: Any,
    reduce_cmd: nisa.reduce_cmd = _IDLE,
    reduce_res: Any = None,
    reduce_op: Any = np.max,
    range_start: int = 0,
    on_false_value: Any = fp32.min,
    mask: Any = None,
    dtype: Any = None,
    **kwargs: Any,
) -> OlderTensor:
    """Keeps the elements whose `range_start + position` passes both bounds, and takes each row's maximum (trn2)."""
    name, tile = "nisa.range_select", as_tile(on_true_tile, "on_true_tile")
    first, second, reducer = map(current_operator, (comp_op0, comp_op1, reduce_op))

    def run(dst: NkiTensor, view: NkiTensor, low: Any, high: Any, largest: Any, part: GridIndex) -> None:
        bounds = _in_float32(low), _in_float32(high)
        nisa.range_select(
            dst, view, first, second, *bounds, reduce_cmd, largest, reducer, part.start, float(on_false_value)
        )

    columns = (
        _column(name, "bound0", bound0, tile),
        _column(name, "bound1", bound1, tile),
        _column(name, "reduce_res", reduce_res, tile, True),
    )
    positions = GridIndex(tile.shape, int(range_start), (0, *row_major(tile.shape[1:])))
    call = OlderCall(name, tile.shape, mask, run, tile, *columns, positions)
    call.whole_axes = tuple(range(1, tile.ndim))
    return _with_accumulators(call, reduce_cmd, reduce_res).value(tile.element, dtype)


def select_reduce(
    *,
    dst: Any,
    predicate: Any,
    on_true: Any,
    on_false: Any,
    reduce_res: Any = None,
    reduce_cmd: nisa.reduce_cmd = _IDLE,
    reduce_op: Any = np.max,
    reverse_pred: bool = False,
    mask: Any = None,
    **kwargs: Any,
) -> None:
    """`on_true` where the predicate is set, else a number or a column, with an optional maximum of each row."""
    name, reducer = "nisa.select_reduce", current_operator(reduce_op, "reduce_op")
    shape, (target, chosen, tile) = _tiles(
        name, dst=as_tile(dst, "dst"), predicate=as_tile(predicate, "predicate"), on_true=as_tile(on_true, "on_true")
    )

    def run(dst: NkiTensor, chosen: NkiTensor, view: NkiTensor, other: Any, largest: Any) -> None:
        nisa.select_reduce(
            dst, _predicate(_apart(view, chosen)), view, other, largest, reduce_cmd, reducer, reverse_pred
        )

    columns = _column(name, "on_false", on_false, tile), _column(name, "reduce_res", reduce_res, tile, True)
    _with_accumulators(OlderCall(name, shape, mask, run, chosen, tile, *columns), reduce_cmd, reduce_res).now(target)
