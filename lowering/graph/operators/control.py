"""Control flow, sequences and optionals"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from lowering.graph.builder import Unsupported
from lowering.graph.operators.arrays import concatenate, flipped, stack, where
from lowering.graph.operators.shapes import pieces
from lowering.graph.operators.table import Operation, axis_of, ints, known, one_int, rule
from lowering.graph.values import Value

Body = Callable[..., list[Any]]

MOST_TRIPS = 4096


def check_trips(count: int) -> None:
    if count > MOST_TRIPS:
        raise Unsupported(f"it would be unrolled more than {MOST_TRIPS} times")


def _settled(condition: Value, consequence: str) -> bool:
    """A flag that the model takes as an input may be compiled in, but not the data that one is computed from."""
    if condition.data is None and condition.tensor not in condition.graph.inputs:
        raise Unsupported(f"{consequence} on the model's data")
    return bool(known(condition, "condition").item())


def _either(condition: Value, firsts: Sequence[Any], seconds: Sequence[Any]) -> list[Value] | None:
    """None where the two differ in form, so that the choice cannot wait for the run."""
    pairs = list(zip(firsts, seconds, strict=True))
    for x, y in pairs:
        if not (isinstance(x, Value) and isinstance(y, Value) and (x.shape, x.dtype) == (y.shape, y.dtype)):
            return None
    return [x if x == y else where(condition, x, y) for x, y in pairs]


@rule("If")
def branch(op: Operation, condition: Value, *, then_branch: Body, else_branch: Body) -> tuple[Any, ...]:
    """Both branches run, unless the condition is constant. If their shapes differ, it is compiled in."""
    condition = condition.reshape(())
    if condition.data is None:
        with op.graph.only_if(condition):
            firsts = then_branch()
        with op.graph.only_if(~condition):
            seconds = else_branch()
        if (chosen := _either(condition, firsts, seconds)) is not None:
            return tuple(chosen)
    return tuple(then_branch() if _settled(condition, "the shapes of its results depend") else else_branch())


def _stacked(rows: Sequence[Sequence[Value]], count: int) -> list[Value]:
    if count and not rows:
        raise Unsupported("it makes no trip, so the shapes of its scan outputs are not known")
    return [stack(each) for each in zip(*rows, strict=True)]


@rule("Loop")
def loop(op: Operation, trips: Value | None, going: Value | None = None, *state: Any, body: Body) -> tuple[Any, ...]:
    """Unrolled, up to 4,096 trips. A condition that depends on data needs a trip count, and no scan outputs."""
    limit = None if trips is None else one_int(trips, "trip count")
    scanned, watched = len(op.wanted) - len(state), going is not None
    alive = op.graph.constant(True) if going is None else going
    if alive.data is None and (scanned or limit is None):
        alive = op.graph.constant(_settled(alive, "its number of trips depends")).reshape(alive.shape)
    rows = []
    for trip in itertools.count() if limit is None else range(limit):
        if alive.data is not None and not alive.data.item():
            break
        if alive.data is None and (scanned or limit is None):
            raise Unsupported("its number of trips depends on the model's data")
        check_trips(trip + 1 if limit is None or watched else limit)
        number, flag = op.graph.constant(trip, np.int64), alive.reshape(())
        with op.graph.only_if(flag):
            again, *results = body(number, op.graph.constant(True).broadcast_to(alive.shape), *state)
        kept = results[: len(state)] if flag.data is not None else _either(flag, results[: len(state)], state)
        if kept is None:
            raise Unsupported("the shape of its state depends on the model's data")
        rows.append(results[len(state) :])
        state, alive = tuple(kept), again & flag if watched else alive
    return (*state, *_stacked(rows, scanned))


@rule("Scan")
def scan(
    op: Operation,
    *operands: Value,
    body: Body,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> tuple[Value, ...]:
    """Unrolled, up to 4,096 trips."""
    state, inputs = list(operands[:-num_scan_inputs]), list(operands[-num_scan_inputs:])
    for place, axis in enumerate(scan_input_axes):
        inputs[place] = inputs[place].moveaxis(axis_of(axis, inputs[place].ndim), 0)
    for place in np.flatnonzero(scan_input_directions).tolist():
        inputs[place] = flipped(inputs[place], 0)
    if len({each.shape[0] for each in inputs}) > 1:
        raise ValueError("the scanned inputs differ in length")
    check_trips(inputs[0].shape[0])
    rows = []
    for trip in range(inputs[0].shape[0]):
        results = body(*state, *(each[trip] for each in inputs))
        rows.append(results[len(state) :])
        state = results[: len(state)]
    outputs = _stacked(rows, len(op.wanted) - len(state))
    for place in np.flatnonzero(scan_output_directions).tolist():
        outputs[place] = flipped(outputs[place], 0)
    for place, axis in enumerate(scan_output_axes):
        outputs[place] = outputs[place].moveaxis(0, axis_of(axis, outputs[place].ndim))
    return (*state, *outputs)


@rule("SequenceConstruct")
def sequence_construct(op: Operation, *items: Value) -> list[Value]:
    return list(items)


@rule("SequenceEmpty")
def sequence_empty(op: Operation, *, dtype: int | None = None) -> list[Value]:
    return []


@rule("SequenceLength")
def sequence_length(op: Operation, items: list[Value]) -> Value:
    return op.graph.constant(len(items), np.int64)


@rule("SequenceAt")
def sequence_at(op: Operation, items: list[Value], position: Value) -> Value:
    return items[one_int(position, "position")]


@rule("SequenceInsert")
def sequence_insert(op: Operation, items: list[Value], item: Value, position: Value | None = None) -> list[Value]:
    place = len(items) if position is None else one_int(position, "position")
    if abs(place) > len(items):
        raise ValueError(f"a sequence of {len(items)} has no position {place}")
    return [*items[:place], item, *items[place:]]


@rule("SequenceErase")
def sequence_erase(op: Operation, items: list[Value], position: Value | None = None) -> list[Value]:
    left = list(items)
    del left[-1 if position is None else one_int(position, "position")]
    return left


@rule("SplitToSequence")
def split_to_sequence(op: Operation, x: Value, split: Value | None = None, *, axis: int, keepdims: int) -> list[Value]:
    size = x.shape[axis_of(axis, x.ndim)]
    if split is not None and split.ndim:
        return pieces(x, ints(split, "split"), axis)
    step = 1 if split is None else one_int(split, "split")
    whole = keepdims or split is not None
    return [x.along(axis, slice(start, start + step) if whole else start) for start in range(0, size, step)]


@rule("ConcatFromSequence")
def concat_from_sequence(op: Operation, items: list[Value], *, axis: int, new_axis: int) -> Value:
    return stack(items, axis) if new_axis else concatenate(items, axis)


@rule("Optional", "OptionalGetElement")
def optional(op: Operation, item: Any = None, *, type: Any = None) -> Any:
    return item


@rule("OptionalHasElement")
def optional_has_element(op: Operation, item: Any = None) -> Value:
    return op.graph.constant(item is not None)
