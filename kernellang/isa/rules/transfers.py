"""Rows of the DMA instructions."""

from __future__ import annotations

import numbers
from typing import Any

from kernellang.ir.dtypes import uint32
from kernellang.ir.memory import HBM, ON_CHIP, PRIVATE_HBM, SBUF, View, is_contiguous
from kernellang.isa.partitions import first_byte, row_length
from kernellang.isa.rules.constraints import (
    each,
    engines,
    equal_dtypes,
    equal_sizes,
    forbid,
    in_memory,
    index_kind,
    operators,
    require,
    unconverted_mx,
    where,
)
from kernellang.isa.rules.row import OperandRule, Usage, error, needs, stop, taken, warning
from kernellang.isa.rules.sources import (
    COMMON,
    DGE_GUIDE,
    ISA,
    ISA_07,
    ISA_08,
    LIBRARY,
    NOTES,
    OURS,
    STUBS,
    TRN2_GUIDE,
    Citation,
)

TRANSPOSE_AXES = {2: (1, 0), 3: (2, 1, 0), 4: (3, 1, 2, 0)}
_MOVES, _EXCHANGES = "dma_copy dma_transpose", "sendrecv sendrecv_compute"
_GPSIMD_DMA_MAX = 256


def _kinds(use: Usage) -> set[str | None]:
    return set(map(index_kind, use.tensors.values())) - {None}


def _gathers(use: Usage) -> bool:
    return "vector" in _kinds(use)


def _by_hardware(use: Usage) -> bool:
    return bool(use.dge_mode == "hwdge")


def _other_count(use: Usage, view: View) -> str | None:
    dst = use.dst
    if view.size == dst.size:
        return None
    return f"has shape {view.shape} ({view.size} elements) and dst has shape {dst.shape} ({dst.size})"


def _is_batched(view: Any) -> bool:
    """Whether it takes its rows from several columns of its index tile."""
    return index_kind(view) == "vector" and view.shape[0] > view.dynamic.source.shape[0]


def _gathers_batch(use: Usage) -> bool:
    return _is_batched(use.src)


def _is_whole_batch(use: Usage) -> bool:
    indices = use.src.dynamic.source
    return bool(indices.shape[0] == 128 and use.src.shape[0] == indices.size)


def _has_gaps(use: Usage, view: View) -> str | None:
    first = int(view is use.src or view.storage.space in ON_CHIP)
    return None if is_contiguous(view.shape[first:], view.strides[first:]) else "is not contiguous"


def _transposed(use: Usage) -> tuple[int, ...]:
    return tuple(use.src.shape[axis] for axis in TRANSPOSE_AXES[use.src.ndim])


def _gathers_rows(use: Usage) -> bool:
    return index_kind(use.src) == "vector"


def _hardware_transposes(use: Usage) -> bool:
    shape = use.src.shape
    fits = shape[0] == 16 if len(shape) == 2 else shape[0] in (1, 2, 4, 8, 16) and shape[0] * shape[-2] % 16 == 0
    return bool(fits and shape[-1] <= 128 and use.src.dtype.itemsize == 2)


def _software_transposes(use: Usage) -> bool:
    src = use.src
    return bool(src.storage.space in HBM and src.dtype.itemsize == 2 and src.shape[-1] <= 128 and not src.shape[0] % 16)


def _transposes_by(use: Usage) -> bool:
    indices = use.src.dynamic.source
    return bool(
        indices.ndim == 2 and not indices.shape[0] % 16 and (row_length(indices) == 1 or indices.shape[0] == 128)
    )


def _sources(use: Usage) -> list[View]:
    return [view for role, view in use.tensors.items() if role != "dst"]


def _updates_dst(use: Usage) -> bool:
    sources = _sources(use)
    return len(sources) == 2 and any(view.storage is use.dst.storage for view in sources)


def _joins_hbm_and_sbuf(use: Usage) -> bool:
    return all((index_kind(view) == "vector") != (view.storage.space is SBUF) for view in use.tensors.values()) and any(
        view.storage.space is SBUF for view in use.tensors.values()
    )


