"""Seeded random NumPy-style programs, compiled and held against NumPy.

    python -m benchmarks.numpy_programs [--first 0] [--count 2000] [--target trn3]

A program has two arguments of any of NumPy's real dtypes, and up to three steps. It returns the value of every step,
and each is compared with what NumPy makes of the values before it, so that rounding does not build up. Integers and
bools have to be equal. A float may be off by what a few units in the last place of the step's operands can cause.
"""

import argparse
import collections
import linecache
import re
import warnings
from dataclasses import dataclass

import numpy as np

import kernellang as kl

DTYPES = "bool int8 uint8 int16 uint16 int32 uint32 int64 uint64 float16 float32 float64".split()  # noqa: SIM905
SHAPE = (3, 4)
NUMBERS = (
    *("0", "1", "2", "3", "7", "-1", "-3", "31", "127", "128", "255", "300", "-200", "40000", "70000", "2**31 - 1"),
    *("2**31", "-2**31", "2**40", "True", "0.5", "-2.5", "2.0", "1e10", "1e-60", "1e300", "np.inf", "np.int8(-5)"),
    *("np.uint8(200)", "np.int64(3)", "np.uint32(3000000000)", "np.float64(1.5)", "np.float16(3)", "np.arange(4)"),
    *("np.uint8([1, 0, 200, 7])", "[1, -2, 3, 0]", "np.float32([0.5, -1, 0, 3])"),
)
OPERATORS = "+ - * / // % ** & | ^ << >> < <= == != > >=".split()  # noqa: SIM905
BINARY = """add subtract multiply divide floor_divide remainder fmod power maximum minimum fmax fmin hypot arctan2
    logaddexp copysign heaviside logical_and logical_xor float_power less equal"""
UNARY = """negative positive absolute fabs sign square sqrt cbrt reciprocal exp exp2 expm1 log log2 log10 log1p tanh
    sinh arctan arcsinh floor ceil trunc rint round invert logical_not isnan isinf isfinite signbit deg2rad nan_to_num
    sort flip ravel transpose tril diag zeros_like ones_like diff ediff1d median ptp count_nonzero nansum nanmax nanmean
    nanargmax nancumsum average linalg.norm copy real isposinf"""
FOLDS = "sum prod cumsum cumprod mean var std max min argmax argmin any all"
# X and Y are arrays, N a number or a constant, Z either, T a dtype, K an index and A an axis.
TEMPLATES = [
    *(f"X {each} Z" for each in OPERATORS * 2),
    *(f"N {each} X" for each in OPERATORS),
    *(f"changed(X, '{each}', Z)" for each in ("iadd", "isub", "imul", "ifloordiv", "itruediv", "ior")),
    *(f"np.{each}(X, Z)" for each in BINARY.split()),
    *(f"np.{each}(X)" for each in UNARY.split()),
    *(form.format(each) for each in FOLDS.split() for form in ("X.{}()", "X.{}(A)", "np.{}(X, axis=A)")),
    *(f"X.{each}(A, dtype=T)" for each in ("sum", "prod", "cumsum")),
    *(f"np.{each}.{how}(X, axis=A)" for each in ("add", "multiply", "maximum") for how in ("reduce", "accumulate")),
    *["X.astype(T)"] * 8,
    *("-X", "~X", "abs(X)", "divmod(X, Z)[0]", "divmod(X, Z)[1]", "X.T", "X.reshape(-1)", "X.flatten('F')"),
    *("X[K]", "X[:, K]", "X[..., [0, K]]", "X[K:, ::-1]", "X[Y]", "X[:, Y % 4]", "X[np.arange(3), Y[:, 0] % 5]"),
    *("np.take(X, Y)", "X.take([1, K], A)", "np.take(X, Y, mode='clip')", "np.take(X, Y % 99, mode='wrap')"),
    *("np.take_along_axis(X, Y % 5, 1)", "np.take_along_axis(X, X.argsort(A, kind='stable'), A)"),
    *("np.argsort(X, kind='stable')", "np.sort(X, A, kind='mergesort')", "np.searchsorted(np.sort(X, None), Z)"),
    *("np.where(X > 1, Y, Z)", "np.where(X, N, Y)", "np.clip(X, N, N)", "X.clip(N)", "X.clip(max=Z)"),
    *("np.select([X > 2, X < 0], [X, Y], 1)", "np.choose(X % 3, [Y, X])", "np.isin(X, Z)", "np.isclose(X, Z)"),
    *("np.array_equal(X, Y)", "X @ Y.T", "X.T.dot(Y)", "np.einsum('ij,ij->i', X, Y)", "np.outer(X, Y)"),
    *("np.vdot(X, Y)", "np.inner(X, Y)", "np.tensordot(X, Y)", "np.kron(X, Y)", "np.cross(X[:, :3], Y[:, :3])"),
    *("np.convolve(X[0], Y[0])", "np.polyval([1, -2, 3], X)", "X.trace()", "np.gradient(X, axis=A)"),
    *("np.concatenate([X, Y], A)", "np.stack([X, Y], dtype=T, casting='unsafe')", "np.vstack([X, Y])"),
    *("np.append(X, Z)", "np.insert(X, 1, Y[0], 0)", "np.delete(X, K, A)", "np.pad(X, 1, constant_values=N)"),
    *("np.roll(X, K)", "np.repeat(X, 2, A)", "np.tile(X, 2)", "np.full_like(X, N)", "np.diff(X, prepend=0)"),
    *("np.add(X, Y, dtype=T)", "np.multiply(X, Z, dtype=T, casting='unsafe')", "np.subtract.outer(X, Y)"),
    *("np.add(X, Z, out=Y.copy(), where=X > 0)", "np.divide(X, Y, out=np.zeros_like(X, float), where=Y != 0)"),
    *("X.sum(A, where=Y > 0)", "X.max(A, initial=N)", "np.min(X, where=Y > 0, initial=N)", "X.sum(initial=N)"),
    *("X.mean(A, keepdims=True)", "X.var(ddof=1)", "np.percentile(X, 30)", "np.quantile(X, 0.5, method='lower')"),
    *("np.bitwise_xor.reduce(X > 0)", "np.logical_or.reduce(X)", "np.subtract.reduce(X)", "X.round(1)"),
    *(
        "np.apply_along_axis(lambda row: row.cumsum(), A, X)",
        "sum(X)",
        "np.median(X, A)",
        "np.trapezoid(X)",
        "np.interp(X, [0, 2], [1, 5])",
        "np.digitize(X, [0, 2, 200])",
        "np.average(X, A, abs(Y))",
        "np.ldexp(X, Y % 9)",
        "np.unravel_index(X, (3, 4))[1]",
    ),
]


