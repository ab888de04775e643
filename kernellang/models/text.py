"""Text to tokens and back."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from kernellang.errors import Finding, KernelError
from kernellang.models.chat import as_chat
from kernellang.models.checkpoint import Checkpoint, bad_file
from kernellang.runtime.plugins import import_extra

_GPT2_END = "<|endoftext|>"


class Tokenizer:
    """`ends` are the tokens that end a text."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._tokenizer = _load(checkpoint)
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self.ends = {*self._special("eos_token_id")}

    def _special(self, key: str) -> list[int]:
        given = (self._checkpoint.table("generation_config.json") or {}).get(key)
        given = self._checkpoint.config.get(key) if given is None else given
        tokens = given if isinstance(given, list) else [] if given is None else [given]
        if any(type(token) is not int for token in tokens):
            bad_file(f"{key} of {self._checkpoint.name} is {given!r}", "give a token's number, or a list of them")
        return tokens

    def encode(self, prompt: str, chat: bool = False) -> list[int]:
        """An empty prompt is the token that begins a text, if the model has one."""
        try:
            prompt.encode()
        except UnicodeError:
            message, advice = "the prompt holds bytes that are not text", "convert it to UTF-8"
            raise KernelError(Finding(code="bad-argument", message=message, help=advice)) from None
        text = as_chat(self._checkpoint, prompt) if chat else prompt
        return self._tokenizer.encode(text, add_special_tokens=not chat).ids or self._special("bos_token_id")[:1]

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self._tokenizer.decode(tokens))


def _load(checkpoint: Checkpoint) -> Any:
    tokenizers = import_extra("tokenizers", "llm", "a language model")
    whole = checkpoint.text("tokenizer.json")
    vocabulary = checkpoint.table("vocab.json") if whole is None else None
    merges = checkpoint.text("merges.txt") if whole is None else None
    # Other families split their text in ways that these two files do not record.
    if whole is None and (None in (vocabulary, merges) or checkpoint.config.get("model_type") != "gpt2"):
        advice = "AutoTokenizer.from_pretrained(folder).save_pretrained(folder) of transformers writes one"
        bad_file(f"{checkpoint.name} has no tokenizer.json", advice)
    pairs = [tuple(line.split()) for line in (merges or "").split("\n") if line.strip() and line[:8] != "#version"]
    if not pairs and any(len(token) > 1 and token != _GPT2_END for token in vocabulary or ()):
        bad_file(f"merges.txt of {checkpoint.name} is empty")
    try:
        if whole is not None:
            return tokenizers.Tokenizer.from_str(whole)
        tokenizer = tokenizers.ByteLevelBPETokenizer(vocabulary, pairs)
    except Exception as problem:  # it raises nothing narrower
        bad_file(f"cannot read the tokenizer of {checkpoint.name}: {problem}")
    tokenizer.add_special_tokens([_GPT2_END])
    return tokenizer


class Continuation:
    """The text of new tokens. How a token reads depends on those before it, and a character may span several."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int]) -> None:
        self._tokenizer, self._tokens = tokenizer, list(prompt)
        self._given = len(tokenizer.decode(prompt))

    def add(self, token: int) -> str:
        """What is certain now, and was not before."""
        self._tokens.append(token)
        return self._new(self._tokenizer.decode(self._tokens).rstrip("\N{REPLACEMENT CHARACTER}"))

    def finish(self) -> str:
        return self._new(self._tokenizer.decode(self._tokens))

    def _new(self, text: str) -> str:
        new = text[self._given :]
        self._given += len(new)
        return new
