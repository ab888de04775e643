import numpy as np
import pytest

import kernellang as kl
import kernellang.isa as nisa
import kernellang.language as nl
from tests.checks.findings import codes, lines_of, only

KIB = 256  # float32 elements


def tile(kib, partitions=128, **placement):
    made = nl.ndarray((partitions, kib * KIB), nl.float32, **placement)
    nisa.memset(made, 0.0)
    return made


def use(*tiles):
    for each in tiles:
        nl.sum(each[:, :8], axis=1, keepdims=True)


@pytest.mark.parametrize(("target", "fits"), [("trn1", False), ("trn2", False), ("trn3", True)])
def test_one_tile_larger_than_the_generations_sbuf_is_an_error(target, fits):
    def kernel():
        table = nl.zeros((128, 230 * KIB), nl.float32)
        use(table)

    findings = kl.check(kernel, target=target)
    assert [(each.severity, each.message.split(",")[0]) for each in findings] == [("error", "table")] * (not fits)


def test_operands_that_cannot_be_resident_together_are_an_error():
    def kernel(width):
        left, right, total = tile(100), tile(100), tile(100)
        nisa.tensor_tensor(total[:, :width], left[:, :width], right[:, :width], nl.add)
        use(total)

    finding = only(kl.check(kernel, 100 * KIB), "capacity")
    assert finding.severity == "error"
    assert "307,200 bytes a partition" in finding.message
    assert only(kl.check(kernel, 512), "capacity").severity == "warning"


def test_a_spill_is_a_warning_that_names_the_largest_live_tiles():
    def kernel():
        keys = nl.zeros((128, 120 * KIB), nl.float32)
        blocks = []
        for _ in range(10):
            block = nl.zeros((128, 15 * KIB), nl.float32)
            blocks.append(block)
        bias = nl.zeros((128, 8), nl.float32)
        use(keys, bias, *blocks)

    finding = only(kl.check(kl.jit(kernel)[2]), "capacity")
    assert finding.severity == "warning"
    assert finding.message.count("block (10 tiles), keys, bias") == 1
    assert lines_of(finding)[1].startswith("block = ")
    with pytest.warns(kl.KernelWarning, match="would spill"):
        kl.jit(kernel)()


def test_tiles_that_are_not_live_together_share_the_room():
    def kernel():
        first, second = tile(200), nl.ndarray((128, 200 * KIB), nl.float32)
        for each in (first, second, first, second):
            nisa.memset(each, 1.0)
            use(each)
        for _ in nl.dynamic_range(3):
            use(tile(200))
            use(tile(200))

    assert codes(kernel) == []


def test_what_every_pass_of_a_device_loop_reads_stays_live_through_it():
    def kernel():
        weights = tile(200)
        for _ in nl.dynamic_range(3):
            use(weights)
            use(tile(200))

    assert codes(kernel) == ["capacity"]


@pytest.mark.parametrize(
    ("partitions", "count", "fits"), [(32, 4, True), (32, 5, False), (64, 2, True), (65, 2, False)]
)
def test_tiles_of_few_partitions_stack(partitions, count, fits):
    assert codes(lambda: use(*[tile(200, partitions) for _ in range(count)])) == ["capacity"] * (not fits)


@pytest.mark.parametrize(("count", "fits"), [(8, True), (9, False)])
def test_psum_is_counted_in_whole_banks(count, fits):
    findings = kl.check(lambda: use(*[tile(1, buffer=nl.psum) for _ in range(count)]))
    assert ["need 9 banks, and PSUM on trn3 has 8" in each.message for each in findings] == [True] * (not fits)


@pytest.mark.parametrize(("second_address", "fits"), [(0, True), (100 * 1024, False)])
def test_placed_tiles_count_by_the_addresses_that_they_cover(second_address, fits):
    def kernel():
        first = nl.ndarray((128, 100 * KIB), nl.float32, address=(0, 0))
        second = nl.ndarray((128, 100 * KIB), nl.float32, address=(0, second_address))
        nisa.memset(first[:, :8], 0.0)
        nisa.memset(second[:, 8:], 0.0)
        use(tile(100), first, second[:, 8:])

    assert codes(kernel) == ["capacity"] * (not fits)


def test_what_an_instruction_holds_inside_itself_takes_no_room():
    def kernel(x):
        wide, total = nl.load(x), nl.ndarray((128, 1), nl.float32)
        nisa.activation_reduce(wide, nl.exp, wide, nl.add, total)

    assert codes(kernel, np.zeros((128, 100_000), np.float16)) == []


def test_tensors_beyond_hbm_are_refused_before_anything_is_allocated():
    def kernel():
        huge = nl.ndarray((1 << 20, 1 << 20), nl.float32, buffer=nl.shared_hbm)
        nl.store(huge[0:4, 0:4], nl.zeros((4, 4), nl.float32))

    with pytest.raises(kl.KernelError, match=r"4,096.0 GiB, and HBM on trn3 has 144; the largest is huge"):
        kl.jit(kernel)()