def changed(x, how, y):
    x = x.copy()
    return getattr(x, f"__{how}__")(y) if x.ndim else x


def values(rng, dtype):
    """Small ones, any ones, or the ends of the dtype's range and of the device's."""
    dtype, style = np.dtype(dtype), rng.choice(["small", "small", "any", "extreme"])
    if dtype.kind == "b":
        return rng.random(SHAPE) < 0.5
    if dtype.kind == "f":
        top = float(np.finfo(np.float16 if dtype.itemsize == 2 else np.float32).max)
        ends = [0.0, -0.0, 1.0, -1.0, 0.5, 255.5, np.inf, -np.inf, np.nan, top, -top, 2.0**24, 2.0**31, 1e-30]
        ends += [1e300, 1.7e9 + 1] * (dtype.itemsize == 8 and rng.random() < 0.3)
        sizes = 10 ** rng.uniform(-4, 4 if dtype.itemsize == 2 else 9, SHAPE) if style == "any" else 3
        with np.errstate(over="ignore"):
            return (rng.choice(ends, SHAPE) if style == "extreme" else rng.standard_normal(SHAPE) * sizes).astype(dtype)
    limits = np.iinfo(dtype if dtype.itemsize < 8 or rng.random() < 0.1 else f"{dtype.kind}4")
    if style == "extreme":
        ends = [limits.min, limits.min + 1, limits.max, limits.max - 1, limits.max // 2 + 1, 0, 1, 2]
        return rng.choice(np.array(ends + [-1] * (limits.min < 0), dtype), SHAPE)
    low, high = (max(limits.min, -3), 5) if style == "small" else (limits.min, limits.max)
    return rng.integers(low, high, SHAPE, dtype, endpoint=True)


def evaluate(step, variables):
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        return np.asarray(eval(step, {"np": np, "changed": changed}, dict(variables)))


@dataclass
class Program:
    seed: int
    arguments: list
    steps: list

    @property
    def source(self):
        names = [f"v{number}" for number in range(2, 2 + len(self.steps))]
        body = "".join(f"    {name} = {step}\n" for name, step in zip(names, self.steps, strict=True))
        return f"def program(v0, v1):\n{body}    return [{', '.join(names)}]\n"

    def function(self):
        file, space = f"<program {self.seed}>", {"np": np, "changed": changed}
        linecache.cache[file] = (len(self.source), None, self.source.splitlines(keepends=True), file)
        exec(compile(self.source, file, "exec"), space)
        return space["program"]


def generate(seed):
    """One step in ten at which NumPy raises an error is kept, and ends the program."""
    rng = np.random.default_rng(seed)
    arguments = [values(rng, rng.choice(DTYPES)) for _ in range(2)]
    variables, steps, length = {"v0": arguments[0], "v1": arguments[1]}, [], rng.integers(1, 4)

    def fill(letter):
        if letter == "Z":
            return fill(rng.choice(["Y", "N"]))
        choices = {
            "X": [*variables, *list(variables)[-1:] * 2],
            "Y": list(variables),
            "N": [f"({each})" for each in NUMBERS],
            "T": [f"np.{each}" for each in DTYPES],
            "K": ["0", "1", "2", "-1", "-3", "3", "4", "-5"],
            "A": ["0", "1", "-1"],
        }
        return str(rng.choice(choices[letter]))

    while len(steps) < length:
        template = TEMPLATES[rng.integers(len(TEMPLATES))]
        step = re.sub(r"(?<!\.)\b[XYZNTKA]\b", lambda found: fill(found[0]), template)
        try:
            value = evaluate(step, variables)
        except Exception:
            if rng.random() < 0.1:
                return Program(seed, arguments, [*steps, step])
            continue
        if value.dtype.kind in "biuf" and value.size <= 256:
            variables[f"v{len(variables)}"] = value[()]
            steps.append(step)
    return Program(seed, arguments, steps)


def as_carried(array):
    with np.errstate(over="ignore"):
        return array.astype(np.float32).astype(np.float64) if array.dtype == np.float64 else array


def allowance(step, variables, want, rng):
    """How far rounding can move a float result: by its own last places, and by those of the step's operands."""
    is_half = want.dtype == np.float16
    unit, spread = 2.0**-10 if is_half else 2.0**-22, np.zeros(want.shape)

    def moved(value):
        if value.dtype.kind != "f" and (value.dtype.itemsize < 4 or abs(value.astype(float)).max(initial=0) < 2**12):
            return value
        own = 2.0**-10 if value.dtype == np.float16 else 2.0**-22
        result = value * (1 + own * rng.uniform(-2, 2, np.shape(value)))
        return result.astype(value.dtype) if value.dtype.kind == "f" else result

    for _ in range(6):
        try:
            trial = evaluate(step, {name: moved(value) for name, value in variables.items()})
        except Exception:
            continue
        gap = abs(trial.astype(float) - want)
        spread = np.fmax(spread, np.where(np.isfinite(gap), gap, 0))
    return 16 * unit * abs(want.astype(float)) + 4 * spread + (2.0**-23 if is_half else 2.0**-125)


def difference(program, results):
    """What is wrong with the results, or None."""
    variables = dict(zip(("v0", "v1"), map(as_carried, program.arguments), strict=True))
    for step, got in zip(program.steps, map(np.asarray, results), strict=True):
        try:
            want = evaluate(step, variables)
        except Exception as problem:
            return f"{step}: NumPy raises {problem!r}"
        if got.shape != want.shape or got.dtype != want.dtype.kind + str(min(want.itemsize, 4)):
            return f"{step}: {got.dtype}{got.shape} for {want.dtype}{want.shape}"
        with np.errstate(all="ignore"):
            same = (got == want) | ((got != got) & (want != want))
            if want.dtype.kind == "f":
                limit = allowance(step, variables, want, np.random.default_rng(0))
                same |= (abs(got.astype(float) - want) <= limit) & np.isfinite(want) | (got == as_carried(want))
        if not same.all():
            return f"{step}: {got[~same][:3]} for {want[~same][:3]} at {np.argwhere(~same)[0].tolist()}"
        variables[f"v{len(variables)}"] = got.astype(want.dtype)[()]
    return None


def judge(program, target="trn3"):
    """A verdict and its reason: agrees, raises (as NumPy does), refused or wrong."""
    try:
        with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
            results = kl.compile(program.function(), *program.arguments, target=target)(*program.arguments)
    except kl.KernelError as error:
        try:
            evaluate("f(x, y)[0]", {"f": program.function(), "x": program.arguments[0], "y": program.arguments[1]})
        except Exception:
            return "raises", error.finding.message
        return "refused", error.finding.message
    except Exception as problem:
        return "wrong", f"{problem!r}"
    reason = difference(program, results)
    return ("wrong", reason) if reason else ("agrees", "")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--count", type=int, default=2000)
    parser.add_argument("--target", default="trn3")
    parser.add_argument("--refusals", action="store_true", help="list each refusal too")
    options = parser.parse_args()
    counts = collections.Counter()
    for seed in range(options.first, options.first + options.count):
        program = generate(seed)
        verdict, reason = judge(program, options.target)
        counts[verdict] += 1
        if verdict == "wrong" or (verdict == "refused" and options.refusals):
            dtypes = ", ".join(each.dtype.name for each in program.arguments)
            print(f"{verdict} {seed} ({dtypes}) {'; '.join(program.steps)}\n    {reason}", flush=True)
    print(", ".join(f"{counts[verdict]} {verdict}" for verdict in ("agrees", "raises", "refused", "wrong")))
    raise SystemExit(bool(counts["wrong"]))


if __name__ == "__main__":
    main()
