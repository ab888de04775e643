"""A cached trace is used only while everything that the kernel read is as it was."""

import collections
import dataclasses
import enum
import functools
import os
import sys
import types

import numpy as np
import pytest

import kernellang as kl
import kernellang.language as nl
from kernellang.tracing import cache
from tests.tiles import stored

PRELUDE = """
import collections, dataclasses, functools, os, types
import numpy as np
import kernellang as kl
import kernellang.language as nl
import settings
"""

# What the module defines, the expression that the kernel evaluates (to 1), and a change that makes it 2.
CHANGES = [
    ("A = 1", "A", "A = 2"),
    ("", "abs(-1)", "abs = lambda value: 2"),
    ("def f(): return 1", "f()", "def f(): return 2"),
    ("A = 1\ndef g(): return A\ndef f(): return g()", "f()", "A = 2"),
    ("def f(a=1): return a", "f()", "f.__defaults__ = (2,)"),
    ("def f(*, a=1): return a", "f()", "f.__kwdefaults__['a'] = 2"),
    ("def f(): return 1", "f()", "f.__code__ = (lambda: 2).__code__"),
    ("def f(): return f.a\nf.a = 1", "f()", "f.a = 2"),
    ("def make(a):\n return lambda: a\nf = make(1)", "f()", "f.__closure__[0].cell_contents = 2"),
    ("A = 1\n@kl.jit\ndef f(): return A", "f()", "A = 2"),
    ("A = 1\nf = functools.partial(lambda b: A * b, 1)", "f()", "A = 2"),
    ("A = 1", "[A for _ in range(1)][0]", "A = 2"),
    ("A = 1", "globals()['A']", "A = 2"),
    ("A = {'k': [1]}", "A['k'][0]", "A['k'][0] = 2"),
    ("A = [0]", "len(A)", "A.append(0)"),
    ("A = collections.deque([1])", "A[0]", "A.appendleft(2)"),
    ("A = np.ones(3)", "A[2]", "A[2] = 2"),
    ("A = types.SimpleNamespace(size=1)", "A.size", "A.size = 2"),
    ("A = types.SimpleNamespace()", "getattr(A, 'size', 1)", "A.size = 2"),
    ("class A: size = 1", "A.size", "A.size = 2"),
    ("class A: size = 1\nclass B(A): pass\nb = B()", "b.size", "A.size = 2"),
    ("class A:\n @property\n def size(self): return B\na = A(); B = 1", "a.size", "B = 2"),
    ("@dataclasses.dataclass(slots=True)\nclass A: size: int\na = A(1)", "a.size", "a.size = 2"),
    ("a = nl.NKIObject(size=1)", "a.size", "a.size = 2"),
    ("", "settings.SIZE", "settings.SIZE = 2"),
    ("name = 'SI' + 'ZE'.upper()", "getattr(settings, name)", "settings.SIZE = 2"),
    ("", "settings.size()", "settings.SIZE = 2"),
    ("def f():\n from settings import SIZE\n return SIZE", "f()", "settings.SIZE = 2"),
    ("A = 1\nclass B:\n @functools.cached_property\n def size(self): return A", "B().size", "A = 2"),
    ("A = 1\nf = functools.singledispatch(abs)\nf.register(int, lambda a: A)", "f(0)", "A = 2"),
    ("A = 1\nf = np.vectorize(lambda a: A)", "f(0)", "A = 2"),
    ("A = types.SimpleNamespace(b={'c': 1}); key = 'b'", "getattr(A, key)['c']", "A.b['c'] = 2"),
    ("A = types.SimpleNamespace(b=np.ones(5000))", "A.b[-1]", "A.b[-1] = 2"),
    ("import operator; f = operator.attrgetter('SIZE')", "f(settings)", "settings.SIZE = 2"),
    ("import importlib", "importlib.import_module('settings').SIZE", "settings.SIZE = 2"),
    ("import configparser; A = configparser.ConfigParser(); A['s'] = {'n': 1}", "A['s']['n']", "A['s']['n'] = '2'"),
    ("import contextvars; A = contextvars.ContextVar('A', default=1)", "A.get()", "A.set(2)"),
    ("import array; A = array.array('i', [1])", "A[0]", "A[0] = 2"),
    ("A = {'k': 1}; B = A.values()", "sum(B)", "A['k'] = 2"),
    ("class M(type): size = 1\nclass A(metaclass=M): pass", "A.size", "M.size = 2"),
    ("A = {'__name__': 'wave', 'B': 1}; f = eval('lambda: B', A); del A", "f()", "f.__globals__['B'] = 2"),
    ("from os import environ as A", "A['KERNEL_SIZE']", "A['KERNEL_SIZE'] = '2'"),
    ("", "os.getenv('KERNEL_SIZE')", "os.environ['KERNEL_SIZE'] = '2'"),
    ("", "int(os.environ['KERNEL_SIZE'])", "os.environ['KERNEL_SIZE'] = '2'"),
]


