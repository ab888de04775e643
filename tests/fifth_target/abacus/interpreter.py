"""The core operations, each in a few lines of NumPy, with every element's address written out."""

import numpy as np
from scipy.special import erf

import kernellang as kl
from kernellang import extend
from kernellang.extend import View, ops

# The functions that have no decomposition. NumPy has most of them under the same name.
OTHERS = {"erf": erf, "where": lambda mask, yes, no: np.where(mask != 0, yes, no)}
NATIVE = {
    name: OTHERS.get(name) or getattr(np, name) for name, row in extend.FUNCTIONS.items() if not row.decomposition
}


def evaluate(expr, operands, compute):
    if isinstance(expr, int):
        return operands[expr]
    if expr[0] == "const":
        return np.array(expr[1]).astype(compute)
    return np.asarray(NATIVE[expr[0]](*(evaluate(each, operands, compute) for each in expr[1:]))).astype(compute)


def apply(name, *operands):
    return evaluate(extend.decompose((name, *range(len(operands))), NATIVE), operands, np.float32)


def narrow(values, dtype):
    if dtype.kind != "int":
        return values.astype(dtype.numpy)
    limits = np.iinfo(dtype.numpy)
    return np.clip(np.rint(np.nan_to_num(values.astype(np.float64))), limits.min, limits.max).astype(dtype.numpy)


def positions(shape, strides, offset):
    return offset + np.tensordot(strides, np.indices(shape), 1)


class Interpreter:
    def __init__(self, options):
        self.options, self.memory = options, {}

    def run(self, program, inputs):
        self.memory = {buffer: array.flatten() for buffer, array in zip(program.arguments, inputs, strict=True)}
        with np.errstate(all="ignore"):
            self.execute(program.schedule)
        return [self.read(buffer.whole()) for buffer in program.outputs]

    def execute(self, body):
        for op in body:
            getattr(self, type(op).__name__.lower())(op)

    def elements(self, view):
        buffer = view.storage
        if buffer not in self.memory:
            blank = np.nan if buffer.dtype.kind == "float" else extend.UNWRITTEN_INTEGER
            contents = np.full(buffer.size, blank) if buffer.data is None else buffer.data
            self.memory[buffer] = contents.astype(buffer.dtype.numpy).ravel()
        return self.memory[buffer].view(view.dtype.numpy)

    def read(self, view):
        return self.elements(view)[positions(view.shape, view.strides, view.offset)]

    def widened(self, view):
        return self.read(view).astype(np.float32)

    def write(self, view, values):
        values = narrow(values, view.dtype) if values.dtype == np.float32 else values.astype(view.dtype.numpy)
        self.elements(view)[positions(view.shape, view.strides, view.offset)] = values

    def operand(self, operand, shape, compute):
        if isinstance(operand, ops.Iota):
            return positions(shape, operand.strides, operand.offset).astype(np.int32).astype(compute)
        if not isinstance(operand, View):
            return np.array(operand).astype(compute)
        values = self.read(operand)
        return (values if compute == np.float32 else values.view(f"u{values.itemsize}")).astype(compute)

    def copy(self, op):
        places, valid = [], np.ones(op.dst.shape, bool)
        for view in (op.dst, op.src):
            places.append(positions(view.shape, view.strides, view.offset))
            if (index := view.index) is not None:
                steps = self.read(index.values).astype(np.int64)
                places[-1], valid = places[-1] + steps * index.scale, (steps >= 0) & (steps < index.limit)
                if not index.skip and not valid.all():
                    self.options.report(extend.index_out_of_range(op.instruction, view, int(steps[~valid][0])))
        values = self.elements(op.src)[places[1][valid]]
        if op.src.dtype is not op.dst.dtype:
            values = narrow(values.astype(np.float32), op.dst.dtype)
        self.elements(op.dst)[places[0][valid]] = values

    def map(self, op):
        operands = [self.operand(each, op.dst.shape, op.compute.numpy) for each in op.operands]
        self.write(op.dst, evaluate(extend.decompose(op.expr, NATIVE), operands, op.compute.numpy))

    def reduce(self, op):
        axes = tuple(axis for axis, size in enumerate(op.dst.shape) if size == 1)
        source = self.operand(op.src, op.src.shape, op.compute.numpy)
        self.write(op.dst, NATIVE[op.function].reduce(source, axes, keepdims=True))

    def scan(self, op):
        state, states = self.widened(op.initial)[:, 0], []
        for first, second in zip(self.widened(op.first).T, self.widened(op.second).T, strict=True):
            inner = apply(op.inner, *(first, state)[:: -1 if op.reverse_inner else 1])
            state = apply(op.outer, *(inner, second)[:: -1 if op.reverse_outer else 1])
            states.append(state)
        self.write(op.dst, np.stack(states, 1))

    def matmul(self, op):
        product = self.widened(op.stationary).T @ self.widened(op.moving)
        self.write(op.dst, product + self.widened(op.dst) if op.accumulate else product)

    def sort(self, op):
        values = self.widened(op.src)
        order = np.argsort(-np.where(np.isnan(values), -np.inf, values), 1, stable=True)
        self.write(op.dst, order[:, : op.dst.shape[1]])

    def barrier(self, op):
        """The schedule is in a legal order already."""

    def loop(self, op):
        for _ in range(op.trips or self.options.max_trips):
            if len(going := {bool(self.read(view).any()) for view in op.conditions}) > 1:
                raise kl.KernelError(extend.cores_diverge(op.instruction))
            if going == {False}:
                return
            self.execute(op.body)
        if self.read(op.conditions[0]).any():
            raise kl.KernelError(extend.too_many_trips(op.instruction, self.options.max_trips))

    def print(self, op):
        op.sink([self.widened(view) if view.dtype.kind == "float" else self.read(view) for view in op.values])
