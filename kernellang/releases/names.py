"""The functions, methods, properties and keywords that only some releases have.

What depends on an instruction's operands is a row of the operand rules. A source that is "the API reference" is the
difference between the signatures that AWS published with two releases, in aws-neuron/aws-neuron-sdk:nki/api/nki.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from kernellang.releases.spelling import Spelling

OWNERS = {
    "nl": "kernellang.language",
    "nisa": "kernellang.isa",
    "nki.lnc": "kernellang.lnc",
    "nki.collectives": "kernellang.collectives",
    "NkiTensor": "kernellang.language:NkiTensor",
    "nl.tile_size": "kernellang.language.machine:_TileSize",
}
"""Where each owner of names is defined."""


class DatedNames(NamedTuple):
    """Some `names` of one owner or, if there are `keywords`, those keywords of them. `terms` are a `Spelling`'s."""

    owner: str
    names: list[str]
    keywords: list[str]
    terms: dict[str, Any]

    def spelling(self, name: str, keyword: str = "") -> Spelling:
        return Spelling(what=f"{self.owner}.{name}{keyword and f' with {keyword}='}", **self.terms)


def _added(release: str | None, owner: str, names: str, instead: str, keywords: str = "", **terms: Any) -> DatedNames:
    terms = {"since": release, "instead": instead, "source": f"the release notes of {release}"} | terms
    return DatedNames(owner, names.split(), keywords.split(), terms)


def _last_in(release: str, owner: str, names: str, instead: str, keywords: str = "", **terms: Any) -> DatedNames:
    return _added("0.2", owner, names, instead, keywords, until=release, **terms)


_REFERENCE = "the API reference"
_LEAVE_OUT = "leave it out"
_UNARY = """abs arctan ceil copy cos erf erf_dx exp floor gelu gelu_apprx_sigmoid gelu_apprx_sigmoid_dx gelu_apprx_tanh
    gelu_dx invert log logical_not mish negative reciprocal relu rsqrt sigmoid sign silu silu_dx sin softplus sqrt
    square tan tanh trunc"""
_BINARY = """add bitwise_and bitwise_or bitwise_xor equal greater greater_equal left_shift less less_equal logical_and
    logical_or logical_xor maximum minimum multiply not_equal power right_shift subtract"""
_COMPOSITES = "broadcast_to dropout gather_flattened matmul rand random_seed rms_norm softmax transpose where"
_VIEWS = "broadcast expand_dim flatten_dims permute rearrange reshape_dim select slice squeeze_dim vector_select"
_COLLECTIVES = """all_gather all_reduce all_to_all all_to_all_v collective_permute collective_permute_implicit
    collective_permute_implicit_reduce reduce_scatter"""
_RING_POSITION = "collective_permute_implicit_current_processing_rank_id"