def priority_rows(subjects: str, source: Citation) -> tuple[OperandRule, ...]:
    in_range = require(
        "`priority` is 0 to 3.",
        lambda use: use.priority is None or (isinstance(use.priority, numbers.Integral) and 0 <= int(use.priority) < 4),
        "priority is {priority!r}",
        "use 0, 1, 2 or 3",
    )
    is_given = needs(4, subjects, source, "priority=", lambda use: use.priority is not None)
    return is_given, error(subjects, source, in_range)


_MODES = (
    *priority_rows(f"{_MOVES} {_EXCHANGES}", ISA),
    taken(_MOVES, ISA, "a DMA with priority=", "leave it out", lambda use: use.priority is not None, since="0.4"),
    taken(
        _MOVES,
        ISA,
        "a DMA whose modes are given by position, with no priority ahead of them",
        "pass oob_mode= and dge_mode= as keywords",
        lambda use: use.lacks_priority,
        until="0.3",
    ),
    taken(
        _MOVES,
        NOTES,
        "a dge_mode given as an int",
        "pass a member of nisa.dge_mode",
        lambda use: use.dge_mode_is_int,
        until="0.3",  # whose notes refuse it, and whose library does it
        contested=True,
    ),
    taken("dma_copy", STUBS, "dma_copy with engine=", "leave it out", lambda use: use.named is not None, since="0.3"),
    needs(3, _MOVES, ISA, "dge_mode.hwdge", _by_hardware),
    error(
        "dma_copy",
        NOTES,
        forbid(
            "`dge_mode.hwdge` does not convert.",
            lambda use: _by_hardware(use) and use.dst.dtype is not use.src.dtype,
            "dge_mode.hwdge cannot convert {src.dtype} to {dst.dtype}",
            "use dge_mode.swdge, or convert with nisa.tensor_copy",
        ),
    ),
    error(
        "dma_copy",
        ISA,
        require(
            "`engine` is sync or scalar, and is given only with `dge_mode.hwdge`.",
            lambda use: use.named is None or (_by_hardware(use) and use.named in ("sync", "scalar")),
            "engine.{named} cannot start this DMA",
            "engine= is sync or scalar, with dge_mode.hwdge",
        ),
    ),
    error(
        _MOVES,
        DGE_GUIDE,
        forbid(
            "With a vector offset, `dge_mode` is `swdge` or `unknown`.",
            lambda use: use.dge_mode in ("hwdge", "none") and _gathers(use),
            "dge_mode.{dge_mode} cannot gather or scatter",
            "use dge_mode.swdge, or leave dge_mode out",
        ),
    ),
    warning(
        _MOVES,
        DGE_GUIDE,
        forbid(
            "With a scalar offset, `dge_mode` is not `none`. The guide's text says so, and its table does not.",
            lambda use: use.dge_mode == "none" and "scalar" in _kinds(use),
            "dge_mode.none makes its descriptors ahead of time, and the address is known only at run time",
            "use dge_mode.hwdge or swdge, or leave dge_mode out",
        ),
    ),
)

