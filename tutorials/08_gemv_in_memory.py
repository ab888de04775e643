# %% [markdown]
# # 8. GEMV in memory
#
# A matrix-vector product uses each weight once, so its time is that of fetching the matrix. GDDR6-AiM does not fetch
# it: each bank of the DRAM has a multiplier, and only the vector and the results travel.
#
# The kernel is an ordinary one, in tiles. On the target `pim`, the compiler finds the whole product in its dataflow and
# gives that to the banks. What they cannot do runs on the host.

# %%
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import kernellang as kl
import kernellang.isa as nisa
import kernellang.language as nl


@kl.jit
def gemv(w, x):
    out = nl.ndarray((w.shape[0], 1), nl.float32, buffer=nl.shared_hbm)
    for m in range(0, w.shape[0], 128):
        sums = nl.ndarray((128, 1), nl.float32, buffer=nl.psum)
        for k in range(0, w.shape[1], 128):
            nisa.nc_matmul(sums, nl.load_transpose2d(w[m : m + 128, k : k + 128]), nl.load(x[k : k + 128]))
        nl.store(out[m : m + 128], nl.relu(sums))
    return out


def reference(w, x):
    return jax.nn.relu(jnp.matmul(w, x, preferred_element_type=jnp.float32))


random = np.random.default_rng(0)
w, x = (random.standard_normal(shape).astype(jnp.bfloat16) for shape in ((384, 4096), (4096, 1)))

compiled = kl.compile(gemv, w, x, target=kl.target("pim", channels=4))
print(compiled.stages["products"])
profile = kl.profile(compiled)
print(f"modelled: {profile.seconds * 1e6:.1f} us, against {profile.host_only_seconds * 1e6:.1f} us on the host alone")
print(f"laying the matrix out in the banks, once: {profile.load_seconds * 1e6:.1f} us")

# %% [markdown]
# ## Two orders
#
# The banks work on one *group* of outputs at a time, one output in each bank. They take the vector from a buffer that
# holds one *chunk* of it. So the matrix is a grid of groups by chunks, and there are two ways through it.
#
# - **Row-major** finishes a group in the accumulators, and has to send the chunks again for each group.
# - **Column-major** sends each chunk once, and has to read out and put back the sums for each chunk. They are rounded
#   to `bfloat16` every time.

# %%
programs = {
    tiling: kl.compile(gemv, w, x, target=kl.target("pim", channels=4, tiling=tiling))
    for tiling in ("row-major", "column-major")
}
for tiling, program in programs.items():
    kl.compare(program, w, x, reference=reference).assert_ok()
    error, profile = np.abs(np.asarray(program(w, x)) - reference(w, x)).mean(), kl.profile(program)
    print(f"{tiling}: mean error {error:.3f}, {profile.cycles:,} cycles")
    print("   ", ", ".join(f"{cycles:,} for {phase}" for phase, cycles in profile.breakdown.items() if cycles))

# %% [markdown]
# The instructions show the same. `WR_GB` sends a chunk, `MAC_ABK` multiplies in all banks, `WR_BIAS` sets the
# accumulators, and `RD_MAC` reads them, or `RD_AF` after the activation `AF`.

# %%
traces = {
    tiling: [line.split()[1:] for line in program.assembly.splitlines() if line.startswith("AiM")]
    for tiling, program in programs.items()
}
for tiling, trace in traces.items():
    print(f"{tiling}:", *(name for name, *_ in trace[:13]), "...")


# %%
def path(trace):
    """The chunk and the group of each MAC_ABK, by the addresses that its vector came from and its sums went to."""
    visits, waiting = [], []
    for name, *fields in trace:
        if name == "WR_GB":
            source = int(fields[1])
        elif name == "MAC_ABK":
            waiting.append(source)
        elif name in ("RD_MAC", "RD_AF"):
            visits += [(source, int(fields[0])) for source in waiting]
            waiting = []
    return [np.unique(addresses, return_inverse=True)[1] for addresses in zip(*visits, strict=True)]


figure, pair = plt.subplots(1, 2, figsize=(9, 4), sharey=True, layout="constrained")
for axes, (tiling, trace) in zip(pair, traces.items(), strict=True):
    chunks, groups = path(trace)
    axes.quiver(chunks[:-1], groups[:-1], np.diff(chunks), np.diff(groups), angles="xy", scale_units="xy", scale=1)
    axes.plot(chunks, groups, "o")
    sent, read = (sum(name.startswith(prefix) for name, *_ in trace) for prefix in ("WR_GB", "RD_"))
    axes.set(title=f"{tiling}: {sent} chunks sent, {read} read-outs", xlabel="chunk of inputs")
    axes.set(xticks=np.unique(chunks), yticks=np.unique(groups))
pair[0].set(ylabel="group of outputs")
pair[0].invert_yaxis()
figure.savefig("orders.png")
print("saved orders.png")

# %% [markdown]
# ## More accumulators close the gap
#
# With more accumulators in a bank, row-major serves several groups from each chunk that it sends. `kl.sweep` profiles
# a kernel over a grid of the machine's parameters. A matrix in a host array would be laid out in every call, and the
# times would include that, so it goes to the device first.

# %%
grid = {"accumulators": [1, 2, 8], "tiling": ["row-major", "column-major"]}
with kl.target("pim", channels=4):
    print(kl.sweep(gemv, kl.device_put(w), x, grid=grid, executor=1))