@pytest.mark.parametrize(("definitions", "expression", "change"), CHANGES)
def test_a_change_to_what_the_kernel_reads_retraces(definitions, expression, change, monkeypatch, capsys):
    settings = types.ModuleType("settings")
    exec("SIZE = 1\ndef size(): return SIZE", vars(settings))
    monkeypatch.setitem(sys.modules, "settings", settings)
    monkeypatch.setitem(os.environ, "KERNEL_SIZE", "1")
    notebook = types.ModuleType("notebook")
    monkeypatch.setitem(sys.modules, "notebook", notebook)
    exec(
        f"{PRELUDE}\n{definitions}\n@kl.jit\ndef kernel():\n print('traced')\n return int({expression})", vars(notebook)
    )
    assert (notebook.kernel(), notebook.kernel()) == (1, 1)
    exec(change, vars(notebook))
    assert (notebook.kernel(), notebook.kernel()) == (2, 2)
    assert capsys.readouterr().out == "traced\n" * 2


class Colour(enum.Enum):
    RED = 1
    BLUE = 2


@dataclasses.dataclass
class Settings:
    sizes: list


Pair = collections.namedtuple("Pair", "left right")


def test_constants_are_told_apart_by_type_and_value(capsys):
    def constants():
        numbers = [1, 1.0, True, np.float32(1), np.int8(1), 0.0, -0.0, float("nan"), 1j, "1", b"1", None]
        containers = [(1, 2), [1, 2], Pair(1, 2), (1, 2.0), {1, 2}, {"a": 1}, {"a": True}, slice(1, 2), range(1, 2)]
        return [*numbers, *containers, *Colour, Settings([1]), Settings([2]), nl.float32, np.float32, nl.exp, nl.log]

    @kl.jit
    def describe(value):
        print("traced")
        return repr(value)

    for _ in range(2):
        assert [describe(value) for value in constants()] == list(map(repr, constants()))
    assert capsys.readouterr().out == "traced\n" * len(constants())


def test_a_constant_that_was_changed_in_place_retraces():
    kernel, settings, queue = (
        kl.jit(lambda given: sum(getattr(given, "sizes", given))),
        Settings([1]),
        collections.deque([1]),
    )
    assert (kernel(settings), kernel(queue)) == (1, 1)
    settings.sizes.append(2)
    queue.append(4)
    assert (kernel(settings), kernel(queue)) == (3, 5)


def test_a_function_given_as_an_argument_is_watched_too():
    factor = [1]
    kernel, function = kl.jit(lambda f: f()), functools.partial(lambda scale: scale * factor[0], 10)
    assert kernel(function) == 10
    factor[0] = 2
    assert kernel(function) == 20


def test_one_cores_change_to_a_constant_does_not_reach_the_next():
    settings = Settings([1, 2])
    assert kl.jit(lambda given: given.sizes.pop())[2](settings) == 2 and settings.sizes == [1, 2]


def test_a_method_can_be_a_kernel():
    @dataclasses.dataclass
    class Layer:
        scale: float

        @kl.jit
        def __call__(self, x):
            return stored(nl.multiply(nl.load(x), self.scale))

    layer, x = Layer(2.0), np.ones((1, 1), np.float32)
    assert layer(x) == 2
    layer.scale = 3.0
    assert layer(x) == 3


def test_the_cache_is_bounded_and_can_be_cleared(capsys):
    kernel = kl.jit(lambda size: print(size))
    for size in (0, 0, *range(1, cache.MAX_TRACES + 1), 0, 0):
        kernel(size)
    kl.clear_cache()
    kernel(0)
    assert capsys.readouterr().out.split().count("0") == 3


def test_patching_a_library_function_retraces(monkeypatch):
    kernel = kl.jit(lambda: len(nl.affine_range(3)))
    assert kernel() == 3
    monkeypatch.setattr(nl, "affine_range", lambda stop: [0])
    assert kernel() == 1


def test_the_attributes_of_a_containers_subclass_are_kept_and_watched():
    class Sizes(list):
        def __init__(self, extra):
            super().__init__([1])
            self.extra = extra

    kernel = kl.jit(lambda sizes: sizes[0] + sizes.extra)
    assert (kernel(Sizes(1)), kernel(Sizes(2))) == (2, 3)


def test_an_array_that_the_kernel_makes_in_python_is_new_on_each_launch():
    kernel = kl.jit(lambda: np.zeros(2))
    kernel()[0] = 5
    assert not kernel().any()