_COPIES = (
    stop(
        "dma_copy dma_compute",
        ISA,
        each(
            "",
            "The tensors have equally many elements.",
            _other_count,
            "a DMA needs equal element counts; at a ragged edge, slice the tile as well as the tensor",
        ),
    ),
    stop(_MOVES, COMMON, unconverted_mx("dst src")),
    stop(
        _MOVES,
        OURS,
        forbid(
            "With `oob_mode.skip`, only one side has a run-time index.",
            lambda use: use.skips and index_kind(use.dst) and index_kind(use.src),
            "both sides have a run-time index with oob_mode.skip",
            "go through a tile",
        ),
        "unsupported",
    ),
    error(
        "dma_copy",
        ISA_07,
        forbid(
            "A scatter takes its indices from one column.",
            lambda use: _is_batched(use.dst),
            "dst has {dst.shape[0]} rows, and its index tile has shape {dst.dynamic.source.shape}",
            "only a gather reads several columns of indices: scatter a column at a time",
        ),
        older=False,
    ),
    error(
        "dma_copy",
        ISA_07,
        where(
            "In a gather by several columns of indices",
            _gathers_batch,
            require(
                "The index tile is (128, M), and `src` has 128 M rows.",
                _is_whole_batch,
                "src has {src.shape[0]} rows, and its index tile has shape {src.dynamic.source.shape}",
                "give a (128, M) index tile and a first count of 128 * M, or gather a column at a time",
            ),
        ),
        older=False,
    ),
    error(
        "dma_copy",
        ISA_07,
        where(
            "In a gather by several columns of indices",
            _gathers_batch,
            each("dst src", "`dst` and each row of `src` are contiguous.", _has_gaps, "gather a column at a time"),
        ),
        older=False,
    ),
    taken(
        "dma_copy",
        ISA_07,
        "dma_copy with several columns in its vector_offset",
        "gather a column at a time",
        _gathers_batch,
        since="0.7",
    ),
    error(
        "dma_copy",
        ISA_08,
        require(
            "`dma_engines` is 1 to 16. Only its name and type are known; it is taken as the most engines to use.",
            lambda use: use.dma_engines is None or 1 <= use.dma_engines <= 16,
            "dma_engines is {dma_engines}",
            "a core has 16 DMA engines: give 1 to 16, or leave it out",
        ),
    ),
    taken(
        "dma_copy",
        ISA_08,
        "dma_copy with dma_engines=",
        "leave it out",
        lambda use: use.dma_engines is not None,
        since="0.8",
    ),
    stop("dma_copy", NOTES, operators("dst_rmw_op", ("add",))),
    taken(
        "dma_copy",
        NOTES,
        "dma_copy with dst_rmw_op= or unique_indices=",
        "add with nisa.dma_compute(dst, [dst, src], nl.add)",
        lambda use: use.dst_rmw_op is not None or use.unique_indices is not None,
        until="0.2",
    ),
)

