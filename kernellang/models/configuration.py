"""What a model's `config.json` says, in one form for both families."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import AliasChoices, BaseModel, Field, PositiveInt, ValidationError

from kernellang.errors import Finding, KernelError
from kernellang.runtime.arrays import Array

Activation = Literal["gelu_new", "gelu_pytorch_tanh", "gelu_fast", "gelu", "relu", "silu", "swish"]
PositiveFloat = Annotated[float, Field(gt=0, allow_inf_nan=False)]

_ROTARY_NEEDS = {"linear": {"factor"}, "llama3": {"factor", "low_freq_factor", "high_freq_factor"}}


class Rotary(BaseModel, frozen=True, extra="allow"):
    """Rotary positions. Dynamic scaling starts only past the context, so it changes nothing here."""

    rope_type: Literal["default", "dynamic", "linear", "llama3"] = Field(
        "default", validation_alias=AliasChoices("rope_type", "type")
    )
    rope_theta: PositiveFloat = 10000.0
    partial_rotary_factor: Literal[1] = 1
    factor: PositiveFloat = 1.0
    low_freq_factor: PositiveFloat = 1.0
    high_freq_factor: PositiveFloat = 4.0
    original_max_position_embeddings: PositiveInt = 8192

    def completed(self, theta: float, original: int | None, context: int) -> Rotary:
        """With the keys that stand outside its table, each in the precedence that transformers gives it."""
        given = self.model_fields_set
        if unknown := set(self.model_extra or ()) - {"type"}:
            raise NotImplementedError(f"the rotary positions have a parameter {min(unknown)}")
        if missing := _ROTARY_NEEDS.get(self.rope_type, set()) - given:
            raise ValueError(f"{self.rope_type} scaling of the rotary positions lacks its {min(missing)}")
        if self.low_freq_factor > self.high_freq_factor:
            raise ValueError("low_freq_factor is above high_freq_factor")
        own = self.model_dump(include=given - {"type"})
        outer = {"original_max_position_embeddings": original} if original else {}
        return Rotary(**{"rope_theta": theta, "original_max_position_embeddings": context, **own, **outer})

    def frequencies(self, head_size: int) -> Array:
        """Radians a position, for each pair of a head's values."""
        plain: Array = self.rope_theta ** -(np.arange(0, head_size, 2) / head_size)
        if self.rope_type == "llama3":
            turns = self.original_max_position_embeddings * plain / (2 * math.pi)
            plain *= np.interp(turns, [self.low_freq_factor, self.high_freq_factor], [1 / self.factor, 1])
        return plain / self.factor if self.rope_type == "linear" else plain


@dataclass(frozen=True, kw_only=True)
class Configuration:
    """A model with `rotary` positions is a Llama, with RMS norms and a gate. `biased` names products with a bias."""

    layers: int
    width: int
    inner: int
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int
    context: int
    epsilon: float
    activation: Activation
    rotary: Rotary | None
    biased: frozenset[str]
    tied: bool

    @property
    def is_llama(self) -> bool:
        return self.rotary is not None

    @property
    def parameters(self) -> int:
        """As transformers counts them: a tied head once."""
        block, head = (sum(map(math.prod, each.values())) for each in (self.block_shapes(), self.head_shapes()))
        embeddings = (0 if self.tied else self.vocabulary) + (0 if self.is_llama else self.context)
        return self.layers * block + head + embeddings * self.width

    def block_shapes(self) -> dict[str, tuple[int, ...]]:
        """The weights of one layer. A matrix is [inputs, outputs]."""
        matrices = {
            "qkv": (self.width, (self.heads + 2 * self.kv_heads) * self.head_size),
            "out": (self.heads * self.head_size, self.width),
            **({"gate": (self.width, self.inner)} if self.is_llama else {}),
            "up": (self.width, self.inner),
            "down": (self.inner, self.width),
        }
        biases = {f"{name}_bias": shape[1:] for name, shape in matrices.items() if name in self.biased}
        return {**matrices, **biases, **self._norm_shapes("attention_norm"), **self._norm_shapes("mlp_norm")}

    def head_shapes(self) -> dict[str, tuple[int, ...]]:
        return {"head": (self.width, self.vocabulary), **self._norm_shapes("norm")}

    def _norm_shapes(self, name: str) -> dict[str, tuple[int, ...]]:
        return dict.fromkeys([name] if self.is_llama else [name, f"{name}_bias"], (self.width,))


class _Decoder(BaseModel):
    """A default is what transformers takes for a key that the file leaves out. The main sizes have none."""

    is_causal: Literal[True] = True


class _Gpt2(_Decoder):
    n_layer: PositiveInt = Field(validation_alias=AliasChoices("n_layer", "num_hidden_layers"))
    n_embd: PositiveInt = Field(validation_alias=AliasChoices("n_embd", "hidden_size"))
    n_head: PositiveInt = Field(validation_alias=AliasChoices("n_head", "num_attention_heads"))
    n_positions: PositiveInt = Field(1024, validation_alias=AliasChoices("n_positions", "max_position_embeddings"))
    n_inner: PositiveInt | None = None
    vocab_size: PositiveInt = 50257
    layer_norm_epsilon: PositiveFloat = 1e-5
    activation_function: Activation = "gelu_new"
    tie_word_embeddings: bool = True
    scale_attn_weights: Literal[True] = True
    scale_attn_by_inverse_layer_idx: Literal[False] = False

    def configuration(self) -> Configuration:
        if self.n_embd % self.n_head:
            raise ValueError(f"n_embd ({self.n_embd}) is no multiple of n_head ({self.n_head})")
        return Configuration(
            layers=self.n_layer,
            width=self.n_embd,
            inner=self.n_inner or 4 * self.n_embd,
            heads=self.n_head,
            kv_heads=self.n_head,
            head_size=self.n_embd // self.n_head,
            vocabulary=self.vocab_size,
            context=self.n_positions,
            epsilon=self.layer_norm_epsilon,
            activation=self.activation_function,
            rotary=None,
            biased=frozenset({"qkv", "out", "up", "down"}),
            tied=self.tie_word_embeddings,
        )


