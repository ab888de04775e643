"""Calling a subject again, with each of its launches evaluated in float64 under a chosen rounding."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from kernellang.comparing import dataflow
from kernellang.comparing.floats import is_float, last_places, narrow_type, of_kind, widened
from kernellang.comparing.replay import ReplayInterceptor, ReplayMode, kept_with
from kernellang.comparing.rounding import FINE, Dice, Nearest, Noise, Random, Rounding, unit_roundoff
from kernellang.comparing.subject import Outcome, Subject, TargetRun
from kernellang.compilation.compiled import Compiled
from kernellang.errors import KernelError
from kernellang.ir.dtypes import DType, float32
from kernellang.ir.memory import Buffer
from kernellang.ir.program import Program
from kernellang.runtime.kernel import Kernel
from kernellang.targets import arrays
from kernellang.targets.arrays import Array
from kernellang.targets.selection import Target

Values = dict[str, Array]

MOST_SAMPLES = 24


class Evaluations:
    """The values of one run under other roundings, each by name as in `Outcome.values`.

    Narrow floats pass between launches as float32, so that nothing rounds them there. A function whose own code needs
    their types gets them as they are, and `notes` says so. `base` is what counts as exact: no rounding, or float32's.
    """

    def __init__(self, subject: Subject, run: TargetRun, base: type[Rounding] = Rounding) -> None:
        self._subject, self._run = subject, run
        self._base = ReplayMode(rounding=lambda *_: base())
        self._is_wide = True
        self._seeds = iter(range(1 << 30))
        self.notes: list[str] = []
        self.coarsest_kept = FINE

    @functools.cached_property
    def exact(self) -> Values:
        """With no rounding between instructions."""
        if not isinstance(self._run.function, Kernel | Compiled):
            with contextlib.suppress(Exception):
                return self._evaluate(self._wide_arguments, self._base)
            self._is_wide = False
            self.notes.append("The function needs its narrow types, so its roundings between launches are allowed for.")
        try:
            return self._evaluate(self._arguments, self._base)
        except KernelError:  # a device loop may end only because its values round
            self.notes.append("The trace does not end without rounding, so only its rounded result is judged.")
            return self.rounded

    @functools.cached_property
    def rounded(self) -> Values:
        """With the roundings that the IR asks for."""
        if all(each.traits.is_interpreter for each in self._run.targets):
            return self._run.values
        return self._evaluate(
            self._subject.arrays, ReplayMode(rounding=lambda *_: Nearest(), widens=False, blurs=False)
        )

    def exact_outcome(self) -> Outcome:
        run, values = self._run, self.exact
        results, arguments = ({name: values[name] for name in names} for names in (run.results, run.arguments))
        return Outcome(results, arguments, run.changed, run.numbers)

    def exact_at(self, given: Sequence[Any]) -> Values:
        """The same for other arguments."""
        return self._evaluate(widened(given) if self._is_wide else given, self._base)

    def in_float32(self) -> Iterator[Values]:
        """Samples of what float32 arithmetic in any order does to `exact`."""
        return self._samples(lambda *_: Noise())

    def rounded_in_float32(self) -> Iterator[Values]:
        """Samples of the same for `rounded`, in which a near tie can round the other way."""
        return self._samples(lambda *_: Noise(narrow=True), is_wide=False)

    def in_narrow_type(self, error: float) -> Iterator[Values]:
        """Samples of whole-array code that rounds each intermediate value, with that relative error."""

        def noise(program: Program, chosen: Target) -> Noise:
            coarse = kept_with(program, "intermediates", lambda: dataflow.intermediates(program))
            return Noise(coarse=coarse, error=error, all_steps=True)

        return self._samples(noise)

    def on_the_target(self) -> Iterator[Values]:
        """Samples that round wherever the run's machines round, at random but for one that rounds to the nearest."""

        def noise(program: Program, chosen: Target) -> Noise:
            products = chosen.traits.products
            if not products.results:
                return Noise(narrow=True, dithered=True, products=products)
            coarse = kept_with(program, "after products", lambda: dataflow.after_products(program))
            error = products.results
            return Noise(narrow=True, dithered=True, products=products, coarse=coarse, error=error, tabulated=True)

        yield from self._samples(noise, is_wide=False, count=1)
        yield self.rounded
        yield from self._samples(noise, is_wide=False)

    def with_moved_inputs(self, amplitude: float) -> Iterator[Values]:
        """Exact values for inputs that are each off by up to that share, which shows the problem's own condition."""
        return self._draw(lambda dice: (self._arguments, replace(self._base, dice=dice, amplitude=amplitude)))

    def before_rounding(self, places: Sequence[int], held: bool = False) -> Iterator[Values]:
        """Samples of what `exact` was before the arguments at those places were rounded to their types.

        With `held`, the same goes for the narrow arrays that the function or the model holds.
        """

        def choose(dice: Dice) -> tuple[Sequence[Any], ReplayMode]:
            given = list(self._wide_arguments)
            for place in places:
                error = max(unit_roundoff(narrow_type(self._subject.arrays[place]) or float32), 2.0**-22)
                given[place] = of_kind(dice.moved(arrays.to_numpy(given[place]), error), arrays.kind_of(given[place]))
            return given, replace(self._base, dice=dice, blurs_held=held)

        return self._draw(choose)

    @property
    def float_arguments(self) -> list[int]:
        return [place for place, array in enumerate(self._subject.arrays) if is_float(array)]

    @property
    def held_types(self) -> list[DType]:
        """The narrow types among what launches were given besides the arguments and one another's results."""
        run = self._run
        passed = {id(array) for array in (*run.copies, *(array for each in run.launches for array in each.results))}
        return last_places(*(array for each in run.launches for array in each.given if id(array) not in passed))

    @property
    def has_kept_roundings(self) -> bool:
        """Whether `exact` still rounds somewhere to a narrow float."""
        return self.coarsest_kept > FINE

    def coarsest_rounding(self, name: str, on: Target | None = None) -> float:
        """The largest relative error of one rounding on the way to a result, on its own machines or on that one."""
        errors: dict[int, float] = dict.fromkeys(map(id, self._run.copies), 0.0)
        anywhere = unit_roundoff(float32)  # what the function's own code computes may come from any earlier launch
        origin = self._run.origins.get(name)
        for each in self._run.launches:
            program, chosen = each.program, on or each.target
            table = kept_with(program, chosen, functools.partial(dataflow.coarsest_roundings, program, chosen))
            given = max([unit_roundoff(float32), *(errors.get(id(array), anywhere) for array in each.given)])
            if origin is not None and origin[0] is each:
                return max(given, table[origin[1].storage])
            written = zip((*each.given, *each.results), (*program.arguments, *_storages(program)), strict=True)
            errors |= {id(array): max(given, table[buffer]) for array, buffer in written if buffer.written}
            anywhere = max([anywhere, *errors.values()])
        narrow = narrow_type(self._run.values[name])
        return max(anywhere, unit_roundoff(narrow or float32))

    @functools.cached_property
    def _wide_arguments(self) -> list[Any]:
        return widened(self._subject.arrays)

    @property
    def _arguments(self) -> Sequence[Any]:
        return self._wide_arguments if self._is_wide else self._subject.arrays

    def _samples(
        self, noise: Callable[[Program, Target], Noise], is_wide: bool = True, count: int = MOST_SAMPLES
    ) -> Iterator[Values]:
        def choose(dice: Dice) -> tuple[Sequence[Any], ReplayMode]:
            way = ReplayMode(
                rounding=lambda *where: Random(dice, noise(*where)), widens=is_wide, blurs=is_wide, dice=dice
            )
            return self._arguments if is_wide else self._subject.arrays, way

        return self._draw(choose, count)

    def _draw(
        self, choose: Callable[[Dice], tuple[Sequence[Any], ReplayMode]], count: int = MOST_SAMPLES
    ) -> Iterator[Values]:
        """A sample in which noise breaks the function's own code or a device loop is left out."""
        for _ in range(count):
            try:
                values = self._evaluate(*choose(Dice(next(self._seeds))))
            except Exception:
                continue
            yield values

    def _evaluate(self, given: Sequence[Any], way: ReplayMode) -> Values:
        subject, run = self._subject, self._run
        copies = self._copies(given)
        replay = ReplayInterceptor(run, copies, way if self._is_wide else replace(way, widens=False))
        with run.target, replay.in_place_of_targets(), np.errstate(all="ignore"):
            values = subject.outcome(subject.call(run.function, copies), copies, copies).values
            if not isinstance(run.function, Kernel | Compiled):
                values = {name: np.array(each) for name, each in values.items()}
        for array, contents in run.held:
            if array.flags.writeable:
                np.copyto(array, contents)
        if not way.blurs_held:
            self.coarsest_kept = max(self.coarsest_kept, replay.coarsest)
        if any(name not in values or values[name].shape != each.shape for name, each in run.values.items()):
            raise ValueError("the function gives other results than it did on the target")
        return values

    def _copies(self, given: Sequence[Any]) -> Sequence[Any]:
        """A kernel or a model changes only what it changed on the target, so mostly nothing needs a copy."""
        run = self._run
        if isinstance(run.function, Kernel | Compiled) and not run.changed and not run.donated:
            return given
        return self._subject.copies(given)


def _storages(program: Program) -> list[Buffer]:
    return [view.storage for view in program.returned]
