# %% [markdown]
# # 6. Flash attention and its gradient
#
# Attention is `softmax(q @ k.T / sqrt(size)) @ v`. Flash attention never holds all the scores. For a block of queries
# it passes over the keys, and keeps three running values: the largest score, the sum of the weights, and the weighted
# sum of `v`. When the largest score grows, the other two are scaled down to match.
#
# The tensor engine contracts over the partitions, so `q`, `k` and the weights are transposed on their way to it. A
# query sees no later key: those blocks are left out of the trace, and only the block on the diagonal needs a mask.

# %%
import jax
import jax.numpy as jnp
import numpy as np

import kernellang as kl
import kernellang.isa as nisa
import kernellang.language as nl

BLOCK = 128
MASKED = -1e30


@kl.jit
def attention(q, k, v):
    tokens, size = q.shape
    out = nl.ndarray(q.shape, q.dtype, buffer=nl.shared_hbm)
    blocks = [slice(start, min(start + BLOCK, tokens)) for start in range(0, tokens, BLOCK)]
    for i in range(nl.program_id(0), len(blocks), nl.num_programs(0)):
        queries = nl.load_transpose2d(q[blocks[i]])
        rows = queries.shape[1]
        peak = nl.full((rows, 1), MASKED, nl.float32)
        total, weighted = nl.zeros((rows, 1), nl.float32), nl.zeros((rows, size), nl.float32)
        for j in range(i + 1):
            products = nl.matmul(queries, nl.load_transpose2d(k[blocks[j]]), transpose_x=True)
            scores = nl.multiply(products, size**-0.5)
            if j == i:  # keep the scores where row - column >= 0
                nisa.affine_select(scores, [[-1, rows]], 1, scores, MASKED, cmp_op=nl.greater_equal)

            new_peak = nl.maximum(peak, nl.max(scores, axis=1, keepdims=True))
            weights = nl.exp(nl.subtract(scores, new_peak))
            fade = nl.exp(nl.subtract(peak, new_peak))
            total = nl.add(nl.multiply(total, fade), nl.sum(weights, axis=1, keepdims=True))
            turned = nl.copy(nl.transpose(weights))  # from PSUM, where a transpose lands, to SBUF
            weighted = nl.add(nl.multiply(weighted, fade), nl.matmul(turned, nl.load(v[blocks[j]]), transpose_x=True))
            peak = new_peak
        nl.store(out[blocks[i]], nl.multiply(weighted, nl.reciprocal(total)))
    return out


def reference(q, k, v):
    scores = q @ k.T / q.shape[1] ** 0.5
    return jax.nn.softmax(jnp.where(jnp.tri(len(q), dtype=bool), scores, -jnp.inf)) @ v


q, k, v, goal = np.random.default_rng(0).standard_normal((4, 384, 64), np.float32)
comparison = kl.compare(attention[2], q, k, v, reference=reference)
print(comparison)
comparison.assert_ok()

# %% [markdown]
# ## The gradient
#
# There is no backward kernel to write. On JAX's tracers a kernel is a JAX function, so `jax.grad`, `jax.jit` and
# `jax.vmap` apply to it. This gradient runs in JAX, not on the modelled chip. It is the reference against which you
# would test a backward kernel of your own.


# %%
def gradients(attend):
    def loss(q, k, v):
        return jnp.sum((attend(q, k, v) - goal) ** 2)

    return jax.jit(jax.grad(loss, argnums=(0, 1, 2)))(q, k, v)


for name, got, expected in zip("qkv", gradients(attention[2]), gradients(reference), strict=True):
    print(f"d loss / d {name}: largest {abs(expected).max():.3g}, largest error {abs(got - expected).max():.3g}")
    np.testing.assert_allclose(got, expected, rtol=1e-4, atol=1e-4)
