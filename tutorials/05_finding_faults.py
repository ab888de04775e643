# %% [markdown]
# # 5. Finding a race and an uninitialised read
#
# On a chip, these two faults give results that are right on most days. kernellang finds them in the trace, with no
# reference and whatever the data.
#
# This kernel centres the rows of a matrix. Each core sums its share of the columns, and needs the other's sum for the
# mean. It has both faults.

# %%
import jax
import jax.numpy as jnp
import numpy as np

import kernellang as kl
import kernellang.isa as nisa
import kernellang.language as nl


@kl.jit
def centre(x):
    core, cores = nl.program_id(0), nl.num_programs(0)
    width = x.shape[1] // cores
    sums = nl.ndarray((cores, x.shape[0], 1), nl.float32, buffer=nl.shared_hbm)
    out = nl.ndarray(x.shape, x.dtype, buffer=nl.shared_hbm)

    tile = nl.load(x[:, nl.ds(core * width, width)])
    nl.store(sums[core], nl.sum(tile, axis=1, keepdims=True))

    total = nl.ndarray((x.shape[0], 1), nl.float32)
    for other in range(cores):
        nisa.tensor_tensor(total, total, nl.load(sums[other]), nl.add)
    nisa.tensor_scalar(tile, tile, nl.subtract, nl.multiply(total, 1 / x.shape[1]))
    nl.store(out[:, nl.ds(core * width, width)], tile)
    return out


x = np.random.default_rng(0).standard_normal((128, 512), np.float32)

# %% [markdown]
# A launch raises `kl.KernelError` for the first fault. `kl.check` gives them all.

# %%
findings = kl.check(centre[2], x)
print(*findings, sep="\n\n")
assert {finding.code for finding in findings} == {"race", "uninitialized-read"}

# %% [markdown]
# ## Mending them
#
# Nothing makes a core wait for the other's sum: that takes a barrier. And `nl.ndarray` only reserves memory, so `total`
# starts as whatever lay there: that takes `nl.zeros`. `kernellang explain race` shows such a pair for any code.


# %%
@kl.jit
def mended(x):
    core, cores = nl.program_id(0), nl.num_programs(0)
    width = x.shape[1] // cores
    sums = nl.ndarray((cores, x.shape[0], 1), nl.float32, buffer=nl.shared_hbm)
    out = nl.ndarray(x.shape, x.dtype, buffer=nl.shared_hbm)

    tile = nl.load(x[:, nl.ds(core * width, width)])
    nl.store(sums[core], nl.sum(tile, axis=1, keepdims=True))
    nisa.core_barrier(sums, cores=tuple(range(cores)))  # new

    total = nl.zeros((x.shape[0], 1), nl.float32)  # changed
    for other in range(cores):
        nisa.tensor_tensor(total, total, nl.load(sums[other]), nl.add)
    nisa.tensor_scalar(tile, tile, nl.subtract, nl.multiply(total, 1 / x.shape[1]))
    nl.store(out[:, nl.ds(core * width, width)], tile)
    return out


assert kl.check(mended[2], x) == []
comparison = kl.compare(mended[2], x, reference=lambda x: x - jnp.mean(x, axis=1, keepdims=True))
print(comparison)
comparison.assert_ok()

# %% [markdown]
# ## Other shapes, other faults
#
# A trace is for one shape, so check the awkward ones. A description such as `jax.ShapeDtypeStruct` will do for the
# array. With an odd number of columns, `//` drops the last.

# %%
(finding,) = kl.check(mended[2], jax.ShapeDtypeStruct((128, 513), "float32"))
print(finding)
assert finding.code == "unwritten-output"
