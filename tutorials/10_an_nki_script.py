# %% [markdown]
# # 10. Bringing an NKI script
#
# Code that imports AWS's `nki` runs unchanged. Here is such a script, as you might have it on disk. It does not
# mention kernellang.

# %%
import runpy
import subprocess
import sysconfig
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import kernellang as kl

SCRIPT = '''
import nki
import nki.isa as nisa
import nki.language as nl
import numpy as np


@nki.jit
def running_mean(x, decay):
    """y[t] = decay * y[t - 1] + (1 - decay) * x[t], along each row."""
    out = nl.ndarray(x.shape, dtype=x.dtype, buffer=nl.shared_hbm)
    tile = nl.ndarray(x.shape, dtype=nl.float32, buffer=nl.sbuf)
    decays = nl.ndarray(x.shape, dtype=nl.float32, buffer=nl.sbuf)
    nisa.dma_copy(dst=tile, src=x)
    nisa.memset(dst=decays, value=decay)
    nisa.tensor_scalar(dst=tile, data=tile, op0=nl.multiply, operand0=1 - decay)
    nisa.tensor_tensor_scan(dst=tile, data0=decays, data1=tile, initial=0.0, op0=nl.multiply, op1=nl.add)
    nisa.dma_copy(dst=out, src=tile)
    return out


if __name__ == "__main__":
    print(nki.simulate(running_mean)(np.ones((1, 4), np.float32), 0.5))
'''
Path("nki_running_mean.py").write_text(SCRIPT)
print("saved nki_running_mean.py")

# %% [markdown]
# ## From a shell
#
#     kernellang run nki_running_mean.py --target trn2
#
# For a project's tests it is `pytest --kernellang`.

# %%
command = [Path(sysconfig.get_path("scripts"), "kernellang"), "run", "nki_running_mean.py", "--target", "trn2"]
print(subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout)

# %% [markdown]
# ## From Python
#
# After `kl.install_as_nki()`, `import nki` gives kernellang in this process. The script's kernel is then a kernel like
# any other, for all the tools and machines of the earlier lessons.

# %%
kl.install_as_nki()
running_mean = runpy.run_path("nki_running_mean.py")["running_mean"]


def reference(x, decay):
    def step(mean, column):
        mean = decay * mean + (1 - decay) * column
        return mean, mean

    return jax.lax.scan(step, jnp.zeros(len(x)), x.T)[1].T


x = np.random.default_rng(0).standard_normal((128, 64), np.float32)
comparison = kl.compare(running_mean, x, 0.9, reference=reference, targets=["trn1", "trn3", "spatial"])
print(comparison)
comparison.assert_ok()
