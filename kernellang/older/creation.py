"""New tensors."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from kernellang import isa as nisa
from kernellang import language as nl
from kernellang.ir import dtypes
from kernellang.ir.memory import ON_CHIP, SBUF, SHARED_HBM, Shape
from kernellang.ir.source import Site
from kernellang.older.declaration import BlockTile, Declaration, fill, par_dim
from kernellang.older.emission import OlderCall, in_sbuf
from kernellang.older.instance import GridInstance, current_instance
from kernellang.older.number_types import element_type, is_number
from kernellang.older.placement import INITIAL_VALUE, DirectAllocator
from kernellang.older.tensor import OlderTensor, as_tensor, as_tile
from kernellang.tensor.arguments import as_ints, as_space
from kernellang.tensor.tensor import NkiTensor
from kernellang.tracing.builder import fail


def wrapped(instance: GridInstance, tensor: NkiTensor) -> OlderTensor:
    """A whole tensor in HBM of today's API, as one of the older."""
    declaration = Declaration(instance, tensor.storage.site, tensor.shape, tensor.dtype, tensor.buffer)
    declaration.name, declaration.made_in, declaration.blocks[0] = tensor.name, None, BlockTile(tensor, None)
    return OlderTensor(declaration)


def _in_hbm(instance: GridInstance, site: Site, make: Any, *args: Any) -> OlderTensor:
    """The instances of a launch grid mean the same tensor by the same call."""
    key = site, instance.calls[site]
    instance.calls[site] += 1
    if key not in instance.in_hbm:
        instance.in_hbm[key] = wrapped(instance, instance.at(site, make, *args)).declaration
    return OlderTensor(instance.in_hbm[key])


def tile_shape(shape: Any) -> tuple[Shape, int]:
    """The sizes, with two from the partitions on, and how many count blocks."""
    sizes = as_ints(shape, "a size")
    marked = [axis for axis, size in enumerate(shape) if type(size) is par_dim] if len(sizes) > 1 else []
    if len(marked) > 1 or not sizes or min(sizes) < 1:
        advice = "every size is at least 1, and at most one is marked with nl.par_dim"
        fail("illegal-operand", f"a tile cannot have shape {sizes}", advice)
    blocks = marked[0] if marked else 0
    return sizes if len(sizes) > blocks + 1 else (*sizes, 1), blocks


def ndarray(shape: Any, dtype: Any, buffer: Any = None, name: str = "", **kwargs: Any) -> OlderTensor:
    """A new tensor with nothing written in it. `buffer` is a memory, or an allocator of `neuronxcc.nki.compiler`."""
    instance = current_instance("nl.ndarray")
    site, element = instance.site(), element_type(dtype)
    space = buffer.space if isinstance(buffer, DirectAllocator) else as_space(SBUF if buffer is None else buffer)
    if space not in ON_CHIP:
        arguments = as_ints(shape, "a size"), element, space, name
        tensor = _in_hbm(instance, site, NkiTensor, *arguments)
        if (tensor.shape, tensor.element) == arguments[:2]:
            return tensor
        if space is SHARED_HBM:
            message = f"the instances of the launch grid give {tensor.describe()} different shapes or types"
            fail("shared-mismatch", message, "they share it, so allocate it alike in each")
        return wrapped(instance, instance.at(site, NkiTensor, *arguments))
    sizes, blocks = tile_shape(shape)
    if sizes[blocks] > (limit := instance.builder.rules.partitions):
        message = f"a tile of shape {sizes} needs {sizes[blocks]} partitions, and {space} has {limit}"
        fail(
            "illegal-operand",
            message,
            f"add a block dimension, as in ({-(-sizes[blocks] // limit)}, nl.par_dim({limit}), ...)",
        )
    declaration = Declaration(instance, site, sizes, element, space, blocks)
    declaration.name, declaration.is_declared = name or "", True
    if isinstance(buffer, DirectAllocator) and buffer.address is not None and instance.places_tiles:
        # Kernels advance an address counter in a loop's body, and count on that happening only once.
        first = instance.allocators.setdefault(instance.place(site), buffer)
        declaration.placer = functools.partial(first.place, sizes, blocks, element.itemsize)
        instance.placed_at = instance.placed_at or site
    return OlderTensor(declaration)


