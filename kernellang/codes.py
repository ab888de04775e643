"""The catalogue of error codes. A code is a stable word; `kernellang explain CODE` shows each with examples."""

CODES = {
    "out-of-bounds": "An index, slice, access pattern or address lies outside its tensor or memory.",
    "illegal-operand": "An operand has a memory, size, type or first partition that the instruction does not take.",
    "unsupported": "The target, or kernellang, lacks this instruction, type, size or feature.",
    "traced-value": "Python asked for the contents of a tile or register, which exist only when the kernel runs.",
    "outside-kernel": "An instruction or a tensor was used outside the kernel or loop body that it belongs to.",
    "bad-launch": "The brackets of a launch do not hold one positive integer, or `jit` was given an unknown keyword.",
    "too-many-cores": "A launch asks for more logical cores than the target has.",
    "bad-argument": "An argument cannot be given to a kernel, or cannot take what the kernel writes to it.",
    "bad-result": "A kernel returns something that cannot leave the device, or its cores return different things.",
    "shared-mismatch": "The cores do not agree on their shared_hbm allocations.",
    "deadlock": "A core waits at a barrier or a sendrecv that the other core never reaches.",
    "race": "Two cores touch the same shared bytes, one of them writing, with nothing to order them.",
    "uninitialized-read": "Data that nothing wrote reaches a result.",
    "unwritten-output": "Nothing writes some part of a returned tensor.",
    "capacity": "The live tiles do not fit on the chip (an error), or would spill to HBM (a warning).",
    "overwritten-tile": "A hand-placed tile is read after another tile at the same address overwrote its data.",
    "unsafe-accumulate": "A matmul adds onto PSUM that no matmul wrote, which this generation leaves undefined.",
    "divergent-control-flow": "The cores run different device loops, or one loop a different number of times.",
    "too-many-trips": "A device loop ran past `max_trips`.",
    "too-many-instructions": "A trace grew past `max_instructions`.",
    "nan": "On request: an instruction made a NaN or an infinity from inputs that had none.",
    "precision-loss": "On request: an integer lost bits on its way through float32.",
    "out-of-domain": "On request: an activation was given a value outside the range that the hardware's fit covers.",
    "bad-option": "`kl.options` was given an unknown code or an impossible value.",
    "bad-machine": "A target's name, machine file or override is wrong.",
    "bad-file": "A file cannot be read or written, or is not of the kind that the command takes.",
    "bad-binary": "`kl.load` was given a file that is cut short, altered, or of a version that it cannot read.",
    "bad-hint": "A hint to `kl.compile` is malformed, or cannot be met.",
    "bad-install": "A package that kernellang needs is missing, or is hidden by another of the same name.",
}

# These cost time on every launch, so they are off until `kl.options` asks for them.
ON_REQUEST = ("nan", "precision-loss", "out-of-domain")
