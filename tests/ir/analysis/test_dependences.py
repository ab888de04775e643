import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from kernellang.ir.analysis.dependences import Accesses, Geometry
from kernellang.ir.dtypes import uint8
from kernellang.ir.memory import SBUF, Buffer, sliced
from kernellang.ir.source import site_at

ROWS, COLUMNS = 12, 20


def spans(size):
    return st.builds(slice, st.integers(0, size - 1), st.just(size), st.integers(1, 3)).flatmap(
        lambda span: st.integers(span.start + 1, size).map(lambda stop: slice(span.start, stop, span.step))
    )


ACCESS = st.tuples(st.booleans(), spans(ROWS), spans(COLUMNS), st.integers(0, 2))
WHOLE = st.tuples(st.booleans(), st.just(slice(0, ROWS, 1)), st.just(slice(0, COLUMNS, 1)), st.just(0))


@settings(max_examples=120)
@given(st.lists(ACCESS | ACCESS | WHOLE, min_size=2, max_size=24), st.booleans())
def test_accesses_are_ordered_exactly_where_they_share_bytes_and_one_writes(steps, placed):
    addresses = [(0, 0), (5, 7), (0, COLUMNS)] if placed else [None]
    tiles = [Buffer((ROWS, COLUMNS), uint8, SBUF, site_at("a", "b", 1), 0, address=each) for each in addresses]
    accesses, history, ancestors = Accesses(Geometry()), [], []

    def join(tasks):
        ancestors.append(set().union(*(ancestors[task] | {task} for task in tasks)))
        return len(ancestors) - 1

    for writing, rows, columns, number in steps:
        tile = tiles[number % len(tiles)]
        view = tile.whole()
        for axis, span in enumerate((rows, columns)):
            view = sliced(view, axis, span.start, len(range(span.start, span.stop, span.step)), span.step)
        top, left = tile.address or (0, 0)
        touched = np.zeros((2 * ROWS, 2 * COLUMNS), bool)
        touched[top:, left:][rows, columns] = True
        pattern = accesses.geometry.pattern(view, writing)
        task = join(list((accesses.before_write if writing else accesses.before_read)(pattern, join)))
        (accesses.note_write if writing else accesses.note_read)(pattern, task)
        direct = [other for other, wrote, had in history if (wrote or writing) and (had & touched).any()]
        history.append((task, writing, touched))
        real = {other for other, _, _ in history}
        assert ancestors[task] & real == set().union(*(ancestors[other] | {other} for other in direct)) & real
