"""Each mistake in the older API gets a finding at the user's own line."""

import linecache

import numpy as np
import pytest

import kernellang as kl
import kernellang.isa as current_isa
import kernellang.language as current_nl
import kernellang.older as nki
import kernellang.older.isa as nisa
import kernellang.older.language as nl
import kernellang.typing as nt

X = np.ones((8, 16), np.float32)
P, F = nl.arange(8)[:, None], nl.arange(16)[None, :]


def kernel_of(body):
    @nki.jit
    def kernel(x):
        out, tile = nl.ndarray(x.shape, x.dtype, buffer=nl.shared_hbm), nl.load(x)
        body(x, tile)
        nl.store(out, tile)
        return out

    return kernel


def line_of(finding):
    return linecache.getline(finding.file, finding.line)


@kl.jit
def current_kernel(x):
    return x


MISTAKES = [
    (lambda x, t: nl.load(x[P + 1, F]), "out-of-bounds", "indexed from 1 to 8"),
    (lambda x, t: nl.load(x[P + 1, F], mask=P < 8), "out-of-bounds", "dimension 0 of x"),
    (lambda x, t: nl.load(x[:, 8:24]), "out-of-bounds", "dimension 1"),
    (lambda x, t: nl.exp(t[:, len(t) - 9]), "out-of-bounds", "from -1 to -1"),
    (lambda x, t: nl.exp(t[P, 0:4]), "illegal-operand", "mixes index grids with slices"),
    (lambda x, t: nl.exp(t[nl.arange(8), 0]), "illegal-operand", "one dimension"),
    (lambda x, t: nl.exp(t[F, P]), "illegal-operand", "across the partitions"),
    (lambda x, t: nl.load(x[P, nl.arange(4)[:, None]]), "illegal-operand", "do not broadcast"),
    (lambda x, t: nl.load(x[P, F * F]), "illegal-operand", "cannot be combined"),
    (lambda x, t: nl.load(x[P, F / 2]), "illegal-operand", "cannot be combined"),
    (lambda x, t: nl.load(x[P, F // 2]), "unsupported", "not evenly spaced"),
    (lambda x, t: nl.add(t, F), "illegal-operand", "not an index grid"),
    (lambda x, t: t * F, "illegal-operand", "not an index grid"),
    (lambda x, t: (t + F).shape, "illegal-operand", "not an index grid"),
    (lambda x, t: np.exp(t), "traced-value", "NumPy cannot compute"),
    (lambda x, t: np.sum(t, axis=1), "traced-value", "NumPy cannot compute"),
    (lambda x, t: np.transpose(t), "traced-value", "cannot make an array"),
    (lambda x, t: F.__setitem__(0, 1), "illegal-operand", "cannot be assigned"),
    (lambda x, t: 1 if P < 4 else 2, "traced-value", "cannot test"),
    (lambda x, t: nl.exp(t, mask=P < 4 and F < 4), "traced-value", "cannot test"),
    (lambda x, t: nl.exp(t, mask=t > 0), "illegal-operand", "a tile is not a mask"),
    (lambda x, t: nl.exp(t, mask=t > P), "illegal-operand", "compares grids and ints"),
    (lambda x, t: nl.exp(t, mask=P), "illegal-operand", "is not a mask"),
    (lambda x, t: nl.exp(t, mask=nl.arange(4)[:, None] < 2), "illegal-operand", "does not fit"),
    (lambda x, t: nl.where(P < 4, t, 0.0), "illegal-operand", "not a mask"),
    (lambda x, t: nisa.affine_select((P < 4) & (F < 4), t, 0.0), "illegal-operand", "one comparison"),
    (lambda x, t: nl.softmax(t, 1, mask=F != 4), "unsupported", "cuts the elements"),
    (lambda x, t: 1 if t else 2, "traced-value", "cannot test"),
    (lambda x, t: t + t[:, :4], "illegal-operand", "do not fit"),
    (lambda x, t: t.__setitem__((slice(None), 0), t), "illegal-operand", "do not fit"),
    (lambda x, t: nl.store(x, nl.transpose(t)), "illegal-operand", "do not fit"),
    (lambda x, t: nisa.tensor_tensor(t, t[0:1], np.add), "illegal-operand", "8 and 1 partitions"),
    (lambda x, t: nl.exp(nl.zeros((2, nl.par_dim(8), 4), nl.float32)), "illegal-operand", "count blocks"),
    (lambda x, t: nl.zeros((256, 4), nl.float32), "illegal-operand", "256 partitions"),
    (lambda x, t: nl.matmul(t, t), "illegal-operand", "x has shape"),
    (lambda x, t: nl.sum(t, axis=0), "illegal-operand", "axis 0"),
    (lambda x, t: nl.exp(x), "illegal-operand", "hbm"),
    (lambda x, t: nl.load(t), "illegal-operand", "must be in HBM"),
    (lambda x, t: nl.load(x[t, F]), "illegal-operand", "cannot be an index"),
    (lambda x, t: nl.load(x[nl.zeros((9, 2), nl.int32)[P, 2], F]), "out-of-bounds", "an index: dimension 1"),
    (lambda x, t: nl.exp(t, mask=(P < 4) == (F < 4)), "illegal-operand", "no arithmetic"),
    (lambda x, t: nisa.activation(nl.exp, t, reduce_res=t[:, 0], mask=P > 2), "unsupported", "carry sums"),
    (lambda x, t: nl.program_id(0), "out-of-bounds", "no axis 0"),
    (lambda x, t: kernel_of(print)[2](x), "bad-launch", "inside another"),
    (lambda x, t: current_nl.load(x), "unsupported", "current API"),
    (lambda x, t: current_nl.program_id(0), "unsupported", "current API"),
    (lambda x, t: current_isa.memset(t, 0.0), "unsupported", "current API"),
    (lambda x, t: nl.exp(current_nl.ndarray((8, 8), "float32")), "unsupported", "current API"),
    (lambda x, t: current_kernel(x), "unsupported", "current API"),
]


@pytest.mark.parametrize(("body", "code", "words"), MISTAKES)
def test_an_error_names_the_line(body, code, words):
    with pytest.raises(kl.KernelError) as caught:
        kernel_of(body)(X)
    assert (caught.value.code, caught.value.line) == (code, body.__code__.co_firstlineno)
    assert words in caught.value.finding.message


@pytest.mark.parametrize("body", [lambda x: nl.load(x), lambda x: kernel_of(print)(x)])
def test_the_older_api_in_a_current_kernel(body):
    with pytest.raises(kl.KernelError, match="older API") as caught:
        kl.jit(body)(X)
    assert caught.value.line == body.__code__.co_firstlineno


@pytest.mark.parametrize("grid", [0, 1.5, (2, "a"), (nl.nc(2), nl.nc(2))])
def test_a_wrong_launch_grid(grid):
    with pytest.raises(kl.KernelError, match="bad-launch"):
        kernel_of(print)[grid]


def test_a_rule_that_a_waiting_instruction_breaks_is_reported_at_its_line():
    def body(x, tile):
        wide = nisa.nc_matmul(nl.zeros((8, 200), nl.float32)[:, :128], nl.zeros((8, 1024), nl.float32))
        nl.copy(wide)

    findings = kl.check(kernel_of(body), X, target="trn2")
    assert findings and all("nc_matmul" in line_of(finding) for finding in findings)


def test_what_a_mask_hides_is_unwritten():
    @nki.jit
    def kernel(x, is_store_masked):
        out = nl.ndarray(x.shape, x.dtype, buffer=nl.shared_hbm)
        nl.store(out, nl.exp(nl.load(x, mask=P < 4)), mask=P < 4 if is_store_masked else None)
        return out

    assert [finding.code for finding in kl.check(kernel, X, False)] == ["uninitialized-read"]
    assert [finding.code for finding in kl.check(kernel, X, True)] == ["unwritten-output"]


def leaks_from_a_loop(x, tile):
    for _ in nl.affine_range(2):
        tile = tile + 1
    nl.exp(tile)


def changes_a_factor(x, tile):
    total, product = nl.zeros((16, 16), nl.float32, buffer=nl.psum), nisa.nc_matmul(tile, tile)
    total += product
    tile[...] = 0
    nl.copy(product)


@pytest.mark.parametrize(
    ("body", "code", "severity"),
    [
        (leaks_from_a_loop, "outside-kernel", "warning"),
        (lambda x, t: nl.exp(t[3:4]), "illegal-operand", "warning"),
        (lambda x, t: t + t[0:1], "illegal-operand", "warning"),
        (lambda x, t: nl.store(x, t), "bad-argument", "warning"),
        (lambda x, t: nl.zeros((4, 4), nl.float32, buffer=nl.hbm), "unsupported", "warning"),
        (changes_a_factor, "unsupported", "error"),
    ],
)
def test_what_the_older_compiler_refuses(body, code, severity):
    assert {(finding.code, finding.severity) for finding in kl.check(kernel_of(body), X)} == {(code, severity)}


def test_arguments_that_may_be_written():
    @nki.jit
    def annotated(x: nt.mutable_tensor):
        nl.store(x, 2.0)
        return x

    assert not kl.check(annotated, X) and not kl.check(nki.jit(lambda x: nl.store(x, 2.0)), X)


def test_instances_that_write_the_same_place():
    assert not kl.check(kernel_of(lambda x, t: None)[2], X)
    (finding,) = kl.check(kernel_of(lambda x, t: t.__iadd__(nl.program_id(0)))[2], X)
    assert (finding.code, finding.severity) == ("race", "warning") and "nl.store(out" in line_of(finding)


@pytest.mark.parametrize(
    ("outer", "inner", "is_reported"),
    [
        (nl.affine_range, nl.affine_range, True),
        (nl.sequential_range, nl.affine_range, False),
        (range, nl.affine_range, False),
        (nl.affine_range, range, True),
    ],
)
def test_passes_that_write_the_same_place(outer, inner, is_reported):
    def body(x, tile):
        scratch = nl.ndarray((2, 8, 16), nl.float32, buffer=nl.hbm)
        for _ in outer(2):
            for j in inner(2):
                nl.store(scratch[j], tile)

    assert [finding.code for finding in kl.check(kernel_of(body), X)] == ["race"] * is_reported


def test_a_tile_is_no_result_outside_the_simulator():
    with pytest.raises(kl.KernelError, match="bad-result"):
        nki.jit(lambda x: nl.load(x))(X)
    np.testing.assert_array_equal(nki.simulate_kernel(lambda x: nl.load(x), X), X)


def test_a_check_is_off_for_a_block_that_ends_before_the_instruction_is_emitted():
    def body(x, tile):
        with kl.options(checks={"illegal-operand": "off"}):
            nl.exp(tile[3:4])

    assert not kl.check(kernel_of(body), X)


def test_the_annotation_of_a_local_variable_is_checked():
    def body(x, tile):
        rows, columns = tile.shape
        sums: nt.tensor[rows] = nl.sum(tile, axis=1)
        right: nt.tensor[rows, columns] = tile - nl.exp(sums)
        wrong_call: nt.tensor[columns, rows] = nl.exp(right)
        wrong_operator: nt.tensor[rows, 2 * columns] = wrong_call + 1
        tile[...] = wrong_operator

    findings = kl.check(kernel_of(body), X)
    assert [(each.severity, line_of(each).split()[0]) for each in findings] == [
        ("warning", "wrong_call:"),
        ("warning", "wrong_operator:"),
    ]


def placed(address, make=nl.ndarray):
    return make((8, 16), nl.float32, buffer=nki.compiler.sbuf.mod_alloc(base_addr=address))


@pytest.mark.parametrize(
    ("value", "words"),
    [
        (lambda t: nisa.activation(nl.exp, t, bias=t[:, 0]), None),
        (lambda t: nl.zeros((8, 16), nl.float32), None),
        (lambda t: t + nl.ones((8, 16), nl.float32), "no address"),
        (lambda t: placed(64, nl.ones), "initial value"),
        (lambda t: nl.exp(t), "no bias"),
        (lambda t: nisa.activation(nl.exp, t), "no bias"),
        (lambda t: nl.matmul(t[:, :8], t), "transpose"),
        (lambda t: nl.store(nl.ndarray((8, 16), nl.float32, buffer=nl.hbm), t) or 0, "no result"),
    ],
)
def test_what_direct_allocation_rules_out(value, words):
    @nki.jit
    def kernel(x):
        out, tile = nl.ndarray(x.shape, x.dtype, buffer=nl.shared_hbm), placed(0)
        tile[...] = nl.load(x)
        tile[...] = value(tile)
        nl.store(out, tile)
        return out

    findings = kl.check(kernel, X)
    assert [(each.severity, words in each.message) for each in findings] == [("warning", True)] * bool(words)
    assert not kl.check(nki.compiler.force_auto_alloc(kernel), X)
