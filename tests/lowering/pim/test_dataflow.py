"""Random programs that reuse and overwrite a few tiles and tensors, on whole numbers that BF16 holds exactly.

Recovering products reorders operations and skips copies, so any difference from trn3 is a fault of that.
"""

import random

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import kernellang as kl
import kernellang.isa as nisa
import kernellang.language as nl
from tests.lowering.pim.subjects import small
from tests.tiles import stored

SIDE, EXACT = 32, 256


class Scrambler:
    """`bounds` has the largest magnitude that each tile and tensor can hold."""

    def __init__(self, seed, fixed, changing, position):
        self.random = random.Random(seed)
        self.size = self.random.choice([4, 16, 16])
        self.fixed, self.position = fixed, nl.load(position)
        self.tensors = [changing, stored(nl.load(fixed[0]))]
        self.tiles = [nl.load(fixed[0]), nl.load(fixed[1]), nl.load(changing), nl.zeros((SIDE, SIDE), nl.float32)]
        self.sums = [nl.zeros((SIDE, SIDE), nl.float32, nl.psum) for _ in range(2)]
        self.bounds = {id(each): 1 for each in (*fixed, *self.tensors, *self.tiles, *self.sums)}
        self.latest = self.sums[0], self.part(self.sums[0])

    def part(self, whole):
        size, choose = self.size, self.random.choice
        first = choose([0, 0, size, size // 2]) if whole.buffer in (nl.shared_hbm, nl.hbm) else 0
        columns = choose([slice(0, size)] * 3 + [slice(size, 2 * size), slice(1, size + 1), slice(0, 2 * size, 2)])
        return whole[first : first + size, columns]

    def read(self, wholes, most=EXACT):
        """A part of one of them, often the latest result. What has grown too large is cut back to its signs."""
        is_wanted = any(self.latest[0] is each for each in wholes) and self.random.random() < 0.7
        whole, view = self.latest if is_wanted else (whole := self.random.choice(wholes), self.part(whole))
        if self.bounds[id(whole)] > most:
            self.shrink(whole)
        return view, self.bounds[id(whole)]

    def shrink(self, whole):
        if any(whole is each for each in self.tensors):
            nl.store(whole, nl.sign(nl.load(whole)))
        else:
            nisa.tensor_copy(whole, nl.sign(whole))
        self.bounds[id(whole)] = 1

    def write(self, wholes, bound):
        whole = self.random.choice(wholes)
        self.bounds[id(whole)] = max(self.bounds[id(whole)], bound)
        self.latest = whole, self.part(whole)
        return self.latest[1]

    def operand(self):
        if self.random.random() < 0.5:
            return self.read(self.tiles, 1)[0]
        view = self.read(self.fixed * 2 + self.tensors, 1)[0]
        return nl.load(view.permute((1, 0)) if self.random.random() < 0.3 else view)

    def multiply(self):
        left, right = self.operand(), self.operand()
        nisa.nc_matmul(self.write(self.sums, self.size), left, right, accumulate=False)

    def accumulate(self):
        left, right = self.operand(), self.operand()
        whole, view = self.latest if any(self.latest[0] is each for each in self.sums) else (self.sums[0], None)
        if self.bounds[id(whole)] + self.size > EXACT:
            self.shrink(whole)
        self.latest = whole, self.part(whole) if view is None else view
        self.bounds[id(whole)] += self.size
        nisa.nc_matmul(self.latest[1], left, right, accumulate=True)

    def copy(self):
        view, bound = self.read(self.tiles + self.sums)
        nisa.tensor_copy(self.write(self.tiles, bound), view)

    def transpose(self):
        view, bound = self.read(self.tiles)
        with kl.options(
            checks={"illegal-operand": "off"}
        ):  # it starts at any column, where a NeuronCore needs 32 bytes
            nisa.dma_transpose(self.write(self.tiles, bound), view)

    def add(self):
        (left, first), (right, second) = self.read(self.tiles + self.sums, 128), self.read(self.tiles, 128)
        in_place = self.random.random() < 0.3
        for whole in self.tiles * in_place:
            self.bounds[id(whole)] = max(self.bounds[id(whole)], first + second)
        nisa.tensor_tensor(right if in_place else self.write(self.tiles, first + second), left, right, nl.add)

    def activate(self):
        view, bound = self.read(self.tiles + self.sums, 128)
        bias = nl.load(self.part(self.fixed[0])[:, :1]) if self.random.random() < 0.5 else None
        nisa.activation(self.write(self.tiles, bound + 1), self.random.choice([nl.relu, nl.copy]), view, bias=bias)

    def side_by_side(self):
        """One instruction finishes two sums, or moves both halves of a tile with their columns interleaved."""
        size, (sums, tile) = self.size, map(self.random.choice, (self.sums, self.tiles))
        wide = (slice(0, size), slice(0, 2 * size))
        if self.random.random() < 0.3:
            source = self.random.choice(self.fixed + self.tensors)
            nisa.dma_copy(tile[wide], source[wide].reshape_dim(1, (2, size)).permute((0, 2, 1)))
            self.bounds[id(tile)] = max(self.bounds[id(tile)], self.bounds[id(source)])
            return
        for start in (0, size):
            nisa.nc_matmul(sums[:size, start : start + size], self.operand(), self.operand(), accumulate=False)
        if self.bounds[id(tile)] > 128:
            self.shrink(tile)
        if self.random.random() < 0.5:
            nisa.tensor_tensor(tile[wide], tile[wide], sums[wide], nl.add)
        else:
            nisa.activation(tile[wide], nl.relu, sums[wide], bias=nl.load(self.fixed[1][:size, :1]))
        self.bounds[id(sums)] = max(self.bounds[id(sums)], size)
        self.bounds[id(tile)] += size + 1
        self.latest = tile, self.part(tile)

    def clear(self):
        nisa.memset(self.write(self.tiles + self.sums, 0), 0.0)

    def load(self):
        view, bound = self.read(self.fixed + self.tensors)
        nisa.dma_copy(self.write(self.tiles, bound), view)

    def store(self):
        view, bound = self.read(self.tiles)
        nisa.dma_copy(self.write(self.tensors, bound), view)

    def scatter(self):
        view = self.read(self.tiles, 1)[0]
        row = self.tensors[0].ap([[SIDE, 1], [1, self.size]], scalar_offset=self.position, indirect_dim=0)
        nisa.dma_copy(row, view[:1])

    def loop(self):
        before = dict(self.bounds)

        def body(_):
            self.steps(self.random.randint(2, 6), loops=0)
            for whole in (*self.tensors, *self.tiles, *self.sums):
                if self.bounds[id(whole)] > before[id(whole)]:
                    self.shrink(whole)

        nl.fori_loop(0, 2, body)
        self.latest = self.sums[0], self.part(self.sums[0])

    def steps(self, count, loops):
        others = [self.copy, self.add, self.activate] * 2 + [self.transpose, self.clear, self.load, self.store]
        kinds = [self.multiply, self.accumulate] * 3 + others + [self.scatter, self.side_by_side] + [self.loop] * loops
        for _ in range(count):
            self.random.choice(kinds)()


@kl.jit
def scrambled(fixed, changing, position, seed):
    scrambler = Scrambler(seed, fixed, changing, position)
    scrambler.steps(scrambler.random.choice([8, 20, 40]), loops=seed % 2)
    shown = scrambler.random.sample(scrambler.tiles + scrambler.sums, 2)
    return [stored(scrambler.latest[1] if scrambler.latest[1].buffer is nl.sbuf else shown[0]), stored(shown[1])]


def check(seed):
    outcomes = []
    for machine in (kl.target("trn3"), kl.target("pim", channels=5, offload="capable" if seed % 5 else "auto")):
        with machine:
            fixed, changing = [small(SIDE, SIDE, seed=each) for each in (1, 2)], kl.device_put(small(SIDE, SIDE))
            compiled = kl.compile(scrambled, fixed, changing, np.int32([[0]]), seed, donate=1)
            results = compiled(fixed, changing, np.int32([[seed % SIDE]]), seed)
            outcomes.append([np.asarray(each) for each in (*results, changing)])
    for reference, result in zip(*outcomes, strict=True):
        assert_array_equal(result, reference)


@pytest.mark.parametrize("seed", range(40))
def test_scrambled_programs_give_trn3s_values(seed):
    check(seed)
