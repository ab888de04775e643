# %% [markdown]
# # 2. Logical cores
#
# `kernel[n](x)` launches a kernel on `n` cores. Its Python runs once for each, and `nl.program_id(0)` is a plain int
# that says which. Each core has an SBUF of its own, and all see the tensors in `nl.shared_hbm`.
#
# Here the cores take the tiles of a stack in turn.

# %%
import jax
import jax.numpy as jnp
import numpy as np

import kernellang as kl
import kernellang.isa as nisa
import kernellang.language as nl


@kl.jit
def gate(x, y):
    out = nl.ndarray(x.shape, x.dtype, buffer=nl.shared_hbm)
    mine = range(nl.program_id(0), x.shape[0], nl.num_programs(0))
    print(f"core {nl.program_id(0)} takes tiles {list(mine)}")
    for i in mine:
        nl.store(out[i], nl.multiply(nl.silu(nl.load(x[i])), nl.load(y[i])))
    return out


x, y = np.random.default_rng(0).standard_normal((2, 7, 128, 512), np.float32)
kl.compare(gate[2], x, y, reference=lambda x, y: jax.nn.silu(x) * y).assert_ok()

# %% [markdown]
# The `print` ran while the kernel was traced. A second launch replays the trace, and prints nothing.

# %%
result = gate[2](x, y)

# %% [markdown]
# ## More cores
#
# The default target, `trn3`, has two cores. The `jax` target has more, and the kernel needs no change.

# %%
with kl.target("jax"):
    np.testing.assert_allclose(gate[4](x, y), result, rtol=1e-5, atol=1e-6)

# %% [markdown]
# ## Cores that need each other
#
# To add up the whole stack, each core sums its own tiles and stores that to shared memory. `nisa.core_barrier` waits
# until all have done so. Then one core adds the partial sums.


# %%
@kl.jit
def stack_sum(x):
    core, cores = nl.program_id(0), nl.num_programs(0)
    partial = nl.ndarray((cores, *x.shape[1:]), nl.float32, buffer=nl.shared_hbm)
    out = nl.ndarray(x.shape[1:], nl.float32, buffer=nl.shared_hbm)

    nl.store(partial[core], add_up(x, range(core, x.shape[0], cores)))
    nisa.core_barrier(partial, cores=tuple(range(cores)))
    if core == 0:
        nl.store(out, add_up(partial, range(cores)))
    return out


def add_up(stack, indices):
    """A plain function: its instructions go into the trace of the kernel that calls it."""
    total = nl.zeros(stack.shape[1:], nl.float32)
    for i in indices:
        nisa.tensor_tensor(total, total, nl.load(stack[i]), nl.add)
    return total


comparison = kl.compare(stack_sum[2], x, reference=lambda x: jnp.sum(x, axis=0))
print(comparison)
comparison.assert_ok()