_TRANSPOSES = (
    error("dma_transpose", ISA, in_memory("dst", SBUF)),
    error("dma_transpose", ISA, equal_dtypes("dst src")),
    stop(
        "dma_transpose",
        ISA,
        require(
            "The axes are (1, 0), (2, 1, 0) or (3, 1, 2, 0), by the rank of `src`.",
            lambda use: use.src.ndim in TRANSPOSE_AXES and use.axes in (None, TRANSPOSE_AXES[use.src.ndim]),
            "cannot transpose shape {src.shape} by axes {axes}",
            "the axes are (1, 0), (2, 1, 0) or (3, 1, 2, 0), by the rank of src",
        ),
    ),
    stop(
        "dma_transpose",
        NOTES,
        require(
            "`dst` has exactly the shape of `src` transposed.",
            lambda use: use.dst.shape == _transposed(use),
            lambda use: f"dst has shape {use.dst.shape}, and src transposed has shape {_transposed(use)}",
            "give dst exactly that shape",
        ),
    ),
    warning(
        "dma_transpose",
        TRN2_GUIDE,
        require(
            "The dtype has 2 or 4 bytes.",
            lambda use: use.src.dtype.itemsize > 1,
            "src is {src.dtype}, and DMA transposes only types of 2 or 4 bytes",
            "transpose pairs of bytes through a .view(), or use nisa.nc_transpose",
        ),
        older=False,
    ),
    warning(
        "dma_transpose",
        LIBRARY,
        forbid(
            "`dst` starts at a multiple of 32 bytes.",
            lambda use: use.dst.storage.space is SBUF and first_byte(use.dst) % 32,
            lambda use: f"dst starts at byte {first_byte(use.dst)} of its partitions",
            "a transposing DMA writes at multiples of 32 bytes: pad what lies ahead of dst",
        ),
        generations=(3, 4),
        older=False,
    ),
    error(
        "dma_transpose",
        ISA,
        forbid(
            "Without a run-time index, `dge_mode` is not `swdge`.",
            lambda use: use.dge_mode == "swdge" and not _kinds(use),
            "dge_mode.swdge transposes only with a run-time index",
            "leave dge_mode out",
        ),
    ),
    error(
        "dma_transpose dma_compute",
        NOTES,
        forbid(
            "`oob_mode.skip` comes with a run-time index.",
            lambda use: use.skips and not _kinds(use),
            "oob_mode.skip is given, and no tensor has a run-time index",
            "leave oob_mode out",
        ),
    ),
    error(
        "dma_transpose",
        ISA,
        forbid(
            "`dge_mode.hwdge` takes a 2-byte dtype, a last dimension up to 128 and 16 rows. From rank 3 on, the rows "
            "are 1, 2, 4, 8 or 16, and their product with the next to last dimension is a multiple of 16.",
            lambda use: _by_hardware(use) and not _gathers_rows(use) and not _hardware_transposes(use),
            lambda use: f"dge_mode.hwdge cannot transpose {use.src.dtype}{list(use.src.shape)}",
            "it takes a 2-byte dtype, 16 rows and a last dimension up to 128; leave dge_mode out",
        ),
    ),
    taken(
        "dma_transpose",
        NOTES,
        "a dma_transpose with hwdge of other than 16 rows of 128",
        "leave dge_mode out",
        lambda use: _by_hardware(use) and (use.src.shape[0] != 16 or use.src.shape[-1] != 128),
        since="0.6",
    ),
    taken(
        "dma_transpose",
        NOTES,
        "a dma_transpose with a scalar offset and oob_mode.skip",
        "keep the offset in range, and leave oob_mode out",
        lambda use: use.skips and index_kind(use.src) == "scalar",
        since="0.5",
    ),
    needs(3, "dma_transpose", ISA, "a gathering transpose", _gathers_rows),
    error(
        "dma_transpose",
        ISA,
        forbid(
            "The index tile of a gather is uint32.",
            lambda use: _gathers_rows(use) and use.src.dynamic.source.dtype is not uint32,
            "the index tile is {src.dynamic.source.dtype}, and must be uint32",
            "convert it with nisa.tensor_copy, or take a .view() of it",
        ),
    ),
    error(
        "dma_transpose",
        ISA,
        forbid(
            "A gather takes a 2-byte dtype in HBM, a multiple of 16 rows and a last dimension up to 128.",
            lambda use: _gathers_rows(use) and not _software_transposes(use),
            lambda use: f"cannot gather and transpose {use.src.dtype}{list(use.src.shape)}",
            "it takes a 2-byte dtype in HBM, a multiple of 16 rows and a last dimension up to 128",
        ),
    ),
    error(
        "dma_transpose",
        ISA,
        forbid(
            "In a gather of rank 4, one of the two middle dimensions is 1.",
            lambda use: _gathers_rows(use) and use.src.ndim == 4 and 1 not in use.src.shape[1:3],
            "cannot gather and transpose shape {src.shape}",
            "dimension 1 or 2 must have size 1: merge the two",
        ),
    ),
    error(
        "dma_transpose",
        ISA,
        forbid(
            "The index tile has two dimensions and a multiple of 16 rows, exactly 128 if it has several columns.",
            lambda use: _gathers_rows(use) and not _transposes_by(use),
            "the index tile has shape {src.dynamic.source.shape}",
            "it has two dimensions, a multiple of 16 rows, and exactly 128 if it has several columns",
        ),
    ),
    taken(
        "dma_transpose",
        NOTES,
        "a gathering dma_transpose with a last dimension under 128",
        "pad that dimension to 128",
        lambda use: _gathers_rows(use) and use.src.shape[-1] < 128,
        since="0.4",
    ),
)

