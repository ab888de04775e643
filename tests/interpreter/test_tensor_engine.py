"""`bit_exact=True`, against the chip's order of sums in exact fractions."""

import math
import subprocess
import sys
from fractions import Fraction
from pathlib import Path

import jax
import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import kernellang as kl
import kernellang.isa as nisa
import kernellang.language as nl
import kernellang.older.language as ol
from kernellang import older
from kernellang.ir.functions import Call, Repeat, stored_ops
from tests.tiles import integers, into, normal, on_tiles, refused, stored

EXACT = kl.target("trn3", bit_exact=True)
BINARIES = Path(__file__).parents[1] / "binary" / "binaries"
MX = {
    nl.float8_e4m3fn_x4: ml_dtypes.float8_e4m3fn,
    nl.float8_e5m2_x4: ml_dtypes.float8_e5m2,
    nl.float4_e2m1fn_x4: ml_dtypes.float4_e2m1fn,
}


def to_bits(value, bits):
    unit = Fraction(2) ** (abs(value.numerator).bit_length() - value.denominator.bit_length() + 1 - bits)
    return round(value / unit) * unit


def in_pairs(values, bits):
    return [to_bits(sum(values[start : start + 2]), bits) for start in range(0, len(values), 2)]


def dot(left, right, lanes):
    terms = [Fraction(x) * Fraction(y) for x, y in zip(left, right, strict=True)]
    for _ in range(lanes // 2):
        terms = in_pairs(terms, 11)
    chains = [Fraction(0)] * 8
    for partition, term in enumerate(terms):
        chain = partition // 32 * 2 + partition // 8 % 2 if lanes == 4 else partition // 32
        chains[chain] = to_bits(chains[chain] + term, 24)
    while len(chains) > 1:
        chains = in_pairs(chains, 24)
    return float(chains[0])


def on_the_chip(a, b, lanes=1):
    a, b = (each.astype(np.float64).reshape(-1, each.shape[-1]).T.tolist() for each in (a, b))
    with np.errstate(over="ignore"):
        return np.float32([[dot(left, right, lanes) for right in b] for left in a]) + np.float32(0)


def assert_same_bits(got, expected):
    assert_array_equal(np.float32(got).view(np.uint32), np.float32(expected).view(np.uint32))


def spread(*shape, dtype, exponents, seed):
    return (normal(*shape, seed=seed) * 2.0 ** integers(*exponents, *shape, seed=seed)).astype(dtype)


def product(a, b, **keywords):
    shape = a.shape[-1], b.shape[-1]
    return on_tiles(lambda *tiles: into(shape, nl.float32, nisa.nc_matmul, *tiles, buffer=nl.psum, **keywords), a, b)


def column(*values, dtype=np.float32):
    return np.array(values, dtype)[:, None]


@pytest.mark.parametrize(("depth", "rows", "columns"), [(128, 2, 17), (97, 9, 2), (33, 2, 3), (1, 2, 2)])
@pytest.mark.parametrize(
    ("dtype", "exponents"),
    [
        (nl.float32, (-4, 4)),
        (nl.float32, (-80, -70)),
        (nl.float32, (-140, 70)),
        (nl.bfloat16, (-12, 12)),
        (nl.bfloat16, (58, 65)),
        (nl.float16, (-24, 12)),
        (nl.float8_e4m3, (-8, 5)),
        (nl.float8_e5m2, (-16, 12)),
    ],
)
def test_plain_matmuls_have_the_chip_s_bits(dtype, exponents, depth, rows, columns):
    a, b = (spread(depth, size, dtype=dtype.numpy, exponents=exponents, seed=size) for size in (rows, columns))
    with EXACT:
        assert_same_bits(product(a, b), on_the_chip(a, b))


def test_tfloat32_is_rounded_first_and_then_summed_alike():
    def body(a, b):
        a, b = nl.copy(a, dtype=nl.tfloat32), nl.copy(b, dtype=nl.tfloat32)
        return nl.matmul(a, b, transpose_x=True), nl.copy(a, dtype=nl.float32), nl.copy(b, dtype=nl.float32)

    with EXACT:
        got, a, b = on_tiles(body, normal(128, 3), normal(128, 4, seed=1))
    assert_same_bits(got, on_the_chip(a, b))


@pytest.mark.parametrize("partitions", [128, 40])
@pytest.mark.parametrize("dtype", [nl.float8_e4m3, nl.float8_e4m3fn, nl.float8_e5m2])
def test_double_row_rounds_each_pair(dtype, partitions):
    exponents = (-16, 12) if dtype is nl.float8_e5m2 else (-6, 5)
    a, b = (spread(partitions, 2, 16, dtype=dtype.numpy, exponents=exponents, seed=seed) for seed in (0, 1))
    with EXACT:
        got = product(a, b, perf_mode=nisa.matmul_perf_mode.double_row)
    assert_same_bits(got[:3, :4], on_the_chip(a[..., :3], b[..., :4], lanes=2))


def mx_operand(dtype, partitions, length, scales, seed):
    """The packed tile, its scale tile, and its values with the lanes among the rows."""
    lanes = spread(partitions, length, 4, dtype=MX[dtype], exponents=(-3, 3), seed=seed)
    codes = lanes.view(np.uint8)
    codes = codes[..., ::2] | codes[..., 1::2] << 4 if dtype is nl.float4_e2m1fn_x4 else codes
    exponents, tile = integers(*scales, partitions // 8, length, seed=seed), np.zeros((partitions, length), np.uint8)
    tile[np.arange(partitions) % 32 < 4] = exponents
    values = lanes.astype(np.float64) * np.repeat(2.0 ** (exponents - 127), 8, 0)[..., None]
    return np.ascontiguousarray(codes).view(dtype.host)[..., 0], tile, values.swapaxes(1, 2)


@kl.jit
def mx_product(a, b, a_scale, b_scale, passes=1, on_device=False):
    tiles, sums = (
        list(map(nl.load, (a, b, a_scale, b_scale))),
        nl.ndarray((a.shape[1], b.shape[1]), nl.float32, nl.psum),
    )

    def add(_):
        nisa.nc_matmul_mx(sums, *tiles)

    nl.fori_loop(0, passes, add) if on_device else list(map(add, range(passes)))
    return stored(sums)


def mx_case(dtype=nl.float8_e4m3fn_x4, partitions=32, scales=((250, 255), (0, 5))):
    a, a_scale, left = mx_operand(dtype, partitions, 2, scales[0], 0)
    b, b_scale, right = mx_operand(dtype, partitions, 4, scales[1], 1)
    return (a, b, a_scale, b_scale), on_the_chip(left, right, lanes=4)


@pytest.mark.parametrize("scales", [((120, 135), (120, 135)), ((250, 255), (0, 5)), ((50, 60), (50, 60))])
@pytest.mark.parametrize("partitions", [128, 64])
@pytest.mark.parametrize("dtype", MX)
def test_mx_rounds_pairs_and_partitions_and_its_scales_do_not_overflow(dtype, partitions, scales):
    arguments, expected = mx_case(dtype, partitions, scales)
    with EXACT:
        assert_same_bits(mx_product(*arguments), expected)


@pytest.mark.parametrize("eager", [False, True])
def test_mx_in_folded_loops_and_device_loops(fold_everything, eager):
    arguments, once = mx_case()
    with EXACT, kl.options(eager=eager):
        assert_same_bits(mx_product(*arguments, 4), once + once + once + once)
        assert_same_bits(mx_product(*arguments, 2, on_device=True), once + once)


@pytest.mark.parametrize(
    ("a", "b", "expected"),
    [
        ((2.0**127, -(2.0**127), 3), (4, 4, 1), 3),
        ((2.0**127, 2.0**127), (1, 1), math.inf),
        ((2.0**-75,) * 4, (2.0**-76,) * 4, 2.0**-149),
        ((-(2.0**-100),), (2.0**-100,), 0.0),
        ((-0.0,), (1,), 0.0),
        ((math.inf, 1), (-1, 1), -math.inf),
        ((math.inf, 1), (0, 1), math.nan),
        ((math.inf, -math.inf), (1, 1), math.nan),
        ((-math.nan, 1), (0, 1), math.nan),
        # The sum is just below a tie, which float64 would round it to. The last term takes the slower path.
        ((1 + 2.0**-23, 1 + 2.0**-23, 2.0**-100), (1, 2.0**-24 - 2.0**-47, 0), 1 + 2.0**-23),
    ],
)
def test_the_ends_of_the_range(a, b, expected):
    with EXACT:
        assert_same_bits(product(column(*a), column(*b)), [[expected]])


def test_a_tile_s_position_changes_nothing():
    a, b = normal(64, 3), normal(64, 4, seed=1)

    def body(a, b):
        place = {"tile_position": (64, 0), "tile_size": (64, 128)}
        return into((3, 4), nl.float32, nisa.nc_matmul, a[64:], b[64:], buffer=nl.psum, **place)

    with EXACT:
        assert_same_bits(on_tiles(body, np.vstack([a, a]), np.vstack([b, b])), on_the_chip(a, b))


A, B = normal(512, 2), normal(512, 4, seed=1)


@kl.function
def add_tile(sums, a, b):
    nisa.nc_matmul(sums, nl.load(a), nl.load(b))


@kl.jit
def tiled(a, b, dtype=nl.float32, seen=None):
    sums = nl.ndarray((a.shape[1], b.shape[1]), dtype, nl.psum)
    for k in range(0, len(a), 128):
        add_tile(sums, a[k : k + 128], b[k : k + 128])
    if seen:
        seen(np.asarray(sums))
    return stored(sums)


def summed_in_psum(dtype=np.float32):
    total = np.zeros((2, 4), dtype)
    for k in range(0, len(A), 128):
        total = (np.float32(total) + on_the_chip(A[k : k + 128], B[k : k + 128])).astype(dtype)
    return total


@pytest.mark.parametrize("dtype", [nl.float32, nl.bfloat16])
def test_each_matmul_s_total_is_added_to_psum_through_calls_and_repeats(dtype, fold_everything):
    with EXACT:
        assert {Call, Repeat} & set(map(type, stored_ops(kl.trace(tiled, A, B, dtype).schedule)))
        assert_same_bits(tiled(A, B, dtype), summed_in_psum(dtype.numpy))


def test_the_older_api_s_sums_in_psum():
    @older.jit
    def kernel(a, b):
        out, sums = ol.ndarray((2, 4), nl.float32, buffer=ol.shared_hbm), ol.zeros((2, 4), nl.float32, buffer=ol.psum)
        for k in range(0, 512, 128):
            sums += ol.matmul(ol.load(a[k : k + 128]), ol.load(b[k : k + 128]), transpose_x=True)
        ol.store(out, ol.copy(sums))
        return out

    with EXACT:
        assert_same_bits(kernel(A, B), summed_in_psum())
        assert_same_bits(older.simulate_kernel(kernel, A, B), summed_in_psum())


def test_eager_values_and_cached_traces_follow_the_target():
    plain, seen = tiled(A, B), []
    with EXACT:
        assert_same_bits(tiled(A, B), summed_in_psum())
        with kl.options(eager=True):
            tiled(A, B, seen=seen.append)
    assert_same_bits(seen[0], summed_in_psum())
    assert_same_bits(tiled(A, B), plain)


def test_binaries_keep_the_setting_and_take_it_later(tmp_path):
    arguments, expected = mx_case()
    kl.compile(mx_product, *arguments, target=EXACT).save(tmp_path / "exact.klb")
    assert_same_bits(kl.load(tmp_path / "exact.klb")(*arguments), expected)
    assert_same_bits(kl.load(BINARIES / "ir3-double-row-trn3.klb").for_target(EXACT)(*arguments), expected)


def test_an_older_binary_that_may_hold_double_row_is_refused():
    loaded, x = kl.load(BINARIES / "ir2-double-row-trn3.klb"), np.ones((32, 2, 16), nl.float8_e4m3.numpy)
    assert_array_equal(loaded(x), np.full((16, 16), 64))
    with pytest.raises(kl.KernelError, match="its binary is too old"):
        loaded.for_target(EXACT)(x)


def test_a_compiled_model():
    a, b = normal(3, 128), normal(128, 4, seed=1)
    assert_same_bits(kl.compile(lambda a, b: a @ b, a, b, target=EXACT, cores=1)(a, b), on_the_chip(a.T, b))


def test_compare_allows_for_the_rounded_pairs_and_still_finds_a_fault():
    a, b = (normal(128, 2, 32, seed=seed, dtype=nl.float8_e4m3.numpy) for seed in (0, 1))

    def run(a, b):
        return product(a, b, perf_mode=nisa.matmul_perf_mode.double_row)

    assert kl.compare(run, a, b, target=EXACT).ok
    assert kl.compare(run, a, b, target=EXACT, reference=lambda a, b: np.einsum("plm,pln->mn", a, b)).ok
    assert not kl.compare(run, a, b, target=EXACT, reference=lambda a, b: np.einsum("plm,pln->mn", a[1:], b[1:])).ok


@pytest.mark.slow
def test_the_command_line_sets_it(tmp_path):
    (tmp_path / "script.py").write_text("import kernellang as kl\nprint(kl.target().traits.is_bit_exact)")
    command = [sys.executable, "-m", "kernellang", "run", tmp_path / "script.py", "--set", "bit_exact=true"]
    assert subprocess.check_output(command, text=True) == "True\n"


def test_jax_tracers_say_that_it_does_not_apply():
    with EXACT, pytest.warns(kl.KernelWarning, match="bit_exact does not apply"):
        jax.jit(tiled)(A, B)


@pytest.mark.parametrize(
    ("name", "keys", "words"),
    [
        ("trn2", {}, "needs trn3"),
        ("trn3", {"precise": False}, "needs precise"),
        *((name, {}, "unknown key 'bit_exact'") for name in ("jax", "spatial", "pim")),
    ],
)
def test_machines_that_cannot_have_it_refuse_it(name, keys, words):
    with refused("bad-machine", words):
        kl.target(name, bit_exact=True, **keys)


def test_nki_precise_fp_does_not_turn_it_off(monkeypatch):
    monkeypatch.setenv("NKI_PRECISE_FP", "0")
    with EXACT, refused("unsupported", "NKI_PRECISE_FP=0 cannot apply"):
        tiled(A, B)
