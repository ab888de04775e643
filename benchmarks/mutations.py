"""The mutation study: break correct kernels in one place each, and count what the checks catch without a reference.

    python -m benchmarks.mutations [--missed]

A mutant changes the result if, with the checks off, it differs from the original's, with the cores run in either order.
It is a memory fault if it goes out of bounds, if the two orders differ, or if unwritten memory's NaN shows. It is
caught if a launch with the default options raises or warns. Mutants are made by rule from the syntax tree, at every
place where a rule applies.
"""

import ast
import collections
import contextlib
import copy
import inspect
import sys
import warnings
from typing import NamedTuple
from unittest import mock

import numpy as np

import kernellang as kl
import kernellang.language as nl
from benchmarks import mutation_subjects

UNCHECKED = dict.fromkeys(["race", "uninitialized-read", "unwritten-output", "overwritten-tile", "capacity"], "off")


def expression(text):
    return ast.parse(text, mode="eval").body


def callee(node):
    return ast.unparse(node.func) if isinstance(node, ast.Call) else None


def drop(*names):
    def rule(node):
        if isinstance(node, ast.Expr) and callee(node.value) in names:
            yield ast.Pass()

    return rule


def swap(replacements):
    def rule(node):
        if isinstance(node, ast.expr) and ast.unparse(node) in replacements:
            yield expression(replacements[ast.unparse(node)])

    return rule


def skip_a_fill(node):
    yield from drop("nisa.memset")(node)
    if callee(node) in ("nl.zeros", "nl.ones", "nl.full"):
        yield expression(f"nl.ndarray({ast.unparse(node.args[0])}, {ast.unparse(node.args[-1])})")


def skip_a_reset(node):
    yield from swap({"nisa.reduce_cmd.reset_reduce": "nisa.reduce_cmd.reduce"})(node)
    if callee(node) == "nisa.nc_matmul":
        yield ast.Call(node.func, node.args, [ast.keyword("accumulate", ast.Constant(True))])


def skip_a_tile(node):
    if callee(node) == "range":
        yield from (expression(f"{ast.unparse(node)}[{kept}]") for kept in ("1:", ":-1"))
    elif callee(node) == "nl.dynamic_range":
        start, stop, step = map(ast.unparse, node.args)
        yield expression(f"nl.dynamic_range({start} + {step}, {stop}, {step})")
        yield expression(f"nl.dynamic_range({start}, {stop} - {step}, {step})")


def shift_an_offset(node):
    """Either way, and backward only where that stays inside the tensor."""
    if callee(node) == "nl.ds":
        start, size = map(ast.unparse, node.args)
        for shifted in (f"({start}) + 1", f"({start}) - 1", f"max(({start}) - 1, 0)"):
            yield expression(f"nl.ds({shifted}, {size})")


def shorten_a_tile(node):
    if callee(node) == "min" or (isinstance(node, ast.BinOp) and isinstance(node.op, ast.FloorDiv)):
        yield expression(f"{ast.unparse(node)} - 1")


def forget_the_edge(node):
    if callee(node) == "min":
        yield node.args[0]


def overlap_an_address(node):
    if isinstance(node, ast.keyword) and node.arg == "address":
        partition, byte = map(ast.unparse, node.value.elts)
        yield ast.keyword("address", expression(f"({partition}, ({byte}) // 4)"))


RULES = {
    "drop a barrier": drop("nisa.core_barrier"),
    "skip a fill": skip_a_fill,
    "skip a reset": skip_a_reset,
    "skip a transfer": drop("nisa.dma_copy", "nisa.sendrecv", "nl.store"),
    "skip a tile": skip_a_tile,
    "shift an offset": shift_an_offset,
    "shorten a tile": shorten_a_tile,
    "forget the ragged edge": forget_the_edge,
    "ignore the core's number": swap({"nl.program_id(0)": "0", "nl.num_programs(0)": "1"}),
    "overlap an address": overlap_an_address,
    "swap an operator": swap({"nl.add": "nl.subtract", "nl.subtract": "nl.add", "nl.multiply": "nl.add"}),
}


class Outcome(NamedTuple):
    kind: str
    place: str
    changes_result: bool
    is_memory_fault: bool
    code: str | None


