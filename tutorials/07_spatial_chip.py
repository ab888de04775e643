# %% [markdown]
# # 7. The same kernel on the spatial chip
#
# MN-Core 2 is a tree of small processors that all follow one stream of instructions, with no branch and no cache:
#
#     DRAM -> L2B (a logical core) -> L1B -> MAB (has the matrix unit) -> PE (has the local memory)
#
# On the target `spatial`, a kernel is compiled to the chip's assembly, and the result comes from an emulator of that.
# This is the gate of lesson 2, with a name for one tile.

# %%
import collections
import re

import jax
import matplotlib.pyplot as plt
import numpy as np

import kernellang as kl
import kernellang.isa as nisa
import kernellang.language as nl


@kl.jit
def gate(x, y):
    out = nl.ndarray(x.shape, x.dtype, buffer=nl.shared_hbm)
    for i in range(nl.program_id(0), x.shape[0], nl.num_programs(0)):
        opening = nl.ndarray(x.shape[1:], x.dtype, name="opening")
        nisa.activation(opening, nl.silu, nl.load(x[i]))
        nl.store(out[i], nl.multiply(opening, nl.load(y[i])))
    return out


def reference(x, y):
    return jax.nn.silu(x) * y


x, y = np.random.default_rng(0).standard_normal((2, 8, 128, 64), np.float32)
compiled = kl.compile(gate[8], x, y, target="spatial")
comparison = kl.compare(compiled, x, y, reference=reference)
print(comparison)
comparison.assert_ok()

# %% [markdown]
# ## Reading the assembly
#
# A line is one step of the whole chip, and the expressions between its semicolons run side by side. Comments name the
# kernel's lines. Follow the data down the tree and up again:
#
# | Expression | Does |
# |---|---|
# | `mvp`, `wait` | Starts a transfer between DRAM (`$d`) and the L2Bs' memories (`$lc`); waits for it by its tag. |
# | `l2bmd` | Deals data from `$lc` over the L1Bs' memories (`$lb`), or collects it. |
# | `l1bmd` | Does the same between `$lb` and the PEs' memories (`$lm`, `$ln`, and the registers `$lr`, `$ls`). |
# | `fvfma`, `fvmul`, `fvadd` | Float arithmetic, in every PE. |
# | `imm`, `i...`, `ui...` | Constants, and arithmetic on bits. |
#
# Here is the first step in which each kind of expression appears.

# %%
steps = [line for line in compiled.assembly.splitlines() if not line.startswith("#")]
counts = collections.Counter()
for number, step in enumerate(steps):
    kinds = re.findall(r"(?:^|; )([a-z]\w*)", step)
    if any(kind not in counts for kind in kinds):
        print(f"{number:4}  {step}")
    counts.update(kinds)
print(f"\n{len(steps)} lines in all:", ", ".join(f"{count} {kind}" for kind, count in counts.most_common()))

# %% [markdown]
# There is no `exp` and no division among them. The chip has neither, so the compiler built `silu` from multiply-adds
# and operations on bits. Even so, the profile shows that this kernel mostly waits for DRAM.

# %%
profile = kl.profile(compiled)
for purpose, cycles in profile.breakdown.items():
    print(f"{cycles:6,} cycles  {purpose}")
assert max(profile.breakdown, key=profile.breakdown.get) == "waiting for transfers"

# %% [markdown]
# ## Where a tile lies
#
# The compiler spreads each tile over the tree by a *layout*. It has a bracket for each axis, with factors
# `size_LEVEL:stride`. Split an index into digits by the sizes: each digit times its stride adds to the position at that
# level. A hint overrules the compiler's choice, by the tile's name.

# %%
hinted = kl.compile(gate[8], x, y, target="spatial", hints=[{"trigger": "opening", "layout": "column"}])
kl.compare(hinted, x, y, reference=reference).assert_ok()

layouts = {}
for title, program in ("the compiler's choice", compiled), ("with the hint", hinted):
    layouts[title] = re.search(r"^opening .*?(\(\(.*\)\))", program.stages["layouts"], re.MULTILINE)[1]
    print(f"{title}: {layouts[title]}, {kl.profile(program).cycles:,} cycles")


# %%
def positions(layout, level):
    """For each element of a tile, the number of the L1B, MAB or PE that holds it."""
    by_axis = []
    for bracket in re.findall(r"\(([^()]*)\)", layout):
        position = np.zeros(1, int)
        for size, name, stride in re.findall(r"(\d+)_?(\w*):(\d+)", bracket):
            position = np.add.outer(position, np.arange(int(size)) * int(stride) * (name == level)).ravel()
        by_axis.append(position)
    return np.add.outer(*by_axis)[: x.shape[1], : x.shape[2]]  # a layout may cover more than the tile


figure, grid = plt.subplots(2, 3, figsize=(9, 7), sharex=True, sharey=True, layout="constrained")
for level, column in zip(("L1B", "MAB", "PE"), grid.T, strict=True):
    places = [positions(layout, level) for layout in layouts.values()]
    for axes, title, place in zip(column, layouts, places, strict=True):
        image = axes.imshow(place, vmin=0, vmax=np.max(places), aspect="auto", interpolation="nearest")
        axes.set(title=title, xlabel="column of the tile", ylabel="row of the tile")
        axes.label_outer()
    figure.colorbar(image, ax=column, location="top", label=f"its {level}", ticks=[0, np.max(places)])
figure.savefig("layouts.png")
print("saved layouts.png")
