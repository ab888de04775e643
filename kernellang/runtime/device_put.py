"""`kl.device_put`: a copy of the user's arrays on the device."""

from __future__ import annotations

from typing import Any

import numpy as np

from kernellang.callsite import refuse, user_facing
from kernellang.runtime.host_device import put_array
from kernellang.runtime.ports import with_scalars_as_arrays
from kernellang.targets import arrays, selection
from kernellang.targets.device_array import DeviceArray
from kernellang.tracing.call import array_signature
from kernellang.tracing.trees import replace_leaves


@user_facing
def device_put(x: Any, *, target: selection.TargetLike | None = None) -> Any:
    """A copy of an array, or of each array in a tuple, list or dict, that stays on the target's device."""
    chosen = selection.target(target)

    def put(array: Any, name: str) -> DeviceArray | None:
        if arrays.kind_of(array) is None:
            return None
        if arrays.kind_of(array) in ("shape", "tracer"):
            refuse("bad-argument", f"argument {name} has no data", "pass a NumPy, JAX or torch array")
        host = arrays.to_numpy(array)
        if host.dtype.kind not in "iu" and arrays.dtype_of(host.dtype) is None:
            array_signature(name, array)  # which refuses it
        return put_array(host, name, chosen)

    if np.isscalar(x) and not isinstance(x, np.generic):
        refuse("bad-argument", f"{x!r} is not an array", "a number is a constant: pass it to the kernel as it is")
    return replace_leaves(with_scalars_as_arrays(x), "x", put)
