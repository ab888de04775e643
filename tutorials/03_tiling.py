# %% [markdown]
# # 3. Tiling and ragged edges
#
# The first dimension of a tile lies across the *partitions* of SBUF, of which there are `nl.tile_size.pmax`. The
# others, the *free* dimensions, lie within each partition. A larger array has to be cut into tiles.
#
# This first try holds for every array whose sizes the tile divides.

# %%
import jax
import matplotlib.pyplot as plt
import numpy as np

import kernellang as kl
import kernellang.language as nl

HEIGHT, WIDTH = nl.tile_size.pmax, 512


@kl.jit
def even_gelu(x):
    out = nl.ndarray(x.shape, x.dtype, buffer=nl.shared_hbm)
    for top in range(0, x.shape[0], HEIGHT):
        for left in range(0, x.shape[1], WIDTH):
            block = slice(top, top + HEIGHT), slice(left, left + WIDTH)
            nl.store(out[block], nl.gelu(nl.load(x[block])))
    return out


def reference(x):
    return jax.nn.gelu(x, approximate=False)


random = np.random.default_rng(0)
kl.compare(even_gelu, random.standard_normal((256, 1024), np.float32), reference=reference).assert_ok()

# %% [markdown]
# On any other array the last tile hangs over the edge. NumPy would clip the slice, but a DMA engine would read on, so
# here it is an error. `kl.check` lists a kernel's faults without running it.

# %%
x = random.standard_normal((300, 1300), np.float32)
(finding,) = kl.check(even_gelu, x)
print(finding)
assert finding.code == "out-of-bounds"

# %% [markdown]
# ## Smaller tiles at the edge
#
# Shapes are plain ints while a kernel is traced, so the edge needs no mask: `min` makes the last tiles smaller. And a
# list of blocks is easy to share among cores.


# %%
def spans(size, step):
    return [slice(start, min(start + step, size)) for start in range(0, size, step)]


def my_blocks(shape):
    blocks = [(rows, columns) for rows in spans(shape[0], HEIGHT) for columns in spans(shape[1], WIDTH)]
    return blocks[nl.program_id(0) :: nl.num_programs(0)]


@kl.jit
def gelu(x):
    out = nl.ndarray(x.shape, x.dtype, buffer=nl.shared_hbm)
    for block in my_blocks(x.shape):
        nl.store(out[block], nl.gelu(nl.load(x[block])))
    return out


for shape in (300, 1300), (129, 513), (1, 1):
    kl.compare(gelu[2], random.standard_normal(shape, np.float32), reference=reference).assert_ok()
    print(shape, "ok")

# %% [markdown]
# ## Who wrote what
#
# To see the tiling, let a kernel with the same blocks fill each with the number of its core.


# %%
@kl.jit
def owners(x):
    out = nl.ndarray(x.shape, nl.int32, buffer=nl.shared_hbm)
    for block in my_blocks(x.shape):
        nl.store(out[block], nl.full(out[block].shape, nl.program_id(0), nl.int32))
    return out


owner = owners[2](x)
figure, axes = plt.subplots(figsize=(9, 3), layout="constrained")
axes.imshow(owner, cmap="Pastel1", vmin=0, vmax=8, extent=(0, x.shape[1], x.shape[0], 0), aspect="auto")
for rows in spans(x.shape[0], HEIGHT):
    for columns in spans(x.shape[1], WIDTH):
        tile = owner[rows, columns]
        middle = (columns.start + columns.stop) / 2, (rows.start + rows.stop) / 2
        axes.text(*middle, f"core {tile[0, 0]}: {tile.shape}", ha="center", va="center")
axes.set_xticks([*range(0, x.shape[1], WIDTH), x.shape[1]])
axes.set_yticks([*range(0, x.shape[0], HEIGHT), x.shape[0]])
axes.set(xlabel="columns: the free dimension", ylabel="rows: the partitions", title=f"The tiles of a {x.shape} array")
figure.savefig("tiles.png")
print("saved tiles.png")
