"""A cached trace is used only while everything that the kernel read is as it was."""

import builtins
import collections
import dataclasses
import enum
import functools
import os
import sys
import time
import types

import numpy as np
import pytest

import kernellang as kl
import kernellang.language as nl
import stdlib_kernels
from kernellang.runtime import cache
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
    ("", "os.path.expandvars('$KERNEL_SIZE')", "os.environ['KERNEL_SIZE'] = '2'"),
    ("import threading; A = threading.local(); A.b = 1", "A.b", "A.b = 2"),
    ("import threading\nclass L(threading.local): b = 1\nA = L()", "A.b", "A.b = 2"),
    ("A = kl.device_put(np.ones(1, 'f4'))", "A[0]", "kl.compile(lambda a: a + 1, A, donate='a')(A)"),
    ("import logging; A = logging.Logger('a', 1)", "A.getEffectiveLevel()", "A.setLevel(2)"),
    ("import builtins; builtins.KERNEL_SIZE = 1", "KERNEL_SIZE", "builtins.KERNEL_SIZE = 2"),
    ("import sys; sys.KERNEL_SIZE = 1", "sys.KERNEL_SIZE", "sys.KERNEL_SIZE = 2"),
    ("class A:\n __slots__ = ('b',)\na = A(); a.b = [1]", "a.b[0]", "a.b[0] = 2"),
]


@pytest.fixture
def notebook_with(monkeypatch, tmp_path):
    """Makes a module whose `kernel` prints when it is traced, and gives the value of an expression."""

    def make(definitions, expression):
        settings, notebook = types.ModuleType("settings"), types.ModuleType("notebook")
        exec("SIZE = 1\ndef size(): return SIZE", vars(settings))
        monkeypatch.setitem(sys.modules, "settings", settings)
        monkeypatch.setitem(sys.modules, "notebook", notebook)
        monkeypatch.setitem(os.environ, "KERNEL_SIZE", "1")
        for module in (builtins, sys):
            monkeypatch.setattr(module, "KERNEL_SIZE", 1, raising=False)
        notebook.FILE = tmp_path / "size.txt"
        notebook.FILE.write_text("1")
        kernel = f"@kl.jit\ndef kernel():\n print('traced')\n return int({expression})"
        exec(f"{PRELUDE}\n{definitions}\n{kernel}", vars(notebook))
        return notebook

    return make


@pytest.mark.parametrize(("definitions", "expression", "change"), CHANGES)
def test_a_change_to_what_the_kernel_reads_retraces(definitions, expression, change, notebook_with, capsys):
    notebook = notebook_with(definitions, expression)
    assert (notebook.kernel(), notebook.kernel()) == (1, 1)
    exec(change, vars(notebook))
    assert (notebook.kernel(), notebook.kernel()) == (2, 2)
    assert capsys.readouterr().out == "traced\n" * 2


@pytest.mark.parametrize(
    ("definitions", "expression"),
    [
        ("import time", "time.time_ns()"),
        ("from time import monotonic as now", "now()"),
        ("import datetime", "datetime.datetime.now().microsecond"),
        ("def f():\n import random as r\n return r.random()", "f()"),
        ("def f():\n from numpy.random import rand\n return rand()", "f()"),
        ("def f():\n import numpy as xp\n return xp.loadtxt(FILE)", "f()"),
        ("from random import random", "random()"),
        ("", "np.random.rand()"),
        ("A = np.random.default_rng(0)", "A.integers(9)"),
        ("A = types.SimpleNamespace(rng=np.random.RandomState(0))", "A.rng.randint(9)"),
        ("", "os.urandom(1)[0]"),
        ("", "FILE.read_text()"),
        ("def f():\n with open(FILE) as file: return file.read()", "f()"),
        ("", "np.loadtxt(str(FILE))"),
        ("", "os.path.getsize(FILE)"),
        ("import itertools; A = itertools.count()", "next(A)"),
        ("A = (n for n in range(9))", "next(A)"),
        ("import io; A = io.StringIO('1')", "A.getvalue()"),
        ("import ctypes; A = ctypes.c_int(1)", "A.value"),
        ("import threading; A = threading.Event()", "A.is_set()"),
        ("import queue; A = queue.SimpleQueue()", "A.qsize()"),
        ("import time\nclass A:\n @property\n def size(self): return time.time()\na = A()", "a.size"),
        ("A = [1, 2, 3]", "A.pop()"),
        ("def f(xp): return xp.random.rand()", "f(np)"),
        ("A = types.SimpleNamespace(xp=np)\ndef f(a): return a.xp.random.rand()", "f(A)"),
        ("", "getattr(np, 'random').rand()"),
        ("", "len(FILE.cwd().name)"),
        ("class A:\n def __init__(self): self.size = np.random.rand()\nclass B(A): pass", "B().size"),
        ("class A:\n def __init__(self): self.size = np.random.rand()\na = A()", "type(a)().size"),
        ("A = {}", "A.setdefault(len(A), len(A))"),
        ("A = collections.Counter()\ndef f():\n A['step'] += 1\n return A['step']", "f()"),
        ("def f():\n f.step = getattr(f, 'step', 0) + 1\n return f.step", "f()"),
        ("def f(seen=[]):\n seen.append(1)\n return len(seen)", "f()"),
        ("A = 0\ndef f():\n global A\n A += 1\n return A", "f()"),
        ("A = {'step': 0}\ndef f():\n A['step'] += 1\n return A['step']", "f()"),
        ("class A:\n n = 0\n def f(self):\n  type(self).n += 1\n  return self.n", "A().f()"),
    ],
)
def test_a_kernel_that_reads_what_cannot_be_watched_is_traced_each_time(definitions, expression, notebook_with, capsys):
    kernel = notebook_with(definitions, expression).kernel
    for _ in range(3):
        kernel()
    assert capsys.readouterr().out == "traced\n" * 3


