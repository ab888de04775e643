"""What a model's generation settings say of the next token, with the meaning that transformers gives them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated

import numpy as np
from pydantic import BaseModel, BeforeValidator, Field

from kernellang.models.checkpoint import Checkpoint
from kernellang.models.validation import PositiveFloat, explained, require
from kernellang.targets.arrays import Array

_Count = Annotated[int, Field(strict=True, ge=0)]
_Tokens = Annotated[
    list[Annotated[int, Field(strict=True)]], BeforeValidator(lambda each: each if isinstance(each, list) else [each])
]

# These change even a greedy choice. The settings for sampling and for the length give way to the command's flags.
_FIXED = {
    **dict.fromkeys(["num_beams", "num_beam_groups", "guidance_scale", "encoder_repetition_penalty"], 1),
    **dict.fromkeys(["bad_words_ids", "force_words_ids", "constraints", "sequence_bias", "begin_suppress_tokens"]),
    **dict.fromkeys(["exponential_decay_length_penalty", "encoder_no_repeat_ngram_size", "penalty_alpha"]),
    **dict.fromkeys(["stop_strings", "max_time", "token_healing", "dola_layers", "watermarking_config"]),
    **dict.fromkeys(["forced_bos_token_id", "forced_eos_token_id"], ()),  # no value will do, not even 0
}


class GenerationRules(BaseModel, frozen=True):
    bos_token_id: _Tokens = []
    eos_token_id: _Tokens = []
    repetition_penalty: PositiveFloat = 1.0
    no_repeat_ngram_size: _Count = 0
    suppress_tokens: _Tokens = []
    min_length: _Count = 0
    min_new_tokens: _Count | None = None

    def applied(self, logits: Array, prompt: Sequence[int], new: Sequence[int]) -> Array:
        """The penalty depends on a logit's sign, so with one the logits must be the model's own, with no offset."""
        logits, tokens, size = logits.copy(), [*prompt, *new], self.no_repeat_ngram_size
        seen, penalty = logits[tokens], self.repetition_penalty
        logits[tokens] = np.where(seen < 0, seen * penalty, seen / penalty)
        banned = list(self.suppress_tokens)
        if size:
            grams = (tokens[start : start + size] for start in range(len(tokens) - size + 1))
            banned += [gram[-1] for gram in grams if gram[:-1] == tokens[len(tokens) - size + 1 :]]
        if len(tokens) < (self.min_length if self.min_new_tokens is None else len(prompt) + self.min_new_tokens):
            banned += self.eos_token_id
        logits[[token for token in banned if 0 <= token < len(logits)]] = -np.inf
        return logits


def rules_of(checkpoint: Checkpoint, plain: bool = False) -> GenerationRules:
    """`plain` keeps only the tokens that begin and end a text."""
    settings, origin = checkpoint.generation_settings()
    if plain:
        settings = {key: settings[key] for key in settings.keys() & {"bos_token_id", "eos_token_id"}}
    require(settings, _FIXED, origin, "add --plain to go by the logits alone")
    with explained(origin, {}):
        return GenerationRules.model_validate(settings)
