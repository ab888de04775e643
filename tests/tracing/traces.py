"""Holding a trace with calls and repeats against the plain trace of the same kernel."""

import dataclasses
from unittest import mock

import kernellang as kl
from kernellang.ir import ops
from kernellang.ir.inline import inline
from kernellang.ir.memory import View
from kernellang.tracing import builder, functions
from kernellang.tracing.folding import decoding


def spelled_out(program):
    """All that the inlined program says, with buffers numbered by their first use."""
    numbers, latest = {}, [None]

    def lines(site):
        return [(each.file, each.offset) for each in site.stack()]

    def plain(value):
        if isinstance(value, View):
            it, index = value.storage, value.index
            buffer = (it.shape, it.dtype, it.space, it.core, it.name, it.address, it.written, it.punned, lines(it.site))
            index = index and (plain(index.values), index.scale, index.limit, index.skip)
            strides = [stride for stride, size in zip(value.strides, value.shape, strict=True) if size > 1]
            return numbers.setdefault(it, len(numbers)), buffer, value.dtype, value.shape, strides, value.offset, index
        if isinstance(value, ops.Instruction):
            goes_on, latest[0] = latest[0] is value, value
            return goes_on, value.name, value.engine, value.core, lines(value.site)
        if isinstance(value, ops.Op | ops.Iota):
            return type(value), [plain(getattr(value, field.name)) for field in dataclasses.fields(value)]
        return [plain(each) for each in value] if isinstance(value, tuple | list) else repr(value)

    flat = inline(program)
    return plain(flat.schedule), plain(flat.returned)


def plain_trace(kernel, *args, **keywords):
    """With no folding, no memoised instruction, and each `kl.function` run as if undecorated."""
    with mock.patch.object(builder, "FOLD_EVERY", 1 << 40), mock.patch.object(functions, "_template", lambda *_: None):
        return kl.trace(kernel, *args, **keywords)


def folded_trace(kernel, *args, every=1, shortest=0, **keywords):
    with mock.patch.object(builder, "FOLD_EVERY", every), mock.patch.object(decoding, "SHORTEST_REPEAT", shortest):
        return kl.trace(kernel, *args, **keywords)
