"""A toy target. It uses nothing of kernellang but `kl` and `kernellang.extend`."""

from pathlib import Path

import kernellang as kl
from abacus.interpreter import Interpreter
from kernellang.extend import Description, Profile, describe, ops


class Keys(Description):
    logical_cores: int
    megahertz: float


class Abacus:
    precise = True
    takes_jax = False

    def __init__(self, name, overrides, origin):
        self.description = describe(Keys, Path(__file__).with_name(f"{name}.toml"), overrides, origin)
        self.max_cores = self.description.logical_cores
        self.rules = kl.target("trn3").machine.rules

    def compile(self, program, options):
        return lambda inputs: Interpreter(options).run(program, inputs)

    def profile(self, program):
        cycles = sum(view.size for op in ops.walk(program.schedule) for view in op.writes())
        return Profile(target="abacus", cycles=cycles, seconds=cycles / self.description.megahertz / 1e6)
