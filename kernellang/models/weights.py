"""From the names and orientations in a checkpoint to those of `Configuration.block_shapes` and `head_shapes`."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence

import numpy as np

from kernellang.models.checkpoint import Checkpoint
from kernellang.models.configuration import Configuration
from kernellang.models.validation import bad_file
from kernellang.targets.arrays import Array

_GPT2 = {
    "attention_norm": "ln_1",
    "qkv": "attn.c_attn",
    "out": "attn.c_proj",
    "mlp_norm": "ln_2",
    "up": "mlp.c_fc",
    "down": "mlp.c_proj",
    "norm": "ln_f",
}
_LLAMA = {
    "attention_norm": "input_layernorm",
    "qkv": "self_attn.{}_proj",
    "out": "self_attn.o_proj",
    "mlp_norm": "post_attention_layernorm",
    "gate": "mlp.gate_proj",
    "up": "mlp.up_proj",
    "down": "mlp.down_proj",
    "norm": "norm",
}
_HEAD = "lm_head.weight"
# Masks and frequencies that older releases saved, and layers that only an encoder's output would reach.
_IDLE = ("attn.bias", "attn.masked_bias", "self_attn.rotary_emb.", "crossattention.", "ln_cross_attn.")


class Weights:
    """Reads a layer at a time, so that a model is never in memory twice.

    A `centred` head is less its mean row, which leaves softmax unchanged, and logits near zero, where BF16 is fine.
    """

    def __init__(self, checkpoint: Checkpoint, model: Configuration, centred: bool = True) -> None:
        self._checkpoint, self._model, self._centred = checkpoint, model, centred
        prefix = "model." if model.is_llama else "transformer."
        self._prefix = prefix * any(name.startswith(prefix) for name in checkpoint.tensor_files)
        if any(name.startswith(self._prefix + self._place(model.layers)) for name in checkpoint.tensor_files):
            message = f"the weights of {checkpoint.name} have more layers than the {model.layers} of its configuration"
            bad_file(message, "use the config.json that belongs to these weights")
        if unused := self._unused():
            message = f"the weights of {checkpoint.name} have {min(unused)}, which its configuration has no place for"
            bad_file(message, "use the config.json that belongs to them; a model with layers of its own cannot run")

    def _unused(self) -> set[str]:
        """The tensors of the layers, the last norm and the head that would be left out, and so change the model."""
        model = self._model
        places = list(map(self._place, range(model.layers)))
        keys = [*itertools.product(places, model.block_shapes()), *(("", key) for key in model.head_shapes())]
        used = {self._name(place, key).format(part) for place, key in keys if key != "head" for part in "qkv"}
        ours = (*(self._prefix + place for place in places), self._name("", "norm").removesuffix("weight"), "lm_head.")
        idle = tuple(self._prefix + place + name for place in places for name in _IDLE)
        found = {name for name in self._checkpoint.tensor_files if name.startswith(ours) and not name.startswith(idle)}
        return found - used - {_HEAD}

    def _place(self, layer: int) -> str:
        return f"layers.{layer}." if self._model.is_llama else f"h.{layer}."

    def block(self, layer: int) -> dict[str, Array]:
        place = self._place(layer)
        return {key: self._weight(place, key, shape) for key, shape in self._model.block_shapes().items()}

    def head(self) -> dict[str, Array]:
        shapes = self._model.head_shapes()
        shape = shapes.pop("head")[::-1]
        has_own = not self._model.tied or _HEAD in self._checkpoint.tensor_files
        rows = (self._checkpoint.tensor(_HEAD, shape) if has_own else self._tokens).astype(np.float32)
        if self._centred:
            rows -= rows.mean(0, np.float64).astype(np.float32)
        return {"head": rows.T, **{key: self._weight("", key, shape) for key, shape in shapes.items()}}

    def embedded(self, tokens: Sequence[int], position: int) -> Array:
        rows = self._tokens[list(tokens)].astype(np.float32)
        return rows if self._model.is_llama else rows + self._positions[position : position + len(tokens)]

    @functools.cached_property
    def _tokens(self) -> Array:
        model = self._model
        name = self._prefix + ("embed_tokens.weight" if model.is_llama else "wte.weight")
        is_only_in_head = model.tied and name not in self._checkpoint.tensor_files
        return self._checkpoint.tensor(_HEAD if is_only_in_head else name, (model.vocabulary, model.width))

    @functools.cached_property
    def _positions(self) -> Array:
        table = self._checkpoint.tensor(f"{self._prefix}wpe.weight", (self._model.context, self._model.width))
        return table.astype(np.float32)

    def _name(self, place: str, key: str) -> str:
        module = key.removesuffix("_bias")
        name = f"{self._prefix}{place}{(_LLAMA if self._model.is_llama else _GPT2)[module]}"
        return name + (".weight" if key == module else ".bias")

    def _weight(self, place: str, key: str, shape: tuple[int, ...]) -> Array:
        model, module, name = self._model, key.removesuffix("_bias"), self._name(place, key)
        if not model.is_llama:
            return self._checkpoint.tensor(name, shape)
        if module != "qkv":
            return self._checkpoint.tensor(name, shape[::-1]).T
        heads = {"q": model.heads, "k": model.kv_heads, "v": model.kv_heads}
        parts = [self._checkpoint.tensor(name.format(p), (n * model.head_size, *shape[:-1])) for p, n in heads.items()]
        return np.concatenate(parts).T