NAMES = (
    # The migration guide to 0.2 itself calls some of these, so they are contested.
    *(
        _added("0.3", "nl", names, instead, contested=True)
        for names, instead in {
            "load load_transpose2d store": "allocate with nl.ndarray, and use nisa.dma_copy or nisa.dma_transpose",
            _UNARY: "pass it as op= to nisa.activation or nisa.tensor_scalar",
            _BINARY: "pass it as op= to nisa.tensor_tensor or nisa.tensor_scalar",
            "all max mean min prod sum var": "use nisa.tensor_reduce",
            "empty_like full ones zeros_like": "use nl.ndarray, and nisa.memset",
            f"expand_dims {_COMPOSITES}": "write it with instructions of nisa",
            "is_hbm is_on_chip is_psum is_sbuf": "compare the buffer with nl.sbuf, nl.psum or nl.hbm",
        }.items()
    ),
    _added("0.3", "nl", "shared_identity_matrix", "use the tile that it returns", "dst", source=_REFERENCE),
    _added("0.3", "nisa", "sendrecv", _LEAVE_OUT, "dma_engine"),
    _added("0.3", "nisa", "dma_compute", _LEAVE_OUT, "unique_indices"),
    _added("0.3", "nisa", "register_move", "write imm=, or pass it by position", "src"),
    _last_in("0.2", "nisa", "register_move", "write src=", "imm", source="the migration guide to 0.3"),
    _last_in(
        "0.3",
        "nisa",
        "tensor_copy_dynamic_dst tensor_copy_dynamic_src",
        "write nisa.tensor_copy",
        source="the release notes of 0.4",
    ),
    _added(
        "0.4",
        "nl.tile_size",
        "psum_bank_fmax psum_bank_fmax_bytes sbuf_fmax sbuf_fmax_bytes sbuf_size_bytes",
        "compute it from psum_fmax or total_available_sbuf_size",
    ),
    _added("0.5", "nl.tile_size", "psum_num_banks", "write 8"),
    _added("0.5", "nisa", "get_nc_sub_version", "test nisa.get_nc_version() alone", source=_REFERENCE),
    _added("0.5", "NkiTensor", _VIEWS, "index or reshape the tensor, or give the view as an .ap() pattern"),
    _added("0.5", "NkiTensor", "is_contiguous is_indirect", "work it out from how the view was made"),
    _added("0.5", "NkiTensor", "reinterpret_cast", "write .view()", source=_REFERENCE),
    _added("0.6", "nl", "fori_loop", "write `for i in nl.dynamic_range(...)`"),
    _added("0.6", "nl", "while_loop", "write `while register:`"),
    _last_in("0.6", "nl", "dynamic_range", "use nl.fori_loop", source="the release notes of 0.7", front_end="parser"),
    _added("0.7", "nl", "log1p", "add 1, and take nl.log"),
    _added("0.7", "nisa", "sendrecv_compute", "call nisa.sendrecv, and then nisa.tensor_tensor"),
    _added("0.7", "nl", "alloc_blocks alloc_tiles blocks tiles", "allocate with nl.ndarray, and slice by hand"),
    _added("0.7", "nl", "empty_like", "use nl.ndarray", "address transpose_axes"),
    _added("0.7", "nl", "profiler_region_close profiler_region_open", _LEAVE_OUT),
    _added("0.7", "NkiTensor", "data", "use the tensor itself"),
    _added("0.8", "nl", "alloc_stream_buffers", "keep a list of tiles, and take them in turn", source=_REFERENCE),
    _added(
        "0.8",
        "nl",
        "contiguous_indices grid_element_offset interleaved_indices",
        "work out the positions by hand",
        source=_REFERENCE,
    ),
    _added("0.8", "nl", "if_else", "use an nl.fori_loop of 0 or 1 passes"),
    _added("0.8", "nisa", "scalar_alu", "write the operator"),
    _added(
        "0.8",
        "nki.lnc",
        "core_barrier sendrecv sendrecv_compute",
        "call the function of that name in nki.isa, and give sendrecv a pipe_id",
    ),
    _added("0.3", "nki.collectives", "all_to_all_v", "pad the chunks, and use all_to_all", source=_REFERENCE),
    _added("0.4", "nki.collectives", _COLLECTIVES, _LEAVE_OUT, "priority", source=_REFERENCE),
    _added("0.5", "nki.collectives", f"{_COLLECTIVES} {_RING_POSITION} rank_id", _LEAVE_OUT, "name", source=_REFERENCE),
    _last_in("0.2", "nki.collectives", _RING_POSITION, _LEAVE_OUT, "num_channels", source=_REFERENCE),
    _added("0.6", "nki.collectives", "all_gather_v", "pad the chunk, and use all_gather"),
    _added(
        "0.7",
        "nki.collectives",
        "all_gather_v_prepare all_gather_v_trigger all_to_all_v_prepare all_to_all_v_trigger",
        "call the plain form in the trigger's place",
    ),
    _added(
        "0.8", "nki.collectives", "self_index_in_replica_group", "look it up in a table by rank_id()", source=_REFERENCE
    ),
    # Each of these runs in AWS's simulator, and does not compile.
    _added(
        None,
        "nl",
        "divide fmod mod",
        "multiply by nl.reciprocal(y), and for a remainder subtract y times nl.floor of that",
        source="the known issues of 0.3 to 0.7",
        contested=True,
    ),
    _added(None, "NkiTensor", "overlaps", "compare the offsets and shapes", source=_REFERENCE, contested=True),
)