_SUMS = (
    stop("dma_compute", ISA, operators("reduce_op", ("add",))),
    error(
        "dma_compute",
        ISA,
        require(
            "There are at most 16 sources.",
            lambda use: len(_sources(use)) <= 16,
            lambda use: f"there are {len(_sources(use))} sources",
            "add at most 16 at a time",
        ),
    ),
    stop(
        "dma_compute",
        ISA,
        forbid(
            "Every scale is 1.",
            lambda use: use.other_scales,
            "scales is {other_scales}",
            "give 1.0 for each source, and scale with tensor_scalar",
        ),
        "unsupported",
    ),
    error(
        "dma_compute",
        ISA,
        forbid(
            "No tensor has a scalar offset.",
            lambda use: "scalar" in _kinds(use),
            "a tensor has a scalar offset, and the addresses must be known while compiling",
            "copy it into a tile with nisa.dma_copy, or give a vector_offset",
        ),
    ),
    error(
        "dma_compute",
        ISA,
        forbid(
            "With a vector offset there are two sources, and one of them is `dst`.",
            lambda use: _gathers(use) and not _updates_dst(use),
            "a vector offset is used without dst among two sources",
            "write srcs=[dst, other]",
        ),
    ),
    error(
        "dma_compute",
        ISA,
        forbid(
            "With a vector offset, one side is the indexed tensor in HBM and the other is in SBUF.",
            lambda use: _gathers(use) and _updates_dst(use) and not _joins_hbm_and_sbuf(use),
            "a vector offset is used, and the other side is not a tile",
            "add a tile in SBUF to indexed rows in HBM, or the other way round",
        ),
    ),
    stop(
        "dma_copy dma_compute",
        ISA,
        forbid(
            "A scatter that adds has `unique_indices=True`.",
            lambda use: use.adds and use.unique_indices is False and index_kind(use.dst),
            "unique_indices=False",
            "the hardware cannot add to one row twice in one scatter; merge the repeats first",
        ),
        "unsupported",
        older=False,
    ),
    error(
        "dma_compute",
        ISA,
        forbid(
            "A gather that adds has `unique_indices=True` too.",
            lambda use: use.unique_indices is False and _gathers(use),
            "unique_indices=False is given with a vector offset",
            "leave it out: a gather may repeat rows all the same",
        ),
        older=False,
    ),
    taken(
        "dma_compute",
        NOTES,
        "dma_compute with scales ahead of reduce_op",
        "pass both as keywords",
        lambda use: use.scales_come_first,
        until="0.2",
    ),
    taken("dma_compute", NOTES, "dma_compute with oob_mode=", "leave it out", lambda use: use.skips, since="0.4"),
)

_BETWEEN_CORES = (
    needs(3, f"core_barrier {_EXCHANGES}", ISA),
    error("core_barrier", ISA, engines("gpsimd", "vector", "scalar", "tensor", "sync")),
    error("sendrecv", ISA, in_memory("src dst", SBUF)),
    error(
        "sendrecv_compute",
        ISA_07,
        require(
            "`src` and `dst` are both in SBUF, or both in private HBM.",
            lambda use: use.src.storage.space is use.dst.storage.space and use.src.storage.space in (SBUF, PRIVATE_HBM),
            "src is in {src.storage.space} and dst in {dst.storage.space}",
            "both are in nl.sbuf, or both in nl.private_hbm",
        ),
    ),
    stop("sendrecv_compute", ISA_07, operators("reduce_op", ("add", "maximum", "minimum"))),
    stop(_EXCHANGES, ISA, equal_sizes("src dst")),
    stop("sendrecv", COMMON, unconverted_mx("src dst")),
    error(_EXCHANGES, ISA, equal_dtypes("src dst")),
    error(
        "sendrecv",
        ISA,
        forbid(
            f"`gpsimd_dma` moves at most {_GPSIMD_DMA_MAX} elements a partition.",
            lambda use: use.by_gpsimd and row_length(use.src) > _GPSIMD_DMA_MAX,
            lambda use: f"src has {row_length(use.src)} elements a partition, and gpsimd_dma moves {_GPSIMD_DMA_MAX}",
            "use dma_engine.dma",
        ),
    ),
    error(
        "sendrecv",
        ISA_08,
        forbid(
            "`gpsimd_dma` takes no priority.",
            lambda use: use.by_gpsimd and use.priority is not None,
            "gpsimd_dma takes no priority",
            "use dma_engine.dma, or leave priority= out",
        ),
    ),
)

ROWS = (*_BETWEEN_CORES, *_MODES, *_COPIES, *_TRANSPOSES, *_SUMS)
