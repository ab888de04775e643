"""Text to tokens and back."""

from __future__ import annotations

from collections.abc import Sequence

from kernellang.errors import Finding, KernelError
from kernellang.models.checkpoint import Checkpoint, quiet_transformers
from kernellang.models.validation import bad_file


class Tokenizer:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._name, self._tokenizer = checkpoint.name, checkpoint.tokenizer()

    def encode(self, prompt: str, chat: bool = False) -> list[int]:
        """With `chat`, the prompt is a user's message in the model's chat template."""
        try:
            prompt.encode()
        except UnicodeError:
            message, advice = "the prompt holds bytes that are not text", "convert it to UTF-8"
            raise KernelError(Finding(code="bad-argument", message=message, help=advice)) from None
        if chat and not self._tokenizer.chat_template:
            bad_file(f"{self._name} has no chat template", "leave out --chat, or use an instruct model")
        with quiet_transformers(f"the {'chat template' if chat else 'tokenizer'} of {self._name} fails"):
            if not chat:
                return list(self._tokenizer.encode(prompt))
            turns = [{"role": "user", "content": prompt}]
            return list(self._tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_dict=False))

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self._tokenizer.decode(list(tokens), skip_special_tokens=True, clean_up_tokenization_spaces=False))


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
