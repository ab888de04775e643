# %% [markdown]
# # 9. Compiling a model
#
# `kl.compile` also takes a whole model: a JAX function as here, an ONNX file or a torch module. It builds one program
# from the kernels of `stdlib_kernels`. The arrays that the function closes over become weights, which stay on the
# device.

# %%
import jax
import jax.numpy as jnp
import numpy as np

import kernellang as kl

random = np.random.default_rng(0)
up, down, head = (
    random.standard_normal(shape, np.float32) / shape[0] ** 0.5 for shape in ((128, 256), (256, 128), (128, 10))
)


def classify(x):
    normal = x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + 1e-6)
    hidden = jax.nn.relu(normal @ up)
    x = x + hidden @ down
    return jax.nn.softmax(x @ head)


x = random.standard_normal((256, 128), np.float32)
compiled = kl.compile(classify, x, target="trn3")
probabilities = np.asarray(compiled(x))  # the result stays on the device until it is asked for
print("the first classes:", probabilities[:16].argmax(axis=1))

# %% [markdown]
# With no reference given, a compiled function is compared with itself as JAX runs it.

# %%
comparison = kl.compare(compiled, x)
print(comparison)
comparison.assert_ok()

# %% [markdown]
# ## What the compiler decided
#
# A node is named for its line in this file. The stage `graph` shows which nodes were fused into each kernel, and
# whether each result between kernels stays on the chip or goes through DRAM.

# %%
print(compiled.stages["graph"])

# %% [markdown]
# ## Other machines, fewer bits
#
# The same function compiles for every target. `precision="16"` narrows the operands of the products, which costs
# accuracy and may save time. In memory, products are always of 16 bits.

# %%
for target, precision in ("trn3", None), ("trn3", "16"), ("spatial", None), ("spatial", "16"), ("pim", None):
    variant = kl.compile(classify, x, target=target, precision=precision)
    comparison = kl.compare(variant, x)
    comparison.assert_ok()
    error, seconds = comparison.rows[0].max_error, kl.profile(variant).seconds
    print(f"{target:8} precision={precision!s:5} largest error {error:.0e}, modelled {seconds * 1e6:.1f} us")

# %% [markdown]
# ## One file
#
# A binary holds the program and the weights, and runs with no source. `kernellang inspect classify.klb` prints its
# stages.

# %%
compiled.save("classify.klb")
np.testing.assert_array_equal(kl.load("classify.klb")(x), probabilities)
print("saved classify.klb")
