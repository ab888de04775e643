"""Summaries of random nests of functions, against sets of the bytes that the inlined operations touch."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from kernellang.ir import regions
from kernellang.ir.analysis.accesses import summary
from kernellang.ir.analysis.liveness import lifetimes, maybe_unwritten
from kernellang.ir.dtypes import uint16
from kernellang.ir.functions import Binding, Function, Repeat, Series
from kernellang.ir.inline import Inliner
from kernellang.ir.memory import PRIVATE_HBM, Buffer, View
from kernellang.ir.ops import Copy, Instruction
from kernellang.ir.source import site_at

SITE = site_at("<test>", "test", 1)
SHAPE, SIZE = (12, 10), 120


def instruction():
    return Instruction("copy", "dma", SITE, 0)


@st.composite
def views(draw, buffer, shape):
    strides = (draw(st.sampled_from([3, 7, 10])), 1)
    return View(buffer, uint16, shape, strides, draw(st.integers(0, 30)))


@st.composite
def repeats(draw, callee, params):
    passes, series = draw(st.integers(1, 7)), []
    tabled = draw(st.booleans())
    orders = [draw(st.permutations(params)) for _ in range(passes if tabled else 1)]
    for number, param in enumerate(callee.params):
        reach = callee.reach.get(param)
        low, high = (-reach.low // 2, SIZE - reach.high // 2) if reach else (0, 0)
        start = draw(st.integers(low, high))
        step = 0 if tabled else int((draw(st.integers(low, high)) - start) / max(passes - 1, 1))
        series.append(Series(tuple(Binding(order[number], 2 * start) for order in orders), 2 * step))
    return Repeat(instruction(), callee, None, passes, tuple(series))


@st.composite
def functions(draw, depth):
    params, body = [Buffer(SHAPE, uint16, PRIVATE_HBM, SITE, 0) for _ in range(2)], []
    for _ in range(draw(st.integers(1, 3))):
        if depth and draw(st.booleans()):
            body.append(draw(repeats(draw(functions(depth - 1)), params)))
        else:
            shape = draw(st.tuples(st.integers(1, 3), st.integers(1, 3)))
            body.append(Copy(instruction(), *(draw(views(draw(st.sampled_from(params)), shape)) for _ in range(2))))
    return Function("f", tuple(params), body)


def bytes_of(view):
    elements = (view.offset + np.dot(place, view.strides) for place in np.ndindex(view.shape))
    return {2 * int(element) + byte for element in elements for byte in (0, 1)}


def members(region, buffer):
    width, found = regions.row_bytes(buffer), set()
    for columns, rows in region.items():
        found |= {int(row * width + column) for row in regions.members(rows) for column in regions.members(columns)}
    return found


@settings(max_examples=100)
@given(functions(2))
def test_a_summary_holds_the_bytes_that_the_inlined_body_touches(function):
    flat = list(Inliner().expanded(function.body))
    for param in function.params:
        read, written, exposed, stored = set(), set(), set(), 0
        for op in flat:
            if op.src.storage is param:
                read |= bytes_of(op.src)
                exposed |= bytes_of(op.src) - written
            if op.dst.storage is param:
                written |= bytes_of(op.dst)
                stored += 2 * op.dst.size
        effects = summary(function)[param]
        found = [members(each, param) for each in (effects.read, effects.written, effects.defined, effects.exposed)]
        assert found == [read, written, written, exposed]
        assert effects.stored_bytes == stored
        assert (param in maybe_unwritten(function.body, (), ())) == bool(exposed)
    assert list(lifetimes(function.body)[0]) == list(lifetimes(flat)[0])
