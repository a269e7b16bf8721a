"""Turning a predictor into the contents of a saved folder, and back. Each kind of predictor adds its own entries."""

import json
import os
from collections.abc import Container, Mapping, Sequence
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load_file

from jaxprompt import KINDS, __version__
from jaxprompt.data.labels import spelling
from jaxprompt.data.schema.label_sets import SetRule
from jaxprompt.errors import JaxpromptError
from jaxprompt.methods.core.composition import compose
from jaxprompt.methods.core.memory import Memory
from jaxprompt.methods.core.registry import find_method, method_names
from jaxprompt.models import locate
from jaxprompt.options import CUSTOM_OPTIMIZER, MACHINE_OPTIONS, Options, Writing, check_options
from jaxprompt.persistence.folder import damaged, read_folder
from jaxprompt.persistence.migrations import migrate
from jaxprompt.persistence.tensors import memory_map, to_safetensors
from jaxprompt.predictors.base import PREDICTORS, Predictor
from jaxprompt.predictors.record import TrainingRecord
from jaxprompt.predictors.saved import BEHIND_AN_API, SavedModel
from jaxprompt.predictors.task import Member, Task

_TRAINING_OPTIONS = [
    field.name for field in fields(Options) if field.name not in ("model", "method", "words", *MACHINE_OPTIONS)
]
_WRITING_OPTIONS = [field.name for field in fields(Writing)]


def describe(
    kind: str, predictor: Predictor, options: dict[str, Any], columns: dict[str, str]
) -> tuple[dict[str, Any], dict[str, bytes]]:
    """Return the manifest, and the content of each of the other files."""
    task, memory, entries = predictor.task, predictor.memory, predictor.describe()
    parts = {"weights": to_safetensors(predictor.trained_params)}
    if memory is not None:
        examples = {
            "rows": memory.rows,
            "labels": memory.labels.tolist(),
            "ids": memory.ids.tolist(),
            "next_id": memory.next_id,
        }
        parts |= {"examples": json.dumps(examples).encode(), "store": to_safetensors(memory.arrays)}
    if predictor.labelled is not None:
        parts["labelled"] = to_safetensors(predictor.labelled._asdict())
    if not isinstance(options["optimizer"], str | None):
        options = options | {"optimizer": CUSTOM_OPTIMIZER}
    manifest = {
        "kind": kind,
        "predictor": predictor.name,
        "jaxprompt_version": __version__,
        "contains_training_texts": memory is not None,
        "method": [{"name": part.name, "settings": asdict(part)} for part in task.method.parts],
        "template": task.template.text,
        "classes": task.classes,
        "words": task.words,
        "max_length": task.max_length,
        "label_sets": task.sets and asdict(task.sets),
        "columns": columns,
        "options": {name: _plain(options[name]) for name in _saved_options(kind)},
    }
    return manifest | entries, parts


