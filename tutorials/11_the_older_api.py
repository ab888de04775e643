# %% [markdown]
# # 11. A convolution in NKI's older API
#
# University courses and much public code import `neuronxcc.nki`. There an instruction returns its result, `+=` adds a
# product in PSUM, index grids make strided views, and a mask hides a ragged edge. `kernellang run` gives a script that
# import, and so does `kl.install_as_nki()`.

# %%
import jax
import numpy as np

import kernellang as kl

kl.install_as_nki()

import neuronxcc.nki as nki  # noqa: E402
import neuronxcc.nki.isa as nisa  # noqa: E402
import neuronxcc.nki.language as nl  # noqa: E402

# %% [markdown]
# ## One matmul for each tap of the filter
#
# The channels lie across the partitions. A tap is then a matrix, and the pixels under it are a shifted view of the
# image. The kernel works on a strip of `rows` output rows at a time, and keeps the largest of each 2x2 pixels.


# %%
@nki.jit
def convolve_and_pool(image, filters, rows, is_masked=True):
    size, _, channels, features = filters.shape
    height, width = image.shape[1] - size + 1, image.shape[2] - size + 1
    out = nl.ndarray((features, height // 2, width // 2), image.dtype, buffer=nl.shared_hbm)

    # The dimensions before par_dim count blocks, and each block is a tile of its own.
    taps = nl.ndarray((size, size, nl.par_dim(channels), features), filters.dtype)
    for down in nl.affine_range(size):
        for across in nl.affine_range(size):
            taps[down, across] = nl.load(filters[down, across])

    for top in nl.affine_range(0, height, rows):
        c, y, x = nl.mgrid[0:channels, 0 : rows + size - 1, 0 : image.shape[2]]
        strip = nl.load(image[c, top + y, x], mask=(top + y < image.shape[1]) if is_masked else None)

        sums = nl.zeros((features, rows, width), nl.float32, buffer=nl.psum)
        for down in nl.affine_range(size):
            for across in nl.affine_range(size):
                sums += nisa.nc_matmul(taps[down, across], strip[:, nl.ds(down, rows), nl.ds(across, width)])

        # Two more axes, dy and dx, run over each window.
        f, y, x, dy, dx = nl.mgrid[0:features, 0 : rows // 2, 0 : width // 2, 0:2, 0:2]
        pooled = nl.max(sums[f, 2 * y + dy, 2 * x + dx], axis=[3, 4])

        f, y, x = nl.mgrid[0:features, 0 : rows // 2, 0 : width // 2]
        nl.store(out[f, top // 2 + y, x], pooled, mask=top // 2 + y < height // 2)
    return out


def reference(image, filters, rows):
    sums = jax.lax.conv_general_dilated(image[None], filters, (1, 1), "VALID", None, None, ("NCHW", "HWIO", "NCHW"))[0]
    return sums.reshape(len(sums), sums.shape[1] // 2, 2, sums.shape[2] // 2, 2).max(axis=(2, 4))


random = np.random.default_rng(0)
image = random.standard_normal((128, 62, 18), np.float32)
filters = random.standard_normal((3, 3, 128, 64), np.float32)

# %% [markdown]
# ## A finding
#
# Strips of 32 rows do not divide the 60 of the result. Without its mask, the last load leaves the image.

# %%
(finding,) = kl.check(convolve_and_pool, image, filters, 32, False)
print(finding)
assert finding.code == "out-of-bounds"

# %% [markdown]
# With the mask, the rest of that strip stays unwritten. The kernel computes on it all the same, which is no fault,
# since the store's mask keeps those results out.

# %%
comparison = kl.compare(convolve_and_pool, image, filters, 32, reference=reference, targets=["trn1", "trn2"])
print(comparison)
comparison.assert_ok()

# %% [markdown]
# ## A profile
#
# `nki.benchmark` gives kernellang's modelled time, and says so. Its result also holds the whole profile.

# %%
benchmarked = nki.benchmark(convolve_and_pool, platform_target="trn2")
benchmarked(image, filters, rows=2)
narrow = benchmarked.benchmark_result
print(narrow.profile)

# %% [markdown]
# Strips of two rows make many small matmuls and transfers. A bank of PSUM holds 512 sums, which is 32 of these rows.

# %%
benchmarked(image, filters, rows=32)
wide = benchmarked.benchmark_result
assert wide.nc_latency.get_latency_percentile(50) < narrow.nc_latency.get_latency_percentile(50)
wide.profile.save("convolution.html")
print("saved convolution.html")
