"""A model's files, in a folder or on the Hugging Face hub. Each is fetched when it is first needed."""

from __future__ import annotations

import functools
import json
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import safetensors

from kernellang.errors import Finding, KernelError, first_line
from kernellang.models.configuration import Configuration, configuration_of
from kernellang.runtime.arrays import Array
from kernellang.runtime.files import read_text
from kernellang.runtime.plugins import import_extra

_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
_FLOATS = ("F64", "F32", "F16", "BF16")  # NumPy knows the last through ml_dtypes, which kernellang has imported
_FETCH_AGAIN = "fetch the model's files again"


def bad_file(message: str, help: str = _FETCH_AGAIN) -> NoReturn:
    raise KernelError(Finding(code="bad-file", message=message, help=help))


class Checkpoint:
    """`name` is a folder, a file in that folder (which is the configuration if it is JSON), or a hub name."""

    def __init__(self, name: str) -> None:
        self.name, path = name, Path(name).expanduser()
        self._folder = path if path.is_dir() else path.parent if path.is_file() else None
        self._config = path.name if path.is_file() and path.suffix.lower() == ".json" else "config.json"
        if self._folder is None and (name.startswith((".", "/", "~")) or name.count("/") > 1):
            bad_file(f"there is no folder {name}", "give a model's folder, or a hub name such as distilbert/distilgpt2")

    def find(self, file: str) -> Path | None:
        if self._folder is not None:
            return self._folder / file if (self._folder / file).is_file() else None
        hub = import_extra("huggingface_hub", "llm", "a model from the hub")
        try:
            return Path(hub.hf_hub_download(self.name, file))
        except Exception as problem:  # its own errors and those of its HTTP client have no common base
            is_offline = isinstance(problem, hub.errors.LocalEntryNotFoundError)
            if isinstance(problem, hub.errors.EntryNotFoundError) and not (is_offline and file == self._config):
                return None
            reason = first_line(problem)
        advice = "check the name and the network; a gated model needs `hf auth login`"
        bad_file(f"{self.name} is no folder, and the hub did not give its {file}: {reason}", advice)

    def text(self, file: str) -> str | None:
        path = self.find(file)
        return None if path is None else read_text(path)

    def table(self, file: str) -> dict[str, Any] | None:
        if (text := self.text(file)) is None:
            return None
        try:
            table = json.loads(text)
        except (ValueError, RecursionError) as problem:
            bad_file(f"{file} of {self.name} is not JSON: {problem}", "correct the file, or fetch it again")
        if not isinstance(table, dict):
            bad_file(f"{file} of {self.name} holds no JSON object")
        return table

    @functools.cached_property
    def config(self) -> dict[str, Any]:
        if (table := self.table(self._config)) is None:
            advice = "a model needs config.json, model.safetensors and tokenizer.json, as save_pretrained writes them"
            bad_file(f"{self.name} has no {self._config}", advice)
        return table

    def configuration(self) -> Configuration:
        return configuration_of(self.config, f"{self._config} of {self.name}")

    @functools.cached_property
    def tensor_files(self) -> dict[str, Path]:
        """The file that holds each tensor."""
        if (whole := self.find(_WEIGHTS)) is not None:
            paths = [whole]
        elif (index := self.table(_INDEX)) is not None:
            if not isinstance(shards := index.get("weight_map"), dict):
                bad_file(f"{_INDEX} of {self.name} has no weight_map")
            paths = [self._shard(file) for file in sorted(set(map(str, shards.values())))]
        else:
            advice = "pickled weights such as pytorch_model.bin are never read: save the model as safetensors"
            bad_file(f"{self.name} has neither {_WEIGHTS} nor {_INDEX}", advice)
        return {name: path for path in paths for name in _opened(path).offset_keys()}

    def _shard(self, file: str) -> Path:
        if Path(file).name != file or (path := self.find(file)) is None:
            bad_file(f"{self.name} lacks {file}, which its {_INDEX} names")
        return path

    def tensor(self, name: str, shape: tuple[int, ...]) -> Array:
        if name not in self.tensor_files:
            bad_file(f"the weights of {self.name} lack {name}", "use the config.json that belongs to these weights")
        file = _opened(self.tensor_files[name])
        dtype, found = file.get_slice(name).get_dtype(), file.get_slice(name).get_shape()
        if dtype not in _FLOATS:
            bad_file(f"{name} of {self.name} is {dtype}", "use the model's float32, float16 or bfloat16 original")
        if tuple(found) != shape:
            message = f"{name} of {self.name} is {list(found)}, where its configuration says {list(shape)}"
            bad_file(message, "use the config.json that belongs to these weights")
        return np.asarray(file.get_tensor(name))


def _opened(path: Path) -> Any:
    try:
        return safetensors.safe_open(path, "numpy")
    except (safetensors.SafetensorError, OSError) as problem:
        bad_file(f"cannot read {path}: {problem}", "fetch it again; a clone needs `git lfs pull`")
