"""What no guard can watch: clocks, random generators, files, iterators, and the state of objects written in C.

A kernel that can reach one of these is traced again at every launch.
"""

from __future__ import annotations

import array
import collections
import contextvars
import functools
import operator
import os
import re
import sys
import threading
import types
import weakref
from collections.abc import MappingView, Set
from typing import Any

import numpy as np

from kernellang.tracing.packages import is_library
from kernellang.tracing.trees import is_written_in_c

# Modules of which every function and class reads something outside Python's objects.
_MODULES = re.compile(
    r"_?(time|timeit|random|secrets|uuid|gc|resource|locale|getpass|posix|nt|ctypes|mmap|multiprocessing|subprocess"
    r"|socket|ssl|http|urllib\.request|sqlite3|shelve|dbm|tempfile|glob|shutil|fileinput|linecache|pkgutil|runpy"
    r"|zipfile|tarfile|gzip|bz2|lzma|importlib\.resources|(numpy|torch)\.random|torch\.distributions"
    r"|scipy\.(io|stats)|jax\._src\.config)(\..*)?"
)
# In other modules, by package, the functions that do.
_FUNCTIONS = {
    package: re.compile(names)
    for package, names in {
        "builtins": "input",
        "sys": "get.*",
        "io": "open|FileIO",
        "codecs": "open",
        "os": "walk|fwalk|popen|fdopen",
        "genericpath": "exists|lexists|isfile|isdir|islink|get.*",
        "threading": "current_thread|active_count",
        "thread": "get_ident|get_native_id",
        "decimal": "getcontext",
        "numpy": "load|loadtxt|genfromtxt|fromfile|memmap|open_memmap|get_printoptions|geterr",
        "jax": "load|fromfile",
        "torch": "load|from_file|_?rand.*|normal|bernoulli|multinomial|poisson|get_default_.*|is_.*_enabled",
    }.items()
}
# By the package of a class, the methods that do.
_METHODS = {
    "pathlib": {"open", "read_text", "read_bytes", "exists", "is_file", "is_dir", "stat", "iterdir", "glob", "rglob"}
    | {"cwd", "home", "resolve", "absolute", "expanduser", "readlink"},
    "datetime": {"now", "utcnow", "today"},
    "configparser": {"read"},
    "torch": {"uniform_", "normal_", "random_", "bernoulli_", "exponential_"},
}
# Types written in C that never change, or whose contents the guards follow.
_TRANSPARENT = (
    *(int, float, complex, str, bytes, range, slice, type, BaseException, re.Pattern, np.generic, np.dtype, np.ufunc),
    *(tuple, frozenset, list, set, dict, collections.deque, bytearray, array.array, memoryview, MappingView),
    *(types.MappingProxyType, types.SimpleNamespace, contextvars.ContextVar, weakref.ref, threading.local),
    *(types.FunctionType, types.MethodType, types.BuiltinFunctionType, types.CodeType, types.ModuleType),
    *(types.GetSetDescriptorType, types.MemberDescriptorType, types.MethodDescriptorType, types.MethodWrapperType),
    *(types.WrapperDescriptorType, types.ClassMethodDescriptorType, types.GenericAlias, types.UnionType),
    *(types.NoneType, types.EllipsisType, types.NotImplementedType, staticmethod, classmethod, property),
    *(functools.partial, operator.attrgetter, operator.itemgetter, operator.methodcaller),
    *(type(threading.Lock()), type(threading.RLock()), type(functools.cache(abs)), type(np.sum)),
)
_IMMUTABLE = re.compile(
    r"_?(datetime|decimal|struct|typing|abc|collections|jax|jaxlib|pydantic_core)\..*|torch\.(dtype|device|layout|[fi]info)"
)


def _package(module: str) -> str:
    return module.partition(".")[0].lstrip("_")


def is_volatile(value: Any, words: Set[str]) -> bool:
    """Whether using the value can give something new although nothing that the guards see has changed.

    `words` are the attributes that the kernel's code names.
    """
    if isinstance(value, types.ModuleType):
        return is_library(value.__name__) and bool(_MODULES.fullmatch(value.__name__))
    if isinstance(value, type | types.FunctionType | types.BuiltinFunctionType):
        return _reads_outside(value, words)
    if value is sys.stdout or value is sys.stderr:
        return False
    kind: type = type(value)
    return _hides_state(kind) or _reads_outside(kind, words)


def _reads_outside(function: Any, words: Set[str]) -> bool:
    module = function.__module__
    if not isinstance(module, str):  # a method written in C, whose object is judged
        return False
    if not is_library(module):
        return isinstance(function, types.BuiltinFunctionType) or (
            isinstance(function, type) and _hides_state(function)
        )
    names = _FUNCTIONS.get(_package(module))
    if (_MODULES.fullmatch(module) and function is not os.fspath) or (names and names.fullmatch(function.__name__)):
        return True
    return not words.isdisjoint(_METHODS.get(_package(module), ()))


@functools.lru_cache(maxsize=1024)
def _hides_state(kind: type) -> bool:
    package = _package(kind.__module__)
    if package in ("threading", "asyncio", "concurrent") or (package == "jax" and kind.__name__.endswith("Ref")):
        return True
    return any(
        is_written_in_c(base)
        and not issubclass(base, _TRANSPARENT)
        and not _IMMUTABLE.fullmatch(f"{base.__module__}.{base.__name__}")
        for base in kind.__mro__[:-1]
    )
