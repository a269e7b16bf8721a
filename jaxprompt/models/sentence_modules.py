"""Reading the parts that a sentence-transformers model adds to its transformer: a prompt, pooling and dense layers."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxprompt.errors import JaxpromptError
from jaxprompt.models.source import Source, read_json

FILES = (
    "modules.json",
    "config_sentence_transformers.json",
    "*_Pooling/*",
    "*_Dense/config.json",
    "*_Dense/*.safetensors",
)
_POOLING_FLAGS = {"cls_token": "cls", "max_tokens": "max", "mean_tokens": "mean"}
_ACTIVATIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {"Identity": np.asarray, "Tanh": np.tanh}


class Dense(NamedTuple):
    """A dense layer that is applied after pooling."""

    weight: np.ndarray
    bias: np.ndarray
    activation: str


class SentenceModules(NamedTuple):
    """The steps that turn a transformer into a sentence encoder. By default, the last hidden states are averaged."""

    prefix: str = ""
    pooling: tuple[str, ...] = ("mean",)
    """The pooling modes. If there are several, their results are concatenated."""
    layers: tuple[Dense, ...] = ()

    def project(self, pooled: np.ndarray) -> np.ndarray:
        """Apply the dense layers to `[N, D]` pooled states, and return embeddings of unit length."""
        for weight, bias, activation in self.layers:
            pooled = _ACTIVATIONS[activation](pooled @ weight.T + bias)
        return pooled / np.maximum(np.linalg.norm(pooled, axis=1, keepdims=True), 1e-12)


def read_sentence_modules(source: Source) -> SentenceModules:
    """Read a model's sentence-transformers files. Defaults are used for whatever the model does not specify."""
    folder = source.folder(("config.json", *FILES))  # the hub warns if no file matches
    settings = read_json(path) if (path := folder / "config_sentence_transformers.json").exists() else {}
    prefix = (settings.get("prompts") or {}).get(settings.get("default_prompt_name"))
    # E5 was trained with this prefix, and its files do not say so.
    found = SentenceModules(prefix or ("query: " if re.search(r"(^|[/-])e5-", source.name) else ""))
    listed = json.loads(path.read_bytes()) if (path := folder / "modules.json").exists() else []
    modules = [(module["type"].rpartition(".")[2], folder / module["path"]) for module in listed]
    for at, (kind, path) in enumerate(modules or [("Pooling", path) for path in folder.glob("*_Pooling")], 1):
        if kind == "Pooling":
            found = found._replace(pooling=_pooling(source, read_json(path / "config.json"), found.prefix))
        elif kind == "Dense":
            found = found._replace(layers=(*found.layers, _dense(source, path)))
        elif kind != "Transformer" and (kind, at) != ("Normalize", len(modules)):
            raise _unsupported(source, f"a module of type {kind}")
    return found


def _pooling(source: Source, config: dict, prefix: str) -> tuple[str, ...]:
    flagged = {
        key.removeprefix("pooling_mode_") for key, value in config.items() if key.startswith("pooling_mode_") and value
    }
    modes = np.ravel(config.get("pooling_mode", [])).tolist() or [
        mode for flag, mode in _POOLING_FLAGS.items() if flag in flagged
    ]
    if unknown := (flagged - _POOLING_FLAGS.keys()) | (set(modes) - set(_POOLING_FLAGS.values())):
        raise _unsupported(source, f"the pooling {min(unknown)!r}")
    if prefix and not config.get("include_prompt", True) and modes != ["cls"]:
        raise _unsupported(source, "pooling that leaves out its prompt")
    return tuple(modes) or ("mean",)


def _dense(source: Source, folder: Path) -> Dense:
    activation = read_json(folder / "config.json").get("activation_function", "Tanh").rpartition(".")[2]
    if activation not in _ACTIVATIONS or not (folder / "model.safetensors").exists():
        raise _unsupported(source, "a dense layer with no model.safetensors, or with an activation other than tanh")
    from safetensors.numpy import load_file

    arrays = {name: array.astype(np.float32) for name, array in load_file(folder / "model.safetensors").items()}
    return Dense(
        weight := arrays["linear.weight"], arrays.get("linear.bias", np.zeros(len(weight), np.float32)), activation
    )


def _unsupported(source: Source, what: str) -> JaxpromptError:
    return JaxpromptError(
        f"{source.name} cannot be used as a sentence encoder: it has {what}, which is not supported. "
        "Choose another model."
    )