def restore(
    folder: Path, moved: Sequence[str | os.PathLike[str]], mmap: bool, machine: Options, kind: str
) -> tuple[Predictor, dict[str, Any], dict[str, str]]:
    """Return the predictor in a folder, the options of its estimator, and the columns that it was trained on.

    `moved` has the new locations of any backbones that have moved. `mmap` memory-maps the stored examples' arrays.
    `machine` has the options for this machine, such as the devices, and `kind` is the kind of model that is expected.
    """
    manifest, paths = read_folder(folder)
    if (saved_kind := str(manifest.get("kind", kind))) != kind:
        cure = f"Open it with {_opened_by(saved_kind)}." if saved_kind in KINDS else "Upgrade jaxprompt."
        raise JaxpromptError(f"{folder} is a {_called(saved_kind)}, and not a {_called(kind)}. {cure}")
    check_options(machine)
    try:
        manifest = migrate(manifest)
        task, trained_params = _task(folder, manifest), load_file(paths["weights"])
        _require_known(folder, "predictor", manifest["predictor"], PREDICTORS)
        _check_endpoint(folder, manifest.get("backbone", {}), machine)
        memory = _memory(paths, mmap) if any(part.keeps_examples for part in task.method) else None
        machine = replace(machine, precision=manifest["options"]["precision"])
        sources = [] if machine.endpoint else list(map(locate, moved))
        predictor = PREDICTORS[manifest["predictor"]].restore(
            SavedModel(folder, manifest, task, trained_params, sources, machine)
        )
        predictor.set_state(predictor.placement.put(trained_params), memory)
        predictor.labelled = TrainingRecord(**load_file(paths["labelled"])) if "labelled" in paths else None
        members = map(Member.from_manifest, manifest.get("members", [manifest]))
        words = [member.words and dict(zip(task.classes, member.words, strict=True)) for member in members]
        options = {name: value for name, value in manifest["options"].items() if name in _saved_options(kind)}
        options |= {
            "model": predictor.model_name,
            "method": [
                part for part in task.method.parts if part.name in {entry["name"] for entry in manifest["method"]}
            ],
            "words": words if words[0] and words[1:] else words[0],
        }
        if options.get("descriptions"):  # JSON turned the labels into text
            options["descriptions"] = dict(zip(task.classes, options["descriptions"].values(), strict=True))
        return predictor, options, dict(manifest["columns"])
    except JaxpromptError:
        raise
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise damaged(folder, f"its manifest has a missing or wrong entry ({error})") from error


def _task(folder: Path, manifest: dict[str, Any]) -> Task:
    for part in manifest["method"]:
        _require_known(folder, "method", part["name"], method_names())
    method = compose([find_method(part["name"])(**part["settings"]) for part in manifest["method"]])
    template, words = Member.from_manifest(manifest.get("members", [manifest])[0])
    sets = SetRule(**manifest["label_sets"]) if manifest.get("label_sets") else None
    classes, seed = tuple(manifest["classes"]), int(manifest["options"]["seed"])
    return Task(method, template, classes, words, int(manifest["max_length"]), seed, sets=sets)


def _memory(paths: dict[str, Path], mmap: bool) -> Memory:
    saved, arrays = json.loads(paths["examples"].read_bytes()), (memory_map if mmap else load_file)(paths["store"])
    return Memory(saved["rows"], np.array(saved["labels"]), np.array(saved["ids"]), saved["next_id"], arrays)


def _require_known(folder: Path, what: str, name: str, known_names: Container[str]) -> None:
    if name not in known_names:
        raise JaxpromptError(
            f"{folder} uses the {what} {name!r}, which this version lacks. Upgrade jaxprompt or, "
            f"if the {what} is your own, import the file that defines it (on the command line, with --import)."
        )


def _check_endpoint(folder: Path, backbone: dict[str, Any], machine: Options) -> None:
    """Raise an error unless an endpoint is given exactly when the saved model is behind an API."""
    if (backbone.get("fingerprint") == BEHIND_AN_API) != (machine.endpoint is not None):
        raise JaxpromptError(
            f"{folder} runs here, and sends nothing to a server. Leave out endpoint."
            if machine.endpoint
            else f"{folder} uses the model {backbone['name']!r} behind an API. "
            "Give its address as --endpoint (or endpoint=)."
        )


def _saved_options(kind: str) -> list[str]:
    return _TRAINING_OPTIONS + _WRITING_OPTIONS * (kind == "generator")


def _called(kind: str) -> str:
    return {"relation": "relation extractor", "typing": "typer of entities", "ner": "tagger"}.get(kind, kind)


def _opened_by(kind: str) -> str:
    return f"{KINDS[kind]}, or `jaxprompt {'generate' if kind == 'generator' else 'predict'}`"


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {spelling(_plain(key)): _plain(item) for key, item in value.items()}
    return value.tolist() if hasattr(value, "tolist") else value