class _Llama(_Decoder):
    num_hidden_layers: PositiveInt
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_attention_heads: PositiveInt
    vocab_size: PositiveInt
    num_key_value_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    max_position_embeddings: PositiveInt = 2048
    rms_norm_eps: PositiveFloat = 1e-6
    hidden_act: Activation = "silu"
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    partial_rotary_factor: Literal[1] | None = None
    original_max_position_embeddings: PositiveInt | None = None
    rope_theta: PositiveFloat = 10000.0
    rope_scaling: Rotary | None = None
    rope_parameters: Rotary | None = None

    def configuration(self) -> Configuration:
        heads = self.num_attention_heads
        kv_heads, head_size = self.num_key_value_heads or heads, self.head_dim or self.hidden_size // heads
        if heads % kv_heads:
            raise ValueError(f"num_attention_heads ({heads}) is no multiple of num_key_value_heads ({kv_heads})")
        if head_size % 2 or not head_size:
            raise ValueError(f"a head has {head_size} values, and rotary positions need pairs")
        tables = (each for each in (self.rope_scaling, self.rope_parameters) if each and each.model_fields_set)
        rotary = next(tables, Rotary.model_validate({})).completed(
            self.rope_theta, self.original_max_position_embeddings, self.max_position_embeddings
        )
        return Configuration(
            layers=self.num_hidden_layers,
            width=self.hidden_size,
            inner=self.intermediate_size,
            heads=heads,
            kv_heads=kv_heads,
            head_size=head_size,
            vocabulary=self.vocab_size,
            context=self.max_position_embeddings,
            epsilon=self.rms_norm_eps,
            activation=self.hidden_act,
            rotary=rotary,
            biased=frozenset(["qkv", "out"] * self.attention_bias + ["gate", "up", "down"] * self.mlp_bias),
            tied=self.tie_word_embeddings,
        )


class _Mistral(_Llama):
    """Within its sliding window it is a Llama, so that is its context here."""

    num_key_value_heads: PositiveInt | None = 8
    max_position_embeddings: PositiveInt = 131072
    sliding_window: PositiveInt | None = 4096

    def configuration(self) -> Configuration:
        whole = super().configuration()
        context = min(whole.context, self.sliding_window or whole.context)
        return dataclasses.replace(whole, context=context, biased=frozenset())


class _Qwen2(_Llama):
    num_key_value_heads: PositiveInt | None = 32
    max_position_embeddings: PositiveInt = 32768
    use_sliding_window: Literal[False] = False

    def configuration(self) -> Configuration:
        return dataclasses.replace(super().configuration(), biased=frozenset({"qkv"}))


_TYPES: dict[str, type[_Gpt2 | _Llama]] = {"gpt2": _Gpt2, "llama": _Llama, "mistral": _Mistral, "qwen2": _Qwen2}

BUILT_IN: dict[str, dict[str, Any]] = {
    # Its paper prints a width of 5140, but 40 heads of 128 make 5120. Its banded layers are taken as dense.
    "gpt3-13b": {"model_type": "gpt2", "n_layer": 40, "n_embd": 5120, "n_head": 40, "n_positions": 2048},
    "llama2-7b": {
        "model_type": "llama",
        "num_hidden_layers": 32,
        "hidden_size": 4096,
        "intermediate_size": 11008,
        "num_attention_heads": 32,
        "vocab_size": 32000,
        "max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
    },
}


def configuration_of(table: Mapping[str, Any], origin: str) -> Configuration:
    """`origin` is what an error calls the table."""
    kind = table.get("model_type")
    if not isinstance(kind, str) or kind not in _TYPES:
        message = f"{origin} has no model_type" if kind is None else f"{origin} describes a {kind!r} model"
        advice = f"use a model of the GPT-2 or Llama family: one whose model_type is among {', '.join(_TYPES)}"
        raise KernelError(Finding(code="unsupported", message=message, help=advice))
    if table.get("quantization_config"):
        message, advice = f"{origin} describes a quantised model", "use its float32, float16 or bfloat16 original"
        raise KernelError(Finding(code="unsupported", message=message, help=advice))
    code, advice = "bad-file", "correct the file, or fetch it again"
    try:
        return _TYPES[kind].model_validate(table).configuration()
    except ValidationError as problem:
        first = problem.errors()[0]
        key = ".".join(map(str, first["loc"]))
        reason = f"{key} is missing" if first["type"] == "missing" else f"{key} is {first['input']!r}: {first['msg']}"
        if first["type"] == "literal_error":
            code, reason = "unsupported", f"{key} is {first['input']!r}"
            advice = f"use a model in which it is {first['ctx']['expected']}"
    except ValueError as problem:
        reason = str(problem)
    except NotImplementedError as problem:
        code, reason, advice = "unsupported", str(problem), "use a model without it"
    raise KernelError(Finding(code=code, message=f"in {origin}, {reason}", help=advice))
