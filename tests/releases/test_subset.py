import cProfile
import functools
import sys
import textwrap

import numpy as np
import pytest

import kernellang as kl
import kernellang.language as nl
from tests.checks.findings import lines_of

X = np.ones((128, 8), np.float32)


def warned(kernel, *args, release="0.5"):
    with kl.options(nki=release):
        findings = kl.check(kernel, X, *args)
    assert all((each.code, each.severity) == ("nki-release", "warning") for each in findings), findings
    return [lines_of(each)[0] for each in findings]


def kernel_of(body, folder):
    path, names = folder / "kernel.py", {"nl": nl}
    path.write_text(f"def kernel(x):\n{textwrap.indent(body, '    ')}\n")
    exec(compile(path.read_text(), path, "exec"), names)
    return names["kernel"]


@pytest.mark.parametrize(
    "body",
    [
        "try:\n    pass\nfinally:\n    pass",
        "if not x.shape: raise ValueError",
        "del x",
        "global y",
        "import math",
        "def inner(): pass",
        "for i in range(2): pass\nelse: pass",
        "with nl.no_reorder() as block: pass",
        "f = lambda: 0",
        "y = [i for i in range(2)]",
        "y = sum(i for i in range(2))",
        "y = {1, 2}",
        "(y := 1)",
        "max(*x.shape)",
        "y = {0: 1}",
        "y = x.ndim is True",
    ],
)
def test_a_parser_warns_and_the_tracer_does_not(body, tmp_path):
    kernel = kernel_of(body, tmp_path)
    assert warned(kernel) == [body.partition("\n")[0]]
    assert warned(kernel, release="0.7") == []
    assert kl.check(kernel, X) == []


def test_what_the_parser_takes(tmp_path):
    body = """assert x is not None and 1 in (1, 2), f"{x.shape}"
sizes = {"rows": 1 if x.ndim else 2, x.name: [3]}
while sizes["rows"]:
    break
with nl.no_reorder():
    print(end="")"""
    assert warned(kernel_of(body, tmp_path)) == []


def sizes(shape):
    return [size // 2 for size in shape]


def never_called():
    raise ValueError


class Plain:
    def rows(self):
        return 1


class Record(nl.NKIObject):
    def rows(self):
        return 1


def test_only_the_helpers_that_are_called_count():
    def kernel(x):
        if x.ndim > 2:
            never_called()
        np.prod(sizes(x.shape))
        Plain().rows() + Record().rows()

    assert warned(kl.jit(kernel)[2]) == ["return [size // 2 for size in shape]", "def rows(self):"]


def test_a_loop_body_is_a_def_that_06_takes():
    def kernel(x):
        def body(i):
            del i

        nl.fori_loop(0, 2, body)

    assert warned(kernel, release="0.6") == ["del i"]


def test_signatures_and_arguments_from_03_on():
    def kernel(x, order, *, flag=True):
        pass

    assert len(warned(kernel, [0, 1])) == 2
    assert len(warned(kernel, (0, 1))) == 1
    assert warned(kernel, [0, 1], release="0.2") == []


def test_the_parser_looks_through_a_decorator():
    def kernel(x):
        nl.load(x)

    @functools.wraps(kernel)
    def wrapper(*args, **kwargs):
        return kernel(*args, **kwargs)

    assert warned(wrapper) == []


def test_a_block_silences_its_own_lines_and_its_helpers():
    def kernel(x):
        with kl.options(checks={"nki-release": "off"}):
            sizes({1, 2})
        max({3, 4})

    assert warned(kernel) == ["max({3, 4})"]


def test_a_profiler_is_put_back():
    with cProfile.Profile():
        before = sys.getprofile()
        assert warned(lambda x: sizes(x.shape)) == ["return [size // 2 for size in shape]"]
        assert sys.getprofile() is before
