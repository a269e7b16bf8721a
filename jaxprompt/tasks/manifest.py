"""A classifier as the contents of a saved folder, and back."""

import hashlib
import json
import os
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load_file

from jaxprompt import __version__
from jaxprompt.engine.placement import to_host
from jaxprompt.errors import JaxpromptError
from jaxprompt.methods.api_scorer import ApiScorer
from jaxprompt.methods.composition import COMPONENTS, compose
from jaxprompt.methods.endpoint import Endpoint
from jaxprompt.methods.learner import Learner
from jaxprompt.methods.memory import Memory
from jaxprompt.methods.scorer import Scorer, Task
from jaxprompt.models import locate
from jaxprompt.prompts.template import parse_template
from jaxprompt.tasks.options import MACHINE_OPTIONS, Options, check_options
from jaxprompt.tasks.planning import choose_placement
from jaxprompt.tasks.saving import damaged, read_folder
from jaxprompt.tasks.tensors import memory_map, to_safetensors

_BEHIND_AN_API = "api"
_TRAINING_OPTIONS = [
    field.name for field in fields(Options) if field.name not in ("model", "method", "words", *MACHINE_OPTIONS)
]


def describe(
    learner: Scorer, options: dict[str, Any], columns: dict[str, str]
) -> tuple[dict[str, Any], dict[str, bytes]]:
    """The manifest, and the content of each of the other files."""
    task, memory = learner.task, learner.memory
    if isinstance(learner, Learner):
        pinned = {
            "name": learner.source.name,
            "revision": learner.source.revision,
            "fingerprint": _fingerprint(learner),
        }
    elif isinstance(learner, ApiScorer):
        pinned = {"name": learner.endpoint.model, "revision": None, "fingerprint": _BEHIND_AN_API}
    else:
        raise JaxpromptError(
            "Saved probabilities and label models cannot be saved. Co-train a small model, and save that."
        )
    parts = {"weights": to_safetensors(learner.changes)}
    if memory is not None:
        examples = {
            "rows": memory.rows,
            "labels": memory.labels.tolist(),
            "ids": memory.ids.tolist(),
            "next_id": memory.next_id,
        }
        parts |= {"examples": json.dumps(examples).encode(), "store": to_safetensors(memory.arrays)}
    manifest = {
        "kind": "classifier",
        "jaxprompt_version": __version__,
        "contains_training_texts": memory is not None,
        "backbone": pinned,
        "method": [{"name": part.name, "settings": asdict(part)} for part in task.method.components],
        "template": task.template.text,
        "classes": task.classes,
        "words": task.words,
        "max_length": task.max_length,
        "columns": columns,
        "options": {name: _plain(options[name]) for name in _TRAINING_OPTIONS},
    }
    return manifest, parts


def restore(
    folder: Path, backbone: str | os.PathLike[str] | None, mmap: bool, machine: Options
) -> tuple[Scorer, dict[str, Any], dict[str, str]]:
    """The inverse of `describe`."""
    manifest, paths = read_folder(folder)
    try:
        pinned, columns = dict(manifest["backbone"]), dict(manifest["columns"])
        name, revision, fingerprint = pinned["name"], pinned["revision"], pinned["fingerprint"]
        if unknown := [part["name"] for part in manifest["method"] if part["name"] not in COMPONENTS]:
            raise JaxpromptError(
                f"{folder} uses the method {unknown[0]!r}, which this version lacks. Upgrade jaxprompt."
            )
        parts = [COMPONENTS[part["name"]](**part["settings"]) for part in manifest["method"]]
        classes = tuple(manifest["classes"])
        words = manifest["words"] and dict(zip(classes, map(tuple, manifest["words"]), strict=True))
        task = Task(
            compose(parts),
            parse_template(manifest["template"]),
            classes,
            tuple(words.values()) if words else None,
            int(manifest["max_length"]),
            int(manifest["options"]["seed"]),
        )
        changes, memory = load_file(paths["weights"]), None
        if any(part.keeps_examples for part in parts):
            saved, arrays = (
                json.loads(paths["examples"].read_bytes()),
                (memory_map if mmap else load_file)(paths["store"]),
            )
            memory = Memory(saved["rows"], np.array(saved["labels"]), np.array(saved["ids"]), saved["next_id"], arrays)
        options = {key: manifest["options"][key] for key in _TRAINING_OPTIONS} | {"method": parts, "words": words}
    except JaxpromptError:
        raise
    except (KeyError, TypeError, ValueError) as error:
        raise damaged(folder, f"its manifest has a missing or wrong entry ({error})") from None

    check_options(machine)
    if (fingerprint == _BEHIND_AN_API) != (machine.endpoint is not None):
        raise JaxpromptError(
            f"{folder} runs here, and sends nothing to a server. Leave out endpoint."
            if machine.endpoint
            else f"{folder} uses the model {name!r} behind an API. Give its address as --endpoint (or endpoint=)."
        )
    if machine.endpoint:
        scorer = ApiScorer(task, Endpoint(machine.endpoint, name, machine.concurrency))
        scorer.adopt({}, memory)
        return scorer, options | {"model": name}, columns

    cure = "Pass --backbone with the folder or name of the original (in Python, load(..., backbone=))."
    if backbone is None and revision is None and not os.path.isdir(name):
        raise JaxpromptError(f"{folder} was trained from the backbone in {name}, which is no longer there. {cure}")
    learner = Learner(locate(name, revision) if backbone is None else locate(backbone), task)
    learner.placement = choose_placement(machine, learner)
    if _fingerprint(learner) != fingerprint:
        raise JaxpromptError(
            f"The weights, config or vocabulary of {learner.source.name} are not those "
            f"that {folder} was trained from. {cure}"
        )
    learner.adopt(learner.placement.put(changes), memory)
    return learner, options | {"model": learner.source.name}, columns


def _fingerprint(learner: Learner) -> str:
    """A digest of what the backbone's arithmetic depends on, with a sample of its vocabulary and of every weight."""
    config, vocabulary = (
        learner.backbone.config,
        learner.tokenizer.spell(range(0, learner.backbone.config.vocabulary, 7)),
    )
    settings = [config.heads, config.epsilon, config.activation, config.position_offset]
    digest = hashlib.sha256(json.dumps([settings, vocabulary]).encode())
    for _, array in sorted(learner.backbone.params.items()):
        digest.update(to_host(array).ravel()[:: array.size // 1021 + 1].tobytes())
    return digest.hexdigest()


def _plain(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.generic | np.ndarray) else value
