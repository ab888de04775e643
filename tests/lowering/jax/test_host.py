"""Faults and prints."""

import warnings

import jax
import numpy as np
import pytest

import kernellang as kl
import kernellang.isa as nisa
import kernellang.language as nl
from kernellang.ir import dtypes, ops
from kernellang.ir.memory import sliced
from tests.lowering.jax.programs import compiled, instruction, tensor
from tests.lowering.jax.test_loops import power
from tests.tiles import normal, refused, stored

TABLE = normal(8, 4)


@kl.jit
def look_up(table, rows, show=False):
    out = nl.ndarray((rows.shape[0], 4), table.dtype, buffer=nl.shared_hbm)
    for start in range(0, rows.shape[0], 2):
        chosen, tile = nl.load(rows[start : start + 2]), nl.zeros((2, 4), table.dtype)
        nisa.dma_copy(tile, table.ap([[4, 2], [1, 4]], vector_offset=chosen, indirect_dim=0))
        if show:
            nl.device_print(f"rows from {start}", chosen)
        nl.store(out[start : start + 2], tile)
    return out


def column(*values, dtype=np.int32):
    return np.array(values, dtype).reshape(-1, 1)


def error_on(target, kernel, *arguments):
    with kl.target(target), pytest.raises(kl.KernelError) as caught:
        kernel(*arguments)
    return str(caught.value)


@pytest.mark.parametrize(
    ("kernel", "numbers"),
    [
        (look_up, column(0, 1, 2, -3, 9, 5)),
        (look_up, column(0, 1, 2**32 - 1, 8, dtype=np.uint32)),
        (power[2], column(2, 3)),
        (power, column(11)),
    ],
)
def test_a_fault_has_the_text_that_it_has_on_trn3(kernel, numbers):
    with kl.options(max_trips=10, checks={"race": "off"}):
        assert error_on("jax", kernel, TABLE, numbers) == error_on("trn3", kernel, TABLE, numbers)


@pytest.mark.parametrize(("level", "named"), [("warn", ["index 8 ", "index -3 "]), ("off", [])])
def test_a_fault_that_is_no_error_skips_its_row(level, named):
    with kl.target("jax"), kl.options(checks={"out-of-bounds": level}), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = look_up(TABLE, column(8, 1, 2, 3, 4, -3))
    np.testing.assert_array_equal(result, [np.zeros(4), *TABLE[1:5], np.zeros(4)])
    assert len(caught) == len(named)
    assert all(words in str(warning.message) for words, warning in zip(named, caught, strict=True))


def summed(table, rows):
    return look_up(table, rows).sum()


def over_two_tables(table, rows):
    return jax.vmap(summed, (0, None))(jax.numpy.stack([table, table]), rows)


@pytest.mark.parametrize("function", [jax.grad(summed), over_two_tables])
def test_a_fault_under_a_transformation_raises(function):
    with refused("out-of-bounds", "index 8 ", at="vector_offset"):
        function(TABLE, column(0, 1, 2, 8))


@pytest.mark.parametrize("function", [summed, jax.grad(summed), jax.grad(jax.checkpoint(summed))])
def test_a_fault_under_jit_fails_the_computation(function):
    with pytest.raises(Exception, match=r"error\[out-of-bounds\].*index 8 "):
        jax.block_until_ready(jax.jit(function)(TABLE, column(0, 1, 2, 8)))
    assert np.isfinite(jax.jit(function)(TABLE, column(0, 1, 2, 7))).all()


@pytest.mark.parametrize(
    "transform", [lambda function: function, jax.jit, lambda function: jax.jit(jax.grad(function))]
)
def test_prints_come_once_and_in_order(transform, capsys):
    rows = column(*range(8))
    look_up(TABLE, rows, True)
    on_trn3 = capsys.readouterr().out
    with kl.target("jax"):
        transform(lambda table: look_up(table, rows, True).sum())(TABLE)
    jax.effects_barrier()
    assert capsys.readouterr().out == on_trn3
    assert on_trn3.count("rows from") == 4


def test_nothing_prints_after_a_fault(capsys):
    error_on("jax", look_up, TABLE, column(0, 1, 2, 8, 4, 5), True)
    assert capsys.readouterr().out.count("rows from") == 1


def test_each_print_of_a_folded_loop_reaches_its_own_sink():
    source, seen = tensor((20, 1 << 16), dtypes.bfloat16), []
    schedule = [
        ops.Print(
            instruction(), (sliced(source.whole(), 0, row, 1),), lambda values, row=row: seen.append((row, *values))
        )
        for row in range(20)
    ]
    values = normal(*source.shape, dtype=source.dtype.numpy)
    compiled(schedule, [source], [])([values])
    assert [(row, value.dtype) for row, value in seen] == [(row, np.float32) for row in range(20)]
    np.testing.assert_array_equal(np.concatenate([value for _, value in seen]), values.astype(np.float32))


def test_a_launch_on_arrays_gives_arrays_while_jax_is_tracing():
    with kl.target("jax"):
        result = jax.jit(lambda scale: scale * kl.jit(lambda x: stored(nl.load(x)))(TABLE))(2.0)
    np.testing.assert_array_equal(result, 2 * TABLE)