class _Replace(ast.NodeTransformer):
    def __init__(self, old, new):
        self.old, self.new = old, new

    def visit(self, node):
        return self.new if node is self.old else self.generic_visit(node)


def mutants(function, rule):
    original = ast.parse(inspect.getsource(function))
    for number, node in enumerate(ast.walk(original)):
        for replacement in rule(node):
            tree = copy.deepcopy(original)
            tree = _Replace(list(ast.walk(tree))[number], replacement).visit(tree)
            scope = dict(function.__globals__)
            exec(compile(ast.unparse(tree), f"<mutant of {function.__name__}>", "exec"), scope)
            place = f"{function.__name__}, line {node.lineno}: {ast.unparse(node)} -> {ast.unparse(replacement)}"
            yield place, scope[function.__name__]


@contextlib.contextmanager
def cores_swapped():
    """The simulator lets core 0 go first. Giving each core the other's number lets the other go first."""
    program_id, sendrecv = nl.program_id, kl.isa.sendrecv
    with (
        mock.patch.object(nl, "program_id", lambda axis: 1 - program_id(axis)),
        mock.patch.object(
            kl.isa, "sendrecv", lambda src, dst, to, origin, pipe: sendrecv(src, dst, 1 - to, 1 - origin, pipe)
        ),
    ):
        yield


def launch(function, cores, arrays):
    kl.clear_cache()
    with warnings.catch_warnings():
        warnings.simplefilter("error", kl.KernelWarning)
        return kl.jit(function)[cores](*(array.copy() for array in arrays))


def agree(left, right):
    """NaN agrees with nothing, not even itself."""
    return left.shape == right.shape and np.allclose(left, right, rtol=1e-4, atol=1e-4)


def symptoms(function, cores, arrays, expected):
    """Whether the result changes, and whether by a race, an index out of bounds or unwritten memory."""
    results = []
    for order in (contextlib.nullcontext, cores_swapped)[:cores]:
        try:
            with kl.options(checks=UNCHECKED), order():
                results.append(launch(function, cores, arrays))
        except kl.KernelError as fault:
            return True, fault.code == "out-of-bounds"
    return not all(agree(result, expected) for result in results), not agree(results[0], results[-1])


def caught_as(function, cores, arrays):
    try:
        launch(function, cores, arrays)
    except (kl.KernelError, kl.KernelWarning) as fault:
        return fault.code
    return None


def study():
    for function, cores, arrays, expected in mutation_subjects.subjects():
        assert not any(symptoms(function, cores, arrays, expected)), f"{function.__name__} is wrong as it stands"
        assert caught_as(function, cores, arrays) is None, f"a false alarm in {function.__name__}"
        for kind, rule in RULES.items():
            for place, mutant in mutants(function, rule):
                yield Outcome(kind, place, *symptoms(mutant, cores, arrays, expected), caught_as(mutant, cores, arrays))


def report(outcomes):
    print("| Mutation | Mutants | Change the result | Caught | As |\n|---|---|---|---|---|")
    for kind in (*RULES, "all"):
        ours = [outcome for outcome in outcomes if kind in (outcome.kind, "all")]
        changed = [outcome for outcome in ours if outcome.changes_result]
        codes = collections.Counter(outcome.code for outcome in changed if outcome.code)
        listed = ", ".join(f"{count} `{code}`" for code, count in codes.most_common() if kind != "all")
        print(f"| {kind} | {len(ours)} | {len(changed)} | {codes.total()} | {listed} |")
    faults = [outcome for outcome in outcomes if outcome.is_memory_fault]
    print(f"\nOf the {len(faults)} memory faults, {sum(bool(outcome.code) for outcome in faults)} are caught.")
    harmless = [outcome for outcome in outcomes if not outcome.changes_result]
    alarms = [outcome for outcome in harmless if outcome.code]
    print(f"Of the {len(harmless)} mutants that leave the result as it was, the checks report {len(alarms)}.")
    if "--missed" in sys.argv:
        for outcome in outcomes:
            if outcome.changes_result != bool(outcome.code):
                print(f"{outcome.code or 'missed'}: {outcome.kind}: {outcome.place}")


if __name__ == "__main__":
    report(list(study()))
