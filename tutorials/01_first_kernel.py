# %% [markdown]
# # 1. A first kernel
#
# An accelerator does not compute on arrays where they lie. They arrive in HBM, its large memory, and a kernel copies
# them to *tiles* in SBUF, the small memory on the chip. It computes there, and copies the result back.
#
# This kernel is the gate of a transformer's feed-forward layer, `silu(x) * y`.

# %%
import jax
import numpy as np

import kernellang as kl
import kernellang.isa as nisa
import kernellang.language as nl


@kl.jit
def gate(x, y):
    x_tile = nl.ndarray(x.shape, x.dtype, buffer=nl.sbuf)
    y_tile = nl.ndarray(y.shape, y.dtype, buffer=nl.sbuf)
    nisa.dma_copy(dst=x_tile, src=x)
    nisa.dma_copy(dst=y_tile, src=y)

    nisa.activation(dst=x_tile, op=nl.silu, data=x_tile)
    nisa.tensor_tensor(dst=x_tile, data1=x_tile, data2=y_tile, op=nl.multiply)

    out = nl.ndarray(x.shape, x.dtype, buffer=nl.shared_hbm)
    nisa.dma_copy(dst=out, src=x_tile)
    return out


x, y = np.random.default_rng(0).standard_normal((2, 128, 512), np.float32)
print(gate(x, y)[:2, :4])

# %% [markdown]
# ## Is it right?
#
# `kl.compare` runs the kernel and a reference on the same arguments. It tells rounding from faults.


# %%
def reference(x, y):
    return jax.nn.silu(x) * y


comparison = kl.compare(gate, x, y, reference=reference)
print(comparison)
comparison.assert_ok()

# %% [markdown]
# ## What the Python did
#
# The function ran once, before any data existed, and each `nisa` call recorded one instruction of the machine. That
# record is the *trace*. Later calls with the same shapes and dtypes replay it.

# %%
print(kl.trace(gate, x, y))

# %% [markdown]
# ## The short form
#
# An instruction of `nisa` writes to a tile that you give it. A function of `nl` makes the tile and returns it. The two
# mix freely.


# %%
@kl.jit
def short_gate(x, y):
    out = nl.ndarray(x.shape, x.dtype, buffer=nl.shared_hbm)
    nl.store(out, nl.multiply(nl.silu(nl.load(x)), nl.load(y)))
    return out


kl.compare(short_gate, x, y, reference=reference).assert_ok()