def full(shape: Any, fill_value: Any, dtype: Any, buffer: Any = None, name: str = "", **kwargs: Any) -> OlderTensor:
    """A new tensor of one value. On chip, each block gets it when it is first used."""
    if not is_number(fill_value):
        fail("illegal-operand", f"fill_value must be a number, not {fill_value!r}", "assign a tile with t[...] =")
    tensor = ndarray(shape, dtype, buffer, name)
    if tensor.declaration.on_chip:
        tensor.declaration.fill = fill_value
        if tensor.declaration.placer is not None:
            tensor.declaration.instance.unplaced.setdefault(INITIAL_VALUE, tensor.declaration.site)
    else:
        advice = "make it with nl.ndarray, and fill it with nl.store(t, value=0)"
        tensor.declaration.instance.warn(
            "unsupported", "AWS's compiler gives no initial value to a tensor in HBM", advice
        )
        tensor[...] = fill_value
    return tensor


def zeros(shape: Any, dtype: Any, buffer: Any = None, name: str = "", **kwargs: Any) -> OlderTensor:
    """A new tensor of zeros. In PSUM, that starts a sum for `+=`."""
    return full(shape, 0, dtype, buffer, name)


def ones(shape: Any, dtype: Any, buffer: Any = None, name: str = "", **kwargs: Any) -> OlderTensor:
    """A new tensor of ones."""
    return full(shape, 1, dtype, buffer, name)


def _like(a: Any, dtype: Any, buffer: Any) -> tuple[Any, Any, Any]:
    tensor = as_tensor(a, "a")
    shape = [par_dim(size) if axis == tensor.blocks else size for axis, size in enumerate(tensor.shape)]
    return shape, tensor.element if dtype is None else dtype, buffer or tensor.buffer


def empty_like(a: Any, dtype: Any = None, *, buffer: Any = None, name: str = "", **kwargs: Any) -> OlderTensor:
    """A new tensor with the shape of `a`, and by default its type and memory."""
    return ndarray(*_like(a, dtype, buffer), name)


def zeros_like(a: Any, dtype: Any = None, *, buffer: Any = None, name: str = "", **kwargs: Any) -> OlderTensor:
    """Zeros with the shape of `a`, and by default its type. They are in SBUF unless `a` is in PSUM."""
    return zeros(*_like(a, dtype, buffer or (None if as_tensor(a, "a").declaration.on_chip else SBUF)), name)


def memset(
    shape: Any, value: Any, dtype: Any, *, mask: Any = None, engine: nisa.engine = nisa.engine.unknown, **kwargs: Any
) -> OlderTensor:
    """A tile of one value."""
    if not is_number(value):
        fail("illegal-operand", f"the value must be a number, not {value!r}", "copy a tile with nl.copy")
    call = OlderCall("nisa.memset", tile_shape(shape)[0], mask, fill, value, engine)
    if value == 0:
        call.kind = "zeros"
    return call.value(element_type(dtype), None if value == 0 else dtype)


def rand(shape: Any, dtype: Any = np.float32, **kwargs: Any) -> OlderTensor:
    """A tile of values uniform in [0, 1)."""
    sizes = tile_shape(shape)[0]
    call = OlderCall("nl.rand", sizes, None, lambda dtype: nl.rand(sizes, dtype))
    call.makes_tile = True
    return call.value(element_type(dtype), dtype)


def random_seed(seed: Any, *, mask: Any = None, **kwargs: Any) -> None:
    """Seeds `rand` and `dropout`, from an int or a tile of one element."""
    tile = full((1, 1), seed, dtypes.int32) if is_number(seed) else as_tile(seed, "seed")
    OlderCall("nl.random_seed", tile.shape, mask, lambda view: nl.random_seed(in_sbuf(view)), tile).now(None)


def shared_constant(constant: Any, dtype: Any = None, **kwargs: Any) -> OlderTensor:
    """A tensor in HBM that holds an array."""
    if type(constant) is OlderTensor:  # the array came in among the arguments
        return constant
    instance, values = current_instance("nl.shared_constant"), np.asarray(constant)
    narrower = {"float64": dtypes.float32, "int64": dtypes.int32}.get(values.dtype.name, values.dtype)
    array = values.astype(element_type(narrower if dtype is None else dtype).host)
    if array.dtype.kind in "iu" and not np.array_equal(array, values):
        fail("bad-argument", f"the constant's values do not fit in {array.dtype}", "give a wider dtype")
    site = instance.site()
    tensor = _in_hbm(instance, site, nl.shared_constant, array)
    held = tensor.declaration.blocks[0].tile.storage.data
    if held is None or held.shape != array.shape or held.tobytes() != array.tobytes():
        tensor = wrapped(instance, instance.at(site, nl.shared_constant, array))
    return tensor


def shared_identity_matrix(n: int, dtype: Any = np.uint8, **kwargs: Any) -> OlderTensor:
    """An n by n identity matrix in HBM."""
    return shared_constant(np.identity(n, np.uint8), dtype)