def test_the_constructor_of_an_argument_may_read_a_clock(capsys):
    class Settings:
        def __init__(self):
            self.size, self.made = 1, time.time()

    @kl.jit
    def kernel(settings):
        print("traced")
        return settings.size

    settings = Settings()
    assert kernel(settings) == kernel(settings) == 1 and capsys.readouterr().out == "traced\n"


def test_a_trace_is_kept_once_its_memo_is_full(notebook_with, capsys):
    kernel = notebook_with("A = {}", "A.setdefault('size', 1)").kernel
    assert [kernel() for _ in range(4)] == [1] * 4 and capsys.readouterr().out == "traced\n" * 2


@pytest.mark.parametrize(
    ("definitions", "expression"),
    [
        ("", "np.prod([1]) + len([nl.load, np.float32, np.dtype('f4'), np.finfo('f4').max])"),
        ("import logging; A = logging.getLogger('a')", "A.debug('time and random') or 1"),
        ("import enum, math\nclass A(enum.IntFlag): B = 1", "math.ceil(A.B | A(1))"),
        ("import re, sys, typing; A = re.compile('a')", "sys.stderr.write('') + len([A, typing.Optional[int]])"),
        ("import jax.numpy as jnp; A = jnp.ones(1)", "A.size + jnp.dtype(jnp.bfloat16).itemsize"),
        ("class A:\n size = 1\n rng = np.random.default_rng()\n def save(self): open('a')", "A().size"),
        ("A = collections.namedtuple('A', 'size')(1)", "A.size + len(os.path.join('a', FILE.name))"),
        ("@functools.cache\ndef f(): return 1", "f()"),
        ("import pydantic\nclass B(pydantic.BaseModel): size: int = 1\nA = B()", "A.size"),
        ("class B:\n def __init__(self): self.size = np.random.randint(1, 2)\nA = B()", "A.size"),
        ("A = []", "A.append(1) or 1"),
        ("A = 0\ndef f():\n global A\n A += 1", "f() or 1"),
        ("A = types.SimpleNamespace(calls=[0], size=1)\ndef f(): A.calls[0] += 1", "f() or A.size"),
    ],
)
def test_ordinary_state_and_a_count_of_traces_leave_the_trace_in_the_cache(
    definitions, expression, notebook_with, capsys
):
    kernel = notebook_with(definitions, expression).kernel
    assert kernel() == kernel() and capsys.readouterr().out == "traced\n"


def test_a_random_generator_given_as_an_argument_is_drawn_from_at_each_launch():
    kernel, ours, theirs = kl.jit(lambda rng: rng.random()), np.random.default_rng(0), np.random.default_rng(0)
    assert [kernel(ours) for _ in range(3)] == [theirs.random() for _ in range(3)]


def test_the_library_is_traced_once(caplog):
    with caplog.at_level("INFO", "kernellang.cache"):
        for name in stdlib_kernels.__all__:
            if isinstance(kernel := getattr(stdlib_kernels, name), type(stdlib_kernels.matmul)):
                kl.jit(lambda given: None)(kernel)
        kl.jit(lambda: os.getpid())()
    assert [record.args[1] for record in caplog.records] == [repr(os.getpid)]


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


@pytest.mark.parametrize(("options", "traces"), [({}, 2), ({"nan": True}, 3)])
def test_the_cache_weighs_a_trace_by_what_it_holds(options, traces, monkeypatch, capsys):
    """The `nan` check inlines the calls, and keeps the result."""

    @kl.function
    def scaled(tile):
        for _ in range(20):
            tile[...] = nl.multiply(tile, 1.0)

    @kl.jit
    def kernel(x, passes):
        print("traced")
        tile = nl.load(x)
        for _ in range(passes):
            scaled(tile)
        return stored(tile)

    kl.clear_cache()
    monkeypatch.setattr(cache, "MAX_OPERATIONS", 300)
    with kl.options(**options):
        for passes in (20, 21, 20):
            kernel(np.ones((2, 2), np.float32), passes)
    assert capsys.readouterr().out.count("traced") == traces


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
