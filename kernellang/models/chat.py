"""A prompt as a user's message, through the model's chat template."""

from __future__ import annotations

import datetime
import functools
import json
from typing import NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from kernellang.models.checkpoint import Checkpoint, bad_file


def as_chat(checkpoint: Checkpoint, prompt: str) -> str:
    """The template gets the names and the filters that transformers gives it."""
    settings = (checkpoint.table("special_tokens_map.json") or {}) | (checkpoint.table("tokenizer_config.json") or {})
    template = checkpoint.text("chat_template.jinja") or settings.get("chat_template")
    if isinstance(template, list):
        defaults = (each for each in template if isinstance(each, dict) and each.get("name") == "default")
        template = next(defaults, {}).get("template")
    if not isinstance(template, str):
        bad_file(f"{checkpoint.name} has no chat template", "leave out --chat, or use an instruct model")
    tokens = {
        key: value.get("content") if isinstance(value, dict) else value
        for key, value in settings.items()
        if key.endswith("_token") and value is not None
    }
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)  # Jinja's own escapes for HTML
    try:
        return environment.from_string(template).render(
            tokens,
            messages=[{"role": "user", "content": prompt}],
            add_generation_prompt=True,
            tools=None,
            documents=None,
            raise_exception=_raise_exception,
            strftime_now=datetime.datetime.now().strftime,
        )
    except Exception as problem:  # a template is a program, and can raise anything
        bad_file(f"the chat template of {checkpoint.name} fails: {problem}", "leave out --chat")


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
